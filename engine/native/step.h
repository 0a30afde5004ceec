// The rows of one step, checked and laid out for the kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "formats.h"

namespace foredraft {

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
  Step(Words given, int cache_pages, int vocab_size, int max_loras, CacheGroups groups);

  std::vector<int32_t> words;  // A copy, since a paused step outlasts its call.
  std::vector<Segment> segments;
  std::vector<int> first_rows;  // Of each segment.
  std::vector<Row> rows;
  std::vector<int32_t> scattered;
  std::vector<int> output_rows;
  int most_slots = 0;
};

}  // namespace foredraft
