// Merges several proposers' drafts for one request into one tree, and rates its nodes.
#pragma once

#include <bit>

#include "calibration.h"

namespace foredraft {

struct Candidate : TreeNode {
  int proposed_by = 0;
  // Its place among the draft's rows, or -1 if it has none.
  int row = -1;
};

// The tokens that a grammar allows after a path, from a call of Constraint.mask.
inline py::bytes mask_after(const py::handle& constraint, const Integers& path) {
  return constraint(py::tuple(py::cast(path)));
}

inline bool allows(std::string_view mask, int token) {
  return size_t(token / 8) < mask.size() && mask[token / 8] >> token % 8 & 1;
}

// The token that a mask forces, or -1 unless it allows just one.
inline int only_token(std::string_view mask) {
  const size_t at = mask.find_first_not_of('\0');
  if (at == mask.npos || !std::has_single_bit(uint8_t(mask[at])) || mask.find_last_not_of('\0') != at) return -1;
  return int(at) * 8 + std::countr_zero(uint8_t(mask[at]));
}

// The token that a mask forces, or else the guesses that it allows.
inline Integers possible_tokens(const py::bytes& mask, Integers guesses) {
  if (const int forced = only_token(mask); forced >= 0) return {forced};
  std::erase_if(guesses, [&](int token) { return !allows(mask, token); });
  return guesses;
}

class CandidateTree : public Tree<Candidate> {
 public:
  void open(const Sequence& sequence, int depth) { sequence_ = &sequence, max_depth = depth, nodes.assign(1, {}); }
  bool is_open() const { return !nodes.empty(); }

  // Adds what a draft has after `passed`, the tokens committed since it was asked for. It trusts nothing in
  // the draft: a node that cannot be verified goes with its subtree. Returns whether any node is left.
  bool merge(const Draft& draft, Words passed, int source, int vocab_size) {
    if (!draft.size() || !draft.is_well_formed()) return false;
    // Both are indexed by a node's number in the draft plus one.
    float best[kMaxDraftNodes + 1];
    int merged[kMaxDraftNodes + 1];
    std::fill_n(best, draft.size() + 1, 0.f);
    std::fill_n(merged, draft.size() + 1, -1);
    int root = -1;
    size_t depth = 0;
    for (int at = 0; at < draft.size(); ++at) {
      best[draft.parents[at] + 1] = std::max(best[draft.parents[at] + 1], draft.confidences[at]);
      if (depth < passed.size() && draft.parents[at] == root && draft.tokens[at] == passed[depth]) root = at, ++depth;
    }
    if (depth < passed.size()) return false;
    merged[root + 1] = 0;
    bool added = false;
    for (int at = root + 1; at < draft.size(); ++at) {
      const int parent = merged[draft.parents[at] + 1], token = draft.tokens[at];
      if (parent < 0 || token < 0 || token >= vocab_size || !can_have_children(parent)) continue;
      Candidate& node = nodes[merged[at + 1] = add_child(parent, token)];
      added = true;
      if (const float confidence = draft.confidences[at]) {
        node.is_top1 = (node.is_top1 || !node.proposed_by) && confidence == best[draft.parents[at] + 1];
        // A proposer that is asked twice is no second witness.
        node.confidence = node.proposed_by & source ? std::max(node.confidence, confidence)
                                                    : 1 - (1 - node.confidence) * (1 - confidence);
        node.proposed_by |= source;
      }
    }
    return added;
  }

  void rate(const Calibration& calibration) {
    for (int parent = 0; parent < int(nodes.size()); ++parent) rate_children(parent, calibration);
  }

  // Drops what a grammar forbids, adds what it forces, and rates the rest. Each node costs a mask, so only
  // `limit` nodes with chances above `floor` are kept.
  void constrain(const py::handle& constraint, const Calibration& calibration, double floor, int limit) {
    Integers stack{0};
    for (int kept = 0; !stack.empty();) {
      const int at = stack.back();
      stack.pop_back();
      // An end token needs no row: its parent's row chooses it.
      const py::bytes bytes = is_end(at) || kept >= limit ? py::bytes() : mask_after(constraint, path(at));
      const std::string_view mask = bytes;
      if (at && mask.empty()) {
        keep_children(nodes[at].parent, [&](const Candidate& one) { return &one != &nodes[at]; });
        continue;
      }
      kept += at > 0;
      keep_children(at, [&](const Candidate& child) { return allows(mask, child.token); });
      if (const int forced = only_token(mask); forced >= 0 && nodes[at].depth < max_depth) {
        Candidate& child = nodes[add_child(at, forced)];
        child.proposed_by = kGrammar, child.is_top1 = true, child.confidence = 1, child.prob = nodes[at].prob;
      } else {
        rate_children(at, calibration);
        keep_children(at, [&](const Candidate& child) { return child.prob > floor; });
      }
      const size_t first = stack.size();
      for_children(at, [&](int child, const Candidate&) { stack.push_back(child); });
      std::stable_sort(stack.begin() + first, stack.end(), [&](int a, int b) { return nodes[a].prob < nodes[b].prob; });
    }
  }

  // The nodes above `floor`, likeliest first. No child is likelier than its parent, so any prefix is a tree.
  Integers ranked(double floor) {
    Integers found{0};
    for (size_t at = 0; at < found.size(); ++at) {
      for_children(found[at], [&](int child, const Candidate& node) {
        if (node.prob > floor) found.push_back(child);
      });
    }
    found.erase(found.begin());
    const auto likelier = [&](int a, int b) { return nodes[a].prob > nodes[b].prob; };
    if (!std::is_sorted(found.begin(), found.end(), likelier)) std::stable_sort(found.begin(), found.end(), likelier);
    return found;
  }

  // Gives rows to a prefix of `ranked`, and returns the nodes in their order. It is depth first, so that the
  // likeliest path needs no moving afterwards.
  Integers place(Words chosen) {
    Integers sizes(nodes.size()), next_rows(nodes.size()), order(chosen.size());
    for (size_t at = chosen.size(); at--;) sizes[nodes[chosen[at]].parent] += ++sizes[chosen[at]];
    for (const int at : chosen) {
      int& row = next_rows[nodes[at].parent];
      order[nodes[at].row = row] = at;
      next_rows[at] = row + 1, row += sizes[at];
    }
    return order;
  }

  // The chance that the true tokens reach a place above `floor` where the draft model has yet to guess, and
  // that nobody else has the next token.
  double unexpanded_prob(double floor) {
    double total = 0;
    for (int at = 0; at < int(nodes.size()); ++at) {
      if (nodes[at].prob <= floor || !can_have_children(at) || consulted(at) & kModel) continue;
      total += nodes[at].prob;
      for_children(at, [&](int, const Candidate& child) { total -= child.prob; });
    }
    return total;
  }

  // Follows the true tokens, also through nodes that got no row, so that a proposer that was written off can
  // recover. Returns how many of them only the draft model foresaw.
  int learn(Words tokens, Calibration& calibration) {
    int at = 0, model_tokens = 0;
    bool free = true;
    for (const int token : tokens) {
      const int sources = consulted(at);
      bool hit = false;
      for_children(at, [&](int, const Candidate& child) {
        calibration.observe(kind(child, sources), child.confidence, child.token == token);
        hit |= child.proposed_by & kModel && child.token == token;
      });
      if (sources & kModel) calibration.observe_model(hit);
      if (at) model_tokens += !(free &= bool(nodes[at].proposed_by & ~kModel));
      if ((at = find_child(at, token)) < 0) break;
    }
    return model_tokens;
  }

  int max_depth = 0;

 private:
  bool is_end(int at) const { return at && sequence_->ends_with(nodes[at].token); }
  bool can_have_children(int at) const { return nodes[at].depth < max_depth && !is_end(at); }

  static Kind kind(const Candidate& node, int consulted) {
    return {node.proposed_by, consulted, node.is_top1 || !node.proposed_by};
  }

  int consulted(int parent) {
    int sources = 0;
    for_children(parent, [&](int, const Candidate& child) { sources |= child.proposed_by; });
    return sources;
  }

  void rate_children(int parent, const Calibration& calibration) {
    const int sources = consulted(parent);
    double total = 0;
    for_children(parent, [&](int, Candidate& child) {
      total += child.prob = calibration.prob(kind(child, sources), child.confidence);
    });
    // At most one sibling can be right.
    const double scale = nodes[parent].prob / std::max(1.0, total);
    for_children(parent, [&](int, Candidate& child) { child.prob = std::min(child.prob * scale, nodes[parent].prob); });
  }

  template <typename Keep>
  void keep_children(int parent, const Keep& keep) {
    for (int* link = &nodes[parent].first_child; *link >= 0;) {
      if (Candidate& child = nodes[*link]; keep(child)) {
        link = &child.next_sibling;
      } else {
        *link = child.next_sibling, child.prob = 0;
      }
    }
  }

  const Sequence* sequence_ = nullptr;
};

}  // namespace foredraft
