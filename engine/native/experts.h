// Holds one layer's experts. Each is one record: its gated matrix, and then its down matrix.
#pragma once

#include <vector>

#include "buffer.h"
#include "packed_matrix.h"
#include "routing.h"

namespace foredraft {

struct Expert {
  PackedMatrix gated, down;

  size_t record_bytes() const { return gated.record_bytes() + down.record_bytes(); }
  void write_record(char* record) const { gated.write_record(record), down.write_record(record + gated.record_bytes()); }
  Expert in_record(char* record) const { return {gated.in_record(record), down.in_record(record + gated.record_bytes())}; }
};

class Experts {
 public:
  explicit Experts(Router router);
  Experts(const Experts&) = delete;

  // Copies the next expert.
  void add(const Expert& expert);
  bool complete() const { return int(experts_.size()) == router.count; }
  const Expert& operator[](int index) const { return experts_[index]; }

  const Router router;

 private:
  char* allocate(size_t bytes);

  std::vector<Expert> experts_;
  std::vector<Buffer<char>> memory_;
  size_t used_ = 0;  // Of the last buffer.
};

}  // namespace foredraft
