// The rows of one step, checked and laid out for the kernels.
#pragma once

#include <cstdint>
#include <vector>

namespace foredraft {

// One sequence's part of a step. Mirrors foredraft_engine.step.Segment.
struct Segment {
  std::vector<int32_t> tokens;
  std::vector<int32_t> parents;
  std::vector<int32_t> pages;
  int start;
  int position;
  int outputs;
};

struct Row {
  int token = 0;
  int slot = 0;
  int position = 0;
  // What the row attends to: see Query. Its scattered slots start at Step::scattered[first_scattered].
  int leading = 0;
  int first_scattered = 0;
  int scattered_count = 0;
};

struct Step {
  Step(std::vector<Segment> segments, int cache_pages, int vocab_size);

  std::vector<Segment> segments;
  std::vector<int> first_rows;  // Of each segment.
  std::vector<Row> rows;
  std::vector<int32_t> scattered;
  std::vector<int> output_rows;
  int most_slots = 0;
};

}  // namespace foredraft
