// Drafts in their one form, and the tree that nodes are kept in while they are worked on.
#pragma once

#include "sequence.h"

namespace foredraft {

constexpr int kMaxDraftNodes = 256;

struct Draft {
  Words tokens, parents;
  std::span<const float> confidences;

  int size() const { return int(tokens.size()); }

  bool is_well_formed() const {
    for (int node = 0; node < size(); ++node) {
      if (!(-1 <= parents[node] && parents[node] < node && 0 <= confidences[node] && confidences[node] <= 1)) return false;
    }
    return size() <= kMaxDraftNodes;
  }
};

// Mirrors foredraft_engine.proposer.Drafts.
struct Drafts {
  // Empty if the offsets do not fit, as they may not when a peer sent them.
  Draft operator[](size_t at) const {
    if (at + 1 >= offsets.size()) return {};
    const int first = offsets[at], end = offsets[at + 1];
    const size_t size = std::min({all.tokens.size(), all.parents.size(), all.confidences.size()});
    if (first < 0 || end < first || size_t(end) > size) return {};
    const int count = end - first;
    return {all.tokens.subspan(first, count), all.parents.subspan(first, count), all.confidences.subspan(first, count)};
  }

  Draft all;
  Words offsets;
};

struct DraftsWriter {
  int add(int token, int parent, float confidence) {
    tokens.push_back(token), parents.push_back(parent), confidences.push_back(confidence);
    return int(tokens.size()) - 1 - offsets.back();
  }

  void end_draft() { offsets.push_back(int(tokens.size())); }

  Integers tokens, parents, offsets{0};
  std::vector<float> confidences;
};

// Reads a curve given at two or more evenly spaced confidences from 0 to 1.
inline double interpolate(std::span<const double> knots, double confidence) {
  const double position = confidence * double(knots.size() - 1);
  const int below = std::min(int(position), int(knots.size()) - 2);
  return knots[below] + (knots[below + 1] - knots[below]) * (position - below);
}

struct TreeNode {
  int token = -1, parent = -1, first_child = -1, next_sibling = -1, depth = 0;
  bool is_top1 = false;
  float confidence = 0;
  // The chance that the whole path to here is accepted.
  double prob = 1;
};

// Node 0 is the root, the last committed token. Parents come before their children.
template <typename Node>
struct Tree {
  int find_child(int parent, int token) const {
    int child = nodes[parent].first_child;
    while (child >= 0 && nodes[child].token != token) child = nodes[child].next_sibling;
    return child;
  }

  int add_child(int parent, int token) {
    int* link = &nodes[parent].first_child;
    for (; *link >= 0; link = &nodes[*link].next_sibling) {
      if (nodes[*link].token == token) return *link;
    }
    *link = int(nodes.size());
    Node node;
    node.token = token, node.parent = parent, node.depth = nodes[parent].depth + 1;
    nodes.push_back(node);
    return int(nodes.size()) - 1;
  }

  template <typename Visit>
  void for_children(int parent, const Visit& visit) {
    for (int child = nodes[parent].first_child; child >= 0; child = nodes[child].next_sibling) visit(child, nodes[child]);
  }

  Integers path(int node) const {
    Integers tokens(nodes.at(node).depth);
    for (; node > 0; node = nodes[node].parent) tokens[nodes[node].depth - 1] = nodes[node].token;
    return tokens;
  }

  std::vector<Node> nodes;
};

}  // namespace foredraft
