#include "step.h"

#include <algorithm>
#include <stdexcept>

#include "kernels/kernels.h"

namespace foredraft {
namespace {

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

bool all_below(const std::vector<int32_t>& values, int limit) {
  return std::all_of(values.begin(), values.end(), [&](int value) { return 0 <= value && value < limit; });
}

}  // namespace

Step::Step(std::vector<Segment> given, int cache_pages, int vocab_size) : segments(std::move(given)) {
  for (const Segment& segment : segments) {
    const int count = int(segment.tokens.size()), first = int(rows.size());
    require(all_below(segment.tokens, vocab_size), "a token id is outside the vocabulary");
    require(all_below(segment.pages, cache_pages), "a block is outside the KV cache");
    require(segment.start >= 0 && size_t(segment.start) + count <= segment.pages.size() * kPageTokens,
            "a row has no block");
    require(0 <= segment.outputs && segment.outputs <= count, "there are more outputs than rows");
    require(segment.parents.empty() || int(segment.parents.size()) == count, "every row needs a parent");
    first_rows.push_back(first);
    most_slots = std::max(most_slots, segment.start + count);

    const Row prefix{.token = 0, .position = segment.position - 1, .leading = segment.start, .first_scattered = 0,
                     .scattered_count = 0};
    for (int index = 0; index < count; ++index) {
      const int parent_index = segment.parents.empty() ? index - 1 : segment.parents[index];
      require(-1 <= parent_index && parent_index < index, "a parent must come before its children");
      const Row parent = parent_index < 0 ? prefix : rows[first + parent_index];
      const int slot = segment.start + index;
      Row row{segment.tokens[index], parent.position + 1, parent.leading, int(scattered.size()), 0};
      if (parent.leading == slot) {
        row.leading = slot + 1;
      } else {
        for (int at = 0; at < parent.scattered_count; ++at) scattered.push_back(scattered[parent.first_scattered + at]);
        scattered.push_back(slot);
        row.scattered_count = parent.scattered_count + 1;
      }
      rows.push_back(row);
      if (index >= count - segment.outputs) output_rows.push_back(first + index);
    }
  }
}

}  // namespace foredraft
