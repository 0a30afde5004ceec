// Builds draft trees from the candidates at each position of a block.
#pragma once

#include <numeric>

#include "context.h"

namespace foredraft {

// Masks the candidates that top-k, top-p or min-p would, judging by their `scores` without noise.
inline void filter_candidates(std::vector<Scored>& noisy, const std::vector<float>& scores, const SamplingRecord& settings) {
  Integers order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  const size_t kept = settings.top_k > 0 ? std::min<size_t>(settings.top_k, order.size()) : order.size();
  const auto mass = [&](size_t rank) { return std::exp((scores[order[rank]] - scores[order[0]]) / settings.temperature); };
  double total = 0, before = 0;
  for (size_t rank = 0; rank < kept; ++rank) total += mass(rank);
  for (size_t rank = 0; rank < order.size(); before += mass(rank++)) {
    if (rank >= kept || before / total > settings.top_p || mass(rank) < settings.min_p) noisy[order[rank]].second = -INFINITY;
  }
}

// DFlash2's selector. Penalties, bias and noise are the same after every parent, so they are in the scores already.
inline std::vector<Scored> select_after(const ContextState& context, int depth, int parent) {
  const BlockGuesses& block = context.block;
  const int width = block.width;
  int line = !depth || (depth <= int(context.hint.size()) && context.hint[depth - 1] == parent) ? 0 : -1;
  for (int at = 0; at < width && line < 0; ++at) {
    if (block.scored[(depth - 1) * width + at].first == parent) line = 1 + at;
  }
  if (line < 0) return {};
  std::vector<Scored> found;
  std::vector<float> scores;
  for (int at = 0; at < width; ++at) {
    const float pair = block.pairs[(depth * (1 + width) + line) * width + at];
    const auto [token, noisy] = block.scored[depth * width + at];
    const float score = block.logits[depth * width + at] + pair;
    // Written so that NaN is left out.
    if (std::isfinite(noisy + score)) found.emplace_back(token, noisy + pair), scores.push_back(score);
  }
  if (found.empty()) return {};
  if (context.sequence->settings.filtered) filter_candidates(found, scores, context.sequence->settings);
  std::stable_sort(found.begin(), found.end(), [](Scored a, Scored b) { return a.second > b.second; });
  const float peak = found[0].second;
  float total = 0;
  for (Scored& one : found) total += one.second = std::exp(one.second - peak);
  for (Scored& one : found) one.second /= total;
  return found;
}

// Takes the likeliest nodes of a whole batch, for as long as they may be worth a row. Candidates also branch off
// the hint's path. Where none of them is worth a row the draft adds nothing, so that an unsure model does not
// seem to contradict the hint. The hint may outrun the block.
class BlockTrees {
 public:
  // A request without a context gets an empty draft. A node has at most `guesses` children from the model.
  BlockTrees(const Contexts& contexts, const Budget& budget, int guesses)
      : contexts_(contexts), budget_(budget), guesses_(guesses), drafts_(contexts.size()) {
    if (budget.min_accept_probs.empty()) return;
    for (int tree = 0; tree < int(contexts.size()); ++tree) {
      if (!contexts[tree]) continue;
      const int root = int(nodes_.size());
      nodes_.push_back({.tree = tree, .token = contexts[tree]->nodes[0].token, .hinted = true, .index = -1});
      branch(root);
      // The verifier calibrates on the root's candidates, so all are sent.
      for (int child = root + 1; child < int(nodes_.size()); ++child) {
        if (nodes_[child].confidence) add(child);
      }
    }
    for (size_t taken = 0; !heap_.empty() && taken < kNodesPerRow * budget.min_accept_probs.size();) {
      const int at = -heap_.top().second;
      heap_.pop();
      if (nodes_[at].prob <= floor(taken / kNodesPerRow)) break;
      if (int(drafts_[nodes_[at].tree].size()) + nodes_[at].depth + 1 > kMaxDraftNodes) continue;
      if (nodes_[at].confidence) add(at), ++taken;
      branch(at);
    }
  }

  void write(DraftsWriter& drafts) const {
    for (const Integers& draft : drafts_) {
      for (const int at : draft) drafts.add(nodes_[at].token, nodes_[nodes_[at].parent].index, nodes_[at].confidence);
      drafts.end_draft();
    }
  }

 private:
  // The verifier merges in the hint and ranks again, so it is sent this many nodes for each row.
  static constexpr size_t kNodesPerRow = 2;
  static constexpr int kNotAdded = -2;

  struct Node {
    int tree, token, parent = -1, depth = 0;
    double prob = 1;
    float confidence = 0;
    // Whether it lies on the hint's path.
    bool hinted = false;
    // Its top-1 sibling is always sent with it, since the verifier calibrates top-1 tokens separately.
    int top_sibling = -1;
    // In its draft.
    int index = kNotAdded;
  };

  double floor(size_t row) const { return std::max(GuessTree::kMinPathProb, budget_.min_accept_probs[row]); }

  std::vector<Scored> candidates_after(const ContextState& context, const Node& node) const {
    const BlockGuesses& block = context.block;
    const auto first = block.scored.begin() + node.depth * block.width;
    auto found = block.pairs.empty() ? std::vector(first, first + block.width) : select_after(context, node.depth, node.token);
    std::erase_if(found, [](Scored one) { return !(one.second > 0); });
    found.resize(std::min<size_t>(found.size(), guesses_));
    return found;
  }

  // Queues all of a root's children, and the likely ones of another node.
  void branch(int at) {
    const Node node = nodes_[at];
    const ContextState& context = *contexts_[node.tree];
    if (node.depth >= context.block.depth || (node.depth && context.sequence->ends_with(node.token))) return;
    const bool has_hint = node.hinted && node.depth < int(context.hint.size());
    const int first = int(nodes_.size());
    int hinted = -1;
    for (const auto& [token, confidence] : candidates_after(context, node)) {
      const bool is_top1 = int(nodes_.size()) == first, is_hinted = has_hint && token == context.hint[node.depth];
      const double prob = node.prob * std::min(1.0, interpolate(is_top1 ? budget_.top1 : budget_.runner_up, confidence));
      if (is_hinted) hinted = int(nodes_.size());
      if (prob > floor(0) || is_top1 || !node.depth || is_hinted) {
        nodes_.push_back({node.tree, token, at, node.depth + 1, prob, confidence, is_hinted, is_top1 ? -1 : first});
      } else if (!has_hint) {
        break;
      }
    }
    if (has_hint) {
      if (hinted < 0) {
        hinted = int(nodes_.size());
        nodes_.push_back({node.tree, context.hint[node.depth], at, node.depth + 1, 0, 0, true});
      }
      nodes_[hinted].prob = std::max(nodes_[hinted].prob, node.prob * context.hint_probs[node.depth]);
    }
    // Negated, so that the older node wins a tie.
    for (int child = first; child < int(nodes_.size()); ++child) heap_.emplace(nodes_[child].prob, -child);
  }

  // Adds a node, after its top-1 sibling and any ancestors that only the hint predicted.
  void add(int at) {
    Node& node = nodes_[at];
    if (node.index != kNotAdded) return;
    if (node.top_sibling >= 0) add(node.top_sibling);
    add(node.parent);
    node.index = int(drafts_[node.tree].size());
    drafts_[node.tree].push_back(at);
  }

  const Contexts& contexts_;
  const Budget& budget_;
  const int guesses_;
  std::vector<Node> nodes_;
  std::vector<Integers> drafts_;
  std::priority_queue<std::pair<double, int>> heap_;
};

}  // namespace foredraft
