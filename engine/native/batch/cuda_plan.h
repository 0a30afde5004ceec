// Turns a step into the one array of integers that the CUDA kernels read. Their layout.py describes it.
#pragma once

#include <numeric>

#include "../formats.h"

namespace foredraft {

// Mirrors Limits in foredraft_engine's backends/cuda/plan.py.
struct PlanLimits {
  int vocab_size, blocks, group_rows, spare_parts, filling_groups, max_loras;
};

class CudaPlan {
 public:
  // The rows beyond the step's are padding, which reads and stores no keys.
  CudaPlan(Words step, int rows, PlanLimits limits) : words(kHeader + size_t(rows) * kRecord), limits_(limits) {
    const std::vector<Segment> segments = read_step(step, limits.blocks, limits.vocab_size, limits.max_loras);
    std::vector<int> firsts{0}, order(segments.size());
    for (const Segment& one : segments) firsts.push_back(firsts.back() + int(one.tokens.size()));
    require(firsts.back() <= rows, "the step has more rows than its plan");
    for (int row = firsts.back(); row < rows; ++row) field(row, kSlot) = -1;
    // Few rows over a long context gain the most from spare parts, so they choose first.
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return segments[a].tokens.size() < segments[b].tokens.size(); });
    for (const int at : order) add(segments[at], firsts[at]);
    for (int at = 0, output = 0; at < int(segments.size()); ++at) {
      for (int row = firsts[at + 1] - segments[at].outputs; row < firsts[at + 1]; ++row) field(output++, kOutput) = row;
    }
    const int units_at = append(unit_groups_);
    append(unit_splits_);
    words[kUnits] = int(unit_groups_.size()), words[kUnitsAt] = units_at;
  }

  std::vector<int32_t> words;
  int parts = 0;

 private:
  static constexpr int kSplit = 256;
  enum { kUnits, kUnitsAt, kHeader = 8 };
  enum { kToken, kPosition, kSlot, kIndex, kFirstPart, kParts, kOutput, kAdapter, kRecord };

  // The keys that a node sees: the sequence's first `leading` slots, then the slots in `tail`.
  struct Path {
    int index() const { return leading + int(tail.size()) - 1; }

    int leading;
    std::vector<int32_t> tail;
  };

  int32_t& field(int row, int name) { return words[kHeader + row * kRecord + name]; }

  int append(Words values) {
    words.insert(words.end(), values.begin(), values.end());
    return int(words.size() - values.size());
  }

  void add(const Segment& segment, int first_row) {
    const int count = segment.nodes(), stored = count - int(segment.tokens.size()), size = limits_.group_rows;
    paths_.clear();
    for (int node = 0; node < count; ++node) {
      Path path = segment.parent(node) < 0 ? Path{segment.start} : paths_[segment.parent(node)];
      if (path.leading == segment.start + node) {
        ++path.leading;
      } else {
        path.tail.push_back(cache_slot(segment.pages, segment.start + node));
      }
      paths_.push_back(std::move(path));
    }
    table_at_ = append(segment.pages.first(blocks_for(segment.start + count)));
    row_of_node_0_ = first_row - stored;
    const bool may_spread = int(segment.tokens.size()) < size * limits_.filling_groups;
    for (int first = stored; first < count; first += size) {
      const int end = std::min(first + size, count), folded = add_groups(segment, first, end, may_spread);
      for (int node = first; node < end; ++node) {
        const int row = row_of_node_0_ + node, index = paths_[node].index();
        field(row, kToken) = segment.tokens[node - stored];
        field(row, kPosition) = segment.position - segment.start + index;
        field(row, kSlot) = cache_slot(segment.pages, segment.start + node);
        field(row, kIndex) = index;
        field(row, kAdapter) = segment.adapter;
        field(row, kFirstPart) = parts;
        parts += field(row, kParts) = std::max(index / kSplit - folded + 2, 1);
      }
    }
  }

  // Divides nodes into lines of descent, each with its deepest node first.
  static std::vector<std::vector<int>> find_chains(const Segment& segment, int first, int end) {
    std::vector<std::vector<int>> chains;
    std::vector<bool> taken(end - first);
    for (int last = end - 1; last >= first; --last) {
      if (!taken[last - first]) chains.emplace_back();
      for (int node = last; node >= first && !taken[node - first]; node = segment.parent(node)) {
        taken[node - first] = true;
        chains.back().push_back(node);
      }
    }
    return chains;
  }

  // Returns how many splits are summed into the rows' first part.
  int add_groups(const Segment& segment, int first, int end, bool may_spread) {
    const auto chains = find_chains(segment, first, end);
    // In the splits before the first fork, all the rows see the same keys.
    Path common = paths_[end - 1];
    int shared = common.index() / kSplit + 1;
    if (chains.size() > 1) {
      common.tail.clear();
      for (const auto& chain : chains) common.leading = std::min(common.leading, paths_[chain[0]].leading);
      shared = common.leading / kSplit;
    }
    const int wanted = (end - first) * (shared - 1);
    const bool spreads = may_spread && 0 < wanted && wanted <= limits_.spare_parts;
    if (spreads) limits_.spare_parts -= wanted;
    const int folded = spreads ? 1 : std::max(shared, 1);
    std::vector<int> nodes(end - first);
    std::iota(nodes.begin(), nodes.end(), first);
    add_group(nodes, common, 0, shared, folded);
    if (chains.size() == 1) return folded;
    for (const auto& chain : chains) add_group(chain, paths_[chain[0]], shared, paths_[chain[0]].index() / kSplit + 1, folded);
    return folded;
  }

  void add_group(const std::vector<int>& nodes, const Path& path, int first_split, int end_split, int folded) {
    if (first_split >= end_split) return;
    int lowest_index = paths_[nodes[0]].index();
    for (const int node : nodes) lowest_index = std::min(lowest_index, paths_[node].index());
    const int tail_at = append(path.tail), group = int(words.size());
    words.insert(words.end(), {int(nodes.size()), table_at_, path.leading, tail_at, path.index() + 1, lowest_index, folded});
    for (const int node : nodes) words.push_back(row_of_node_0_ + node);
    for (int split = first_split; split < end_split; split = std::max(split + 1, folded)) {
      unit_groups_.push_back(group), unit_splits_.push_back(split);
    }
  }

  PlanLimits limits_;
  std::vector<int32_t> unit_groups_, unit_splits_;
  // Of the segment being added.
  std::vector<Path> paths_;
  int table_at_ = 0, row_of_node_0_ = 0;
};

}  // namespace foredraft
