// Turns a step into the one array of integers that the CUDA kernels read. Their layout.py describes it.
#pragma once

#include <numeric>

#include "../formats.h"
#include "cuda_states.h"

namespace foredraft {

// These two mirror Pattern and Limits in foredraft_engine's backends/cuda/plan.py.
struct Pattern {
  int group_rows, spare_parts, filling_groups, window;
  bool in_window_group, causal;
};

struct PlanLimits {
  int vocab_size, blocks, max_loras;
  CacheGroups groups;
  std::vector<Pattern> patterns;
};

class CudaPlan {
 public:
  // The rows beyond the step's are padding, which reads and stores no keys.
  CudaPlan(Words step, int rows, const PlanLimits& limits)
      : words(kHeader + size_t(rows) * kRecord), parts(limits.patterns.size()), groups_(limits.groups) {
    require(limits.patterns.size() <= kPatterns, "the layers attend in too many different ways");
    const std::vector<Segment> segments = read_step(step, limits.blocks, limits.vocab_size, limits.max_loras, groups_);
    std::vector<int> firsts{0}, order(segments.size());
    for (const Segment& one : segments) firsts.push_back(firsts.back() + int(one.tokens.size()));
    require(firsts.back() <= rows, "the step has more rows than its plan");
    const int slots_at = reserve(rows * tables(), -1);
    words[kRows] = firsts.back(), words[kTables] = tables(), words[kSlotsAt] = slots_at;
    for (const Pattern& pattern : limits.patterns) {
      require(pattern.in_window_group ? groups_.window_parts && 0 < pattern.window && pattern.window <= groups_.window
                                      : groups_.full,
              "a layer reads keys that its cache group does not keep");
      sections_.push_back({pattern, reserve(2 * rows, 0)});
    }
    // Few rows over a long context gain the most from spare parts, so they choose first.
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return segments[a].tokens.size() < segments[b].tokens.size(); });
    for (const int at : order) add_rows(segments[at], firsts[at]);
    for (size_t at = 0; at < segments.size(); ++at) {
      for (int row = firsts[at + 1] - segments[at].outputs; row < firsts[at + 1]; ++row) {
        field(words[kOutputs]++, kOutput) = row;
      }
    }
    for (size_t at = 0; at < sections_.size(); ++at) {
      const Section& section = sections_[at];
      const int units_at = append(section.unit_groups), entry = kFirstPattern + int(at) * kPattern;
      append(section.unit_splits);
      words[entry + kUnits] = int(section.unit_groups.size());
      words[entry + kUnitsAt] = units_at, words[entry + kPartsAt] = section.parts_at;
      parts[at] = section.parts;
    }
    if (groups_.state_parts) WalkWriter(words, groups_.state_parts).add_step(segments);
  }

  std::vector<int32_t> words;
  // For each pattern.
  std::vector<int> parts;

 private:
  static constexpr int kSplit = 256, kPatterns = 7;
  enum { kRows, kOutputs, kTables, kSlotsAt, kFirstPattern, kHeader = WalkWriter::kHeader };
  enum { kUnits, kUnitsAt, kPartsAt, kPattern = 4 };
  enum { kToken, kPosition, kIndex, kOutput, kAdapter, kRecord };

  // The keys that a node sees: the sequence's first `leading` slots, then those in `tail`.
  struct Path {
    int index() const { return leading + int(tail.size()) - 1; }

    int leading;
    std::vector<int32_t> tail;
  };

  // One pattern's part of the plan. `table_at` is of the segment being added.
  struct Section : Pattern {
    int oldest(int index) const { return window ? std::max(index + 1 - window, 0) : 0; }

    int parts_at, parts = 0, table_at = 0;
    std::vector<int32_t> unit_groups = {}, unit_splits = {};
  };

  int32_t& field(int row, int name) { return words[kHeader + row * kRecord + name]; }

  int reserve(int count, int value) {
    words.resize(words.size() + count, value);
    return int(words.size()) - count;
  }

  int append(Words values) {
    words.insert(words.end(), values.begin(), values.end());
    return int(words.size() - values.size());
  }

  // The full group's block table comes first, and then one for each part of the window group.
  int tables() const { return groups_.full + groups_.window_parts; }

  int slot(const Segment& segment, int table, int at) const {
    if (table < groups_.full) return cache_slot(segment.pages, at);
    return segment.window_page(at / kBlockSize, table - groups_.full, groups_.window_parts) * kBlockSize + at % kBlockSize;
  }

  void add_rows(const Segment& segment, int first_row) {
    const int count = segment.nodes(), stored = count - int(segment.tokens.size());
    paths_.clear();
    for (int node = 0; node < count; ++node) {
      Path path = segment.parent(node) < 0 ? Path{segment.start} : paths_[segment.parent(node)];
      if (path.leading == segment.start + node) {
        ++path.leading;
      } else {
        path.tail.push_back(segment.start + node);
      }
      paths_.push_back(std::move(path));
    }
    row_of_node_0_ = first_row - stored;
    for (int node = stored; node < count; ++node) {
      const int row = row_of_node_0_ + node, index = paths_[node].index();
      field(row, kToken) = segment.tokens[node - stored];
      field(row, kPosition) = segment.position - segment.start + index;
      field(row, kIndex) = index;
      field(row, kAdapter) = segment.adapter;
      for (int table = 0; table < tables(); ++table) {
        words[words[kSlotsAt] + row * tables() + table] = slot(segment, table, segment.start + node);
      }
    }
    for (Section& section : sections_) add_attention(section, segment);
  }

  void add_attention(Section& section, const Segment& segment) {
    const int count = segment.nodes(), rows = int(segment.tokens.size()), size = section.group_rows;
    require(section.causal || segment.parents.empty(), "only the rows of a chain can see later rows");
    // Only the places that some node sees are listed.
    const int place = section.oldest(segment.start) / kBlockSize, places = blocks_for(segment.start + count) - place;
    const int step = section.in_window_group ? groups_.window_parts : 1;
    const Words pages = section.in_window_group
                            ? cut(segment.window_pages, (place - segment.window_start) * step, places * step)
                            : cut(segment.pages, place, places);
    section.table_at = append(pages) - place * step;
    for (int first = count - rows; first < count; first += size) {
      const int end = std::min(first + size, count);
      const int folded = add_groups(section, segment, first, end, rows < size * section.filling_groups);
      for (int node = first; node < end; ++node) {
        int32_t* own = &words[section.parts_at + 2 * (row_of_node_0_ + node)];
        own[0] = section.parts;
        section.parts += own[1] = std::max(paths_[section.causal ? node : count - 1].index() / kSplit - folded + 2, 1);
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

  int lowest_index(const std::vector<int>& nodes) const {
    int lowest = INT32_MAX;
    for (const int node : nodes) lowest = std::min(lowest, paths_[node].index());
    return lowest;
  }

  // Returns the end of the splits that are summed into the rows' first part.
  int add_groups(Section& section, const Segment& segment, int first, int end, bool may_spread) {
    const auto chains = find_chains(segment, first, end);
    std::vector<int> nodes(end - first);
    std::iota(nodes.begin(), nodes.end(), first);
    // Splits that lie behind every row's window would add exactly nothing.
    const int seen = section.oldest(lowest_index(nodes)) / kSplit;
    // In the splits before the first fork, all the rows see the same keys.
    Path common = section.causal ? paths_[end - 1] : paths_.back();
    int shared = common.index() / kSplit + 1;
    if (chains.size() > 1) {
      common.tail.clear();
      for (const auto& chain : chains) common.leading = std::min(common.leading, paths_[chain[0]].leading);
      shared = std::max(common.leading / kSplit, seen);
    }
    const int wanted = (end - first) * (shared - seen - 1);
    const bool spreads = may_spread && 0 < wanted && wanted <= section.spare_parts;
    if (spreads) section.spare_parts -= wanted;
    const int folded = spreads ? seen + 1 : std::max(shared, seen + 1);
    add_group(section, segment, nodes, common, seen, shared, folded);
    if (chains.size() == 1) return folded;
    for (const auto& chain : chains) {
      add_group(section, segment, chain, paths_[chain[0]], shared, paths_[chain[0]].index() / kSplit + 1, folded);
    }
    return folded;
  }

  void add_group(Section& section, const Segment& segment, const std::vector<int>& nodes, const Path& path,
                 int first_split, int end_split, int folded) {
    if (first_split >= end_split) return;
    const int tail_at = int(words.size());
    const int first_table = section.in_window_group ? groups_.full : 0, end_table = section.in_window_group ? tables() : 1;
    for (const int at : path.tail) {
      for (int table = first_table; table < end_table; ++table) words.push_back(slot(segment, table, at));
    }
    const int group = int(words.size());
    words.insert(words.end(), {int(nodes.size()), section.table_at, path.leading, tail_at, path.index() + 1,
                               lowest_index(nodes), folded});
    for (const int node : nodes) words.push_back(row_of_node_0_ + node);
    for (int split = first_split; split < end_split; split = std::max(split + 1, folded)) {
      section.unit_groups.push_back(group), section.unit_splits.push_back(split);
    }
  }

  CacheGroups groups_;
  std::vector<Section> sections_;
  // Of the segment being added.
  std::vector<Path> paths_;
  int row_of_node_0_ = 0;
};

}  // namespace foredraft
