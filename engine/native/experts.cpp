#include "experts.h"

#include "formats.h"

namespace foredraft {

Experts::Experts(Router given, std::shared_ptr<ExpertCache> shared)
    : router(std::move(given)), cache(std::move(shared)), layer(cache ? cache->add_layer() : 0) {
  require(0 < router.top_k && router.top_k <= router.count, "top_k must be between 1 and the number of experts");
  require(router.scales.empty() || int(router.scales.size()) == router.count, "each expert needs a scale");
}

void Experts::add(const Expert& expert) {
  const Expert& first = experts_.empty() ? expert : experts_[0];
  require(!complete(), "there are too many experts");
  require(expert.gated.outputs == 2 * expert.down.depth && expert.gated.inputs == expert.down.outputs &&
              expert.gated.inputs == first.gated.inputs && expert.down.inputs == first.down.inputs,
          "the experts' widths differ");
  if (cache) {
    cache->add(layer, expert.record_bytes(), [&](char* record) { expert.write_record(record); });
    experts_.push_back(expert);
    return;
  }
  char* record = allocate(expert.record_bytes());
  expert.write_record(record);
  experts_.push_back(expert.in_record(record));
}

char* Experts::allocate(size_t bytes) {
  if (memory_.empty() || used_ + bytes > memory_.back().size()) {
    // Records differ a little, by their strays. Room that is never touched costs nothing.
    memory_.emplace_back((bytes + bytes / 16) * (router.count - experts_.size()));
    used_ = 0;
  }
  return memory_.back().data() + std::exchange(used_, used_ + bytes);
}

}  // namespace foredraft
