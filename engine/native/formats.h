// A step and its sampling as arrays of 32-bit words. foredraft_engine's step.py and sampling.py describe them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

namespace foredraft {

using Words = std::span<const int32_t>;

constexpr int kBlockSize = 16;
// The counts of segments, rows and outputs.
constexpr int kStepHeader = 3;

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

inline int blocks_for(int slots) { return (slots + kBlockSize - 1) / kBlockSize; }

inline int cache_slot(Words blocks, int at) { return blocks[at / kBlockSize] * kBlockSize + at % kBlockSize; }

inline Words cut(Words words, int64_t at, int64_t count) {
  require(at >= 0 && count >= 0 && at + count <= int64_t(words.size()), "a list lies outside its array");
  return words.subspan(at, count);
}

struct Segment {
  Words tokens, parents, pages;
  int start, position, outputs, adapter;
  Words window_pages = {};
  int window_start = 0;
  Words states = {};

  int nodes() const { return int(parents.empty() ? tokens.size() : parents.size()); }
  int parent(int node) const { return parents.empty() ? node - 1 : parents[node]; }
  // The window group's page for a place in the sequence, counted in blocks.
  int window_page(int place, int part, int parts) const { return window_pages[(place - window_start) * parts + part]; }

  // Where the recurrent state after so many of a chain's rows goes. The last write is to the target.
  struct StateWrite {
    int rows;
    Words pages;
  };
  Words source_state(int parts) const { return states.first(parts); }
  int state_writes(int parts) const { return parts ? 1 + (int(states.size()) - 2 * parts) / (parts + 1) : 0; }
  StateWrite state_write(int index, int parts) const {
    if (index + 1 == state_writes(parts)) return {int(tokens.size()), states.subspan(parts, parts)};
    const Words save = states.subspan(2 * parts + index * (parts + 1), parts + 1);
    return {save[0], save.subspan(1)};
  }
};

// What a model's cache groups ask of a segment. There are no window parts without a window group.
struct CacheGroups {
  bool full = true;
  int window = 0, window_parts = 0, state_parts = 0;
};

class StepWriter {
 public:
  void add(const Segment& one) {
    const int rows = int(one.tokens.size());
    words.insert(words.end(), {rows, int(one.parents.size()), int(one.pages.size()), int(one.window_pages.size()),
                               int(one.states.size()), one.start, one.position, one.outputs, one.adapter, one.window_start});
    for (const Words list : {one.tokens, one.parents, one.pages, one.window_pages, one.states}) {
      words.insert(words.end(), list.begin(), list.end());
    }
    words[0] += 1, words[1] += rows, words[2] += one.outputs;
  }

  int outputs() const { return words[2]; }

  std::vector<int32_t> words = std::vector<int32_t>(kStepHeader);
};

// A kernel that strays takes the process or the device down, so nothing unchecked reaches one.
inline std::vector<Segment> read_step(Words words, int cache_pages, int vocab_size, int max_loras,
                                      CacheGroups groups = {}) {
  const auto all_below = [](Words values, int limit) {
    return std::all_of(values.begin(), values.end(), [&](int value) { return 0 <= value && value < limit; });
  };
  size_t at = 0;
  const auto take = [&](int count) { return cut(words, (at += count) - count, count); };
  std::vector<Segment> segments;
  for (int left = take(kStepHeader)[0]; left > 0; --left) {
    const Words head = take(10), tokens = take(head[0]), parents = take(head[1]), pages = take(head[2]);
    const Segment& one = segments.emplace_back(
        Segment{tokens, parents, pages, head[5], head[6], head[7], head[8], take(head[3]), head[9], take(head[4])});
    require(one.nodes() >= head[0], "every row needs a parent");
    require(all_below(one.tokens, vocab_size), "a token id is outside the vocabulary");
    require(one.start >= 0, "a row has no block");
    const int64_t slots = int64_t(one.start) + one.nodes();
    if (groups.full) {
      require(all_below(one.pages, cache_pages), "a block is outside the KV cache");
      require(slots <= int64_t(one.pages.size()) * kBlockSize, "a row has no block");
    }
    if (groups.window_parts) {
      const int64_t end = one.window_start + int64_t(one.window_pages.size()) / groups.window_parts;
      const int oldest = std::max(0, one.start + 1 - groups.window) / kBlockSize;
      require(all_below(one.window_pages, cache_pages), "a block is outside the KV cache");
      require(0 <= one.window_start && one.window_start <= oldest && slots <= end * kBlockSize, "a window has no block");
    }
    if (const int parts = groups.state_parts) {
      require(head[4] >= 2 * parts && (head[4] - 2 * parts) % (parts + 1) == 0, "a state lacks blocks");
      require(parents.empty() || (head[1] == head[0] && head[4] == 2 * parts), "a tree can only start from a state");
      require(all_below(one.source_state(parts), cache_pages), "a block is outside the KV cache");
      for (int index = 0, rows = 0; index < one.state_writes(parts); ++index) {
        const auto write = one.state_write(index, parts);
        require(all_below(write.pages, cache_pages), "a block is outside the KV cache");
        require(std::exchange(rows, write.rows) < write.rows, "saved states must follow each other within a chain");
      }
    }
    require(0 <= one.outputs && one.outputs <= head[0], "there are more outputs than rows");
    require(0 <= one.adapter && one.adapter <= max_loras, "there is no such adapter slot");
    for (int node = 0; node < one.nodes(); ++node) {
      require(-1 <= one.parent(node) && one.parent(node) < node, "a parent must come before its children");
    }
  }
  return segments;
}

// Each `_at` counts words from the record's own start.
struct SamplingRecord {
  int32_t row;
  uint32_t index;
  uint64_t seed;
  int32_t guesses, logprobs, filtered, top_k;
  int32_t history_at, history_length, prompt_length, path_at, path_length;
  int32_t bias_at, bias_length, allowed_at, allowed_length;
  float gpu_temperature, gpu_top_p, gpu_min_p_gap;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int32_t unused;
  double temperature, top_p, min_p;
};
constexpr int kRecordWords = 30;
static_assert(sizeof(SamplingRecord) == 4 * kRecordWords);

}  // namespace foredraft
