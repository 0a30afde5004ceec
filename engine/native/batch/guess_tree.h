// The tree of candidate tokens that a draft model has predicted for one request.
#pragma once

#include <pybind11/numpy.h>

#include <queue>

#include "drafts.h"

namespace foredraft {

// The parts of a DraftBudget that price nodes.
struct Budget {
  explicit Budget(const py::object& budget)
      : top1(budget.attr("top1_accept_probs").cast<std::vector<double>>()),
        runner_up(budget.attr("runner_up_accept_probs").cast<std::vector<double>>()),
        hit_rate(budget.attr("hit_rate").cast<double>()) {
    const auto thresholds = budget.attr("min_accept_probs").cast<py::array_t<double, py::array::c_style>>();
    min_accept_probs.assign(thresholds.data(), thresholds.data() + thresholds.size());
    require(top1.size() >= 2 && runner_up.size() >= 2, "a curve needs two knots");
  }

  std::vector<double> min_accept_probs, top1, runner_up;
  double hit_rate;
};

// It is *expanded* once the model has run on it and predicted its children.
struct Guess : TreeNode {
  bool is_expanded() const { return cache_index >= 0; }

  // Its index among the nodes in the KV cache.
  int cache_index = -1;
  // The probability that the hint (another proposer's draft) gives it.
  double hint_prob = 0;
  // Whether the verifier is probably verifying it now.
  bool verifying = false;
};

class GuessTree : public Tree<Guess> {
 public:
  static constexpr double kMinPathProb = 0.005;

  explicit GuessTree(std::shared_ptr<Sequence> of) : sequence(std::move(of)), length(sequence->length()) { clear(); }

  void clear() {
    require(length > 0, "a tree needs a token for its root");
    nodes.assign(1, {});
    nodes[0].token = sequence->tokens()[length - 1];
    stored.clear(), walked.assign(1, 0);
  }

  // Follows the tokens committed since. Returns the old cache indexes of the stored nodes that are now
  // committed, and then of those that are still guesses, with the count of the former.
  std::pair<Integers, int> advance() {
    Integers kept;
    int root = 0;
    for (const int token : sequence->tokens().subspan(length)) {
      if (root >= 0 && nodes[root].is_expanded()) kept.push_back(nodes[root].cache_index);
      if (root >= 0) root = find_child(root, token);
    }
    const int committed = int(kept.size());
    length = sequence->length();
    if (root < 0) {
      clear();
    } else {
      keep_subtree(root, kept);
    }
    return {kept, committed};
  }

  void drop_hint() {
    for (Guess& node : nodes) node.hint_prob = 0;
  }

  void set_hint(const Integers& tokens, const std::vector<double>& probs) {
    require(tokens.size() == probs.size(), "each token of a hint needs a probability");
    drop_hint();
    int node = 0;
    for (size_t at = 0; at < tokens.size(); ++at) nodes[node = add_child(node, tokens[at])].hint_prob = probs[at];
  }

  void store(int node) {
    nodes.at(node).cache_index = int(stored.size());
    stored.push_back(node);
  }

  // Guesses come best first.
  void add_guess(int parent, int token, float confidence, bool is_top1) {
    require(size_t(parent) < nodes.size() && 0 <= confidence && confidence <= 1, "no such node or confidence");
    Guess& child = nodes[add_child(parent, token)];
    child.confidence = confidence, child.is_top1 = is_top1;
  }

  // The probability that the hint has the next token, in which case expanding adds nothing.
  double hint_coverage(int parent) {
    double most = 0;
    for_children(parent, [&](int, const Guess& child) { most = std::max(most, child.hint_prob); });
    return most;
  }

  // Visits each child with its acceptance probability, taking model and hint as independent evidence.
  template <typename Visit>
  void for_child_probs(int parent, const Budget& budget, const Visit& visit) {
    const auto model_prob = [&](const Guess& one) {
      return one.confidence ? interpolate(one.is_top1 ? budget.top1 : budget.runner_up, one.confidence) : 0.0;
    };
    int hinted = -1;
    for_children(parent, [&](int child, const Guess& node) { hinted = node.hint_prob ? child : hinted; });
    double hinted_prob = 0, total = 1;
    if (hinted >= 0) {
      const double hint_prob = nodes[hinted].hint_prob, prob = std::max(model_prob(nodes[hinted]), 0.02);
      if (!nodes[parent].is_expanded()) return visit(hinted, hint_prob);
      // The hint's odds are the likelihood ratio, which assumes that its prior was 1/2.
      hinted_prob = prob * std::max(1.0, hint_prob / std::max(1 - hint_prob, 0.01));
      total = hinted_prob + 1 - prob;
    }
    for_children(parent, [&](int child, const Guess& node) {
      visit(child, std::min(1.0, (child == hinted ? hinted_prob : model_prob(node)) / total));
    });
  }

  // Lists the root and the nodes below it in `walked`, likeliest first, and sets their `prob`.
  void walk(const Budget& budget, int depth, double min_prob = kMinPathProb) {
    std::priority_queue<std::pair<double, int>> heap;
    walked.clear();
    // Negated, so that the older node wins a tie.
    for (heap.emplace(nodes[0].prob = 1, 0); !heap.empty() && walked.size() < kMaxDraftNodes;) {
      const int at = walked.emplace_back(-heap.top().second);
      heap.pop();
      if (nodes[at].depth >= depth) continue;
      for_child_probs(at, budget, [&](int child, double prob) {
        nodes[child].prob = nodes[at].prob * prob;
        // The verifier calibrates on the root's children, so even unlikely ones are sent.
        if (nodes[child].prob >= min_prob || (!at && nodes[child].confidence)) heap.emplace(nodes[child].prob, -child);
      });
    }
  }

  bool can_expand(int at, int depth) const {
    return !nodes[at].is_expanded() && nodes[at].depth < depth && !(at && sequence->ends_with(nodes[at].token));
  }

  // Writes the walked nodes that the model has predicted. A leaf that is no best guess needs `min_confidence`.
  void write(DraftsWriter& drafts, double min_confidence) const {
    Integers numbers(nodes.size(), -1);
    for (const int at : walked) {
      const Guess& node = nodes[at];
      if (!at || !nodes[node.parent].is_expanded()) continue;
      if (node.is_expanded() || node.is_top1 || node.confidence >= min_confidence) {
        numbers[at] = drafts.add(node.token, numbers[node.parent], node.confidence);
      }
    }
    drafts.end_draft();
  }

  std::shared_ptr<Sequence> sequence;
  // The sequence's tokens up to and including the root. It may have grown since.
  int length;
  // The longest path that the verifier wants.
  int max_depth = 0;
  // The expanded nodes, in the order of their slots.
  Integers stored;
  Integers walked;

 private:
  void keep_subtree(int root, Integers& cache_indexes) {
    const std::vector<Guess> old = std::exchange(nodes, std::vector<Guess>(1));
    Integers moved(old.size(), -1);
    nodes[moved[root] = 0].token = old[root].token;
    for (int at = root + 1; at < int(old.size()); ++at) {
      if (moved[old[at].parent] < 0) continue;
      Guess& node = nodes[moved[at] = add_child(moved[old[at].parent], old[at].token)];
      node.confidence = old[at].confidence, node.is_top1 = old[at].is_top1, node.hint_prob = old[at].hint_prob;
    }
    for (const int at : std::exchange(stored, {})) {
      if (moved[at] < 0) continue;
      cache_indexes.push_back(old[at].cache_index);
      store(moved[at]);
    }
    walked.assign(1, 0);
  }
};

// The probabilities of a batch's walked nodes, falling, and how many of them the verifier would give rows.
template <typename Trees>
std::pair<std::vector<double>, size_t> rank_walked(const Trees& trees, const Budget& budget) {
  const std::vector<double>& thresholds = budget.min_accept_probs;
  std::vector<double> probs;
  for (const GuessTree* tree : trees) {
    for (const int at : tree->walked) {
      if (at && !thresholds.empty() && tree->nodes[at].prob > thresholds[0]) probs.push_back(tree->nodes[at].prob);
    }
  }
  std::sort(probs.begin(), probs.end(), std::greater());
  size_t verified = 0;
  while (verified < std::min(probs.size(), thresholds.size()) && probs[verified] > thresholds[verified]) ++verified;
  return {probs, verified};
}

// Walks the trees. Returns the probability at which a new node earns a row, or displaces the weakest node.
template <typename Trees>
double walk_trees(const Trees& trees, const Budget& budget) {
  for (GuessTree* tree : trees) tree->walk(budget, tree->max_depth);
  const auto [probs, verified] = rank_walked(trees, budget);
  const double next_row = verified < budget.min_accept_probs.size() ? budget.min_accept_probs[verified] : 1;
  return std::min({1.0, next_row, verified ? probs[verified - 1] : 1});
}

// Marks each root, and the nodes that the verifier can be expected to have given rows.
template <typename Trees>
void mark_verifying(const Trees& trees, const Budget& budget) {
  for (GuessTree* tree : trees) tree->walk(budget, tree->max_depth);
  const auto [probs, verified] = rank_walked(trees, budget);
  for (GuessTree* tree : trees) {
    for (Guess& node : tree->nodes) node.verifying = false;
    for (const int at : tree->walked) {
      tree->nodes[at].verifying = !at || (verified && tree->nodes[at].prob >= probs[verified - 1]);
    }
  }
}

}  // namespace foredraft
