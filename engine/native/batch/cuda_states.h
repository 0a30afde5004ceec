// The recurrent layers' part of a CUDA plan, and the plan of a commit. The kernels' layout.py describes them.
#pragma once

#include <numeric>

#include "../state_paths.h"

namespace foredraft {

// Appends to a plan that has its header.
class WalkWriter {
 public:
  enum { kWalks = 32, kWalksAt, kLinksAt, kKeptRows, kHeader };

  WalkWriter(std::vector<int32_t>& words, int parts) : words_(words), parts_(parts) {}

  void add_step(const std::vector<Segment>& segments) {
    std::vector<int32_t> links;
    for (const Segment& one : segments) {
      const int first = int(links.size()) / kLink, kept = words_[kKeptRows], source_at = add_source(one);
      const bool is_tree = !one.parents.empty();
      for (int node = 0; node < one.nodes(); ++node) {
        const int parent = one.parent(node);
        links.insert(links.end(), {parent < 0 ? -1 : first + parent, source_at, is_tree ? kept + node : -1});
      }
      std::vector<int32_t> visits(one.nodes()), legs;
      std::iota(visits.begin(), visits.end(), 0);
      for (int32_t& visit : visits) visit *= kFlags;
      if (is_tree) {
        visits = visit_tree(one.parents);
        legs = {int(visits.size()), -1, 0};
        words_[kKeptRows] += one.nodes();
      }
      for (int at = 0; !is_tree && at < one.state_writes(parts_); ++at) add_leg(legs, one, one.state_write(at, parts_));
      add_walk(one, source_at, first, kept, visits, legs);
    }
    const int links_at = append(links);
    words_[kLinksAt] = links_at;
    finish();
  }

  // Returns the blocks that it writes.
  std::vector<int32_t> add_commit(std::vector<Segment> segments, Words given) {
    std::erase_if(segments, [](const Segment& one) { return one.parents.empty(); });
    std::vector<Words> trees;
    for (const Segment& one : segments) trees.push_back(one.parents);
    const std::vector<Words> paths = read_paths(given, trees);
    std::vector<int32_t> written;
    for (int at = 0, kept = 0; at < int(paths.size()); kept += segments[at++].nodes()) {
      if (paths[at].empty()) continue;
      const Words target = segments[at].state_write(0, parts_).pages;
      std::vector<int32_t> visits, legs;
      for (const int node : paths[at]) visits.push_back(node * kFlags);
      add_leg(legs, segments[at], {int(visits.size()), target});
      add_walk(segments[at], add_source(segments[at]), kept, kept, visits, legs);
      written.insert(written.end(), target.begin(), target.end());
    }
    finish();
    return written;
  }

 private:
  static constexpr int kLink = 3, kLeg = 3;
  enum { kRestores = 1, kMarks = 2, kFlags = 4 };

  // A kernel holds two states, one of them marked. The mark moves down the largest subtrees, and every other leaf
  // is reached from it.
  static std::vector<int32_t> visit_tree(Words parents) {
    const int count = int(parents.size());
    // These three count from the root above the nodes.
    std::vector<int> sizes(count + 1, 1), heir(count + 1, -1), fork(count + 1, 0);
    for (int node = count - 1; node >= 0; --node) {
      int& largest = heir[parents[node] + 1];
      if (largest < 0 || sizes[node + 1] >= sizes[largest + 1]) largest = node;
      sizes[parents[node] + 1] += sizes[node + 1];
    }
    std::vector<std::vector<int>> leaves(count + 1);
    for (int node = 0; node < count; ++node) {
      const int above = parents[node] + 1;
      fork[node + 1] = fork[above] == above && heir[above] == node ? node + 1 : fork[above];
      if (heir[node + 1] < 0 && fork[node + 1] != node + 1) leaves[fork[node + 1]].push_back(node);
    }
    std::vector<int32_t> visits;
    for (int mark = -1; heir[mark + 1] >= 0; mark = heir[mark + 1]) {
      for (const int leaf : leaves[mark + 1]) {
        const size_t first = visits.size();
        for (int node = leaf; node != mark; node = parents[node]) visits.insert(visits.begin() + first, node * kFlags);
        visits[first] |= kRestores;
      }
      visits.push_back(heir[mark + 1] * kFlags | kRestores | kMarks);
    }
    return visits;
  }

  int append(Words values) {
    words_.insert(words_.end(), values.begin(), values.end());
    return int(words_.size() - values.size());
  }

  int add_source(const Segment& one) { return one.position ? append(one.source_state(parts_)) : -1; }

  void add_leg(std::vector<int32_t>& legs, const Segment& one, Segment::StateWrite write) {
    const bool in_place = one.position && std::ranges::equal(write.pages, one.source_state(parts_));
    legs.insert(legs.end(), {write.rows, append(write.pages), !in_place});
  }

  void add_walk(const Segment& one, int source_at, int first_row, int first_kept, Words visits, Words legs) {
    const int32_t fields[] = {source_at, one.position, first_row, first_kept, append(visits), int(legs.size()) / kLeg};
    walks_.emplace_back(-int(visits.size()), append(fields));
    append(legs);
  }

  // The longest start first.
  void finish() {
    std::sort(walks_.begin(), walks_.end());
    words_[kWalks] = int(walks_.size()), words_[kWalksAt] = int(words_.size());
    for (const auto& walk : walks_) words_.push_back(walk.second);
  }

  std::vector<int32_t>& words_;
  const int parts_;
  std::vector<std::pair<int, int>> walks_;
};

}  // namespace foredraft
