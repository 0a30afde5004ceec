#include "step.h"

#include <algorithm>

#include "kernels/kernels.h"

namespace foredraft {

static_assert(kPageTokens == kBlockSize);

Step::Step(Words given, int cache_pages, int vocab_size, int max_loras, CacheGroups groups)
    : words(given.begin(), given.end()), segments(read_step(words, cache_pages, vocab_size, max_loras, groups)) {
  std::vector<Row> nodes;
  for (const Segment& segment : segments) {
    const int count = segment.nodes(), stored = count - int(segment.tokens.size());
    first_rows.push_back(int(rows.size()));
    most_slots = std::max(most_slots, segment.start + count);

    const Row prefix{.position = segment.position - 1, .leading = segment.start};
    nodes.clear();
    for (int index = 0; index < count; ++index) {
      const Row parent = segment.parent(index) < 0 ? prefix : nodes[segment.parent(index)];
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
