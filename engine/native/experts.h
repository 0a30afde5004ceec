// Holds one layer's experts, in memory or in an expert cache. Each is one record: its gated matrix, and then
// its down matrix.
#pragma once

#include <vector>

#include "buffer.h"
#include "expert_cache.h"
#include "packed_matrix.h"
#include "routing.h"

namespace foredraft {

struct Expert {
  PackedMatrix gated, down;

  size_t record_bytes() const { return gated.record_bytes() + down.record_bytes(); }
  void write_record(char* record) const { gated.write_record(record), down.write_record(record + gated.record_bytes()); }
  Expert in_record(char* record) const {
    return {gated.in_record(record), down.in_record(record + gated.record_bytes())};
  }
};

class Experts {
 public:
  explicit Experts(Router router, std::shared_ptr<ExpertCache> cache = {});
  Experts(const Experts&) = delete;

  // Copies the next expert.
  void add(const Expert& expert);
  bool complete() const { return int(experts_.size()) == router.count; }
  // With a cache, this has only the shapes: `in_record` adds the weights.
  const Expert& operator[](int index) const { return experts_[index]; }

  const Router router;
  const std::shared_ptr<ExpertCache> cache;
  const int layer;  // In the cache.

 private:
  char* allocate(size_t bytes);

  std::vector<Expert> experts_;
  std::vector<Buffer<char>> memory_;
  size_t used_ = 0;  // Of the last buffer.
};

}  // namespace foredraft
