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
    const int count = int(segment.parents.empty() ? segment.tokens.size() : segment.parents.size());
    const int stored = count - int(segment.tokens.size());
    require(stored >= 0, "every row needs a parent");
    require(all_below(segment.tokens, vocab_size), "a token id is outside the vocabulary");
    require(all_below(segment.pages, cache_pages), "a block is outside the KV cache");
    require(segment.start >= 0 && size_t(segment.start) + count <= segment.pages.size() * kPageTokens,
            "a row has no block");
    require(0 <= segment.outputs && segment.outputs <= count - stored, "there are more outputs than rows");
    first_rows.push_back(int(rows.size()));
    most_slots = std::max(most_slots, segment.start + count);

    const Row prefix{.position = segment.position - 1, .leading = segment.start};
    std::vector<Row> nodes;
    for (int index = 0; index < count; ++index) {
      const int parent_index = segment.parents.empty() ? index - 1 : segment.parents[index];
      require(-1 <= parent_index && parent_index < index, "a parent must come before its children");
      const Row parent = parent_index < 0 ? prefix : nodes[parent_index];
      Row node{.slot = segment.start + index, .position = parent.position + 1, .leading = parent.leading};
      if (parent.leading == node.slot) {
        ++node.leading;
      } else {
        node.first_scattered = int(scattered.size());
        node.scattered_count = parent.scattered_count + 1;
        for (int at = 0; at < parent.scattered_count; ++at) scattered.push_back(scattered[parent.first_scattered + at]);
        scattered.push_back(node.slot);
      }
      nodes.push_back(node);
      if (index < stored) continue;
      if (index >= count - segment.outputs) output_rows.push_back(int(rows.size()));
      node.token = segment.tokens[index - stored];
      rows.push_back(node);
    }
  }
}

}  // namespace foredraft
