// The slow tier: a file of packed experts, kept out of the page cache.
#pragma once

#include <chrono>
#include <cstddef>
#include <mutex>

namespace foredraft {

class ExpertFile {
 public:
  // Of every address, offset and size.
  static constexpr size_t kAlignment = 4096;

  // It keeps a descriptor of its own. Reads are held to `bytes_per_second`, unless that is 0.
  ExpertFile(int descriptor, double bytes_per_second);
  ExpertFile(const ExpertFile&) = delete;
  ~ExpertFile();

  // Returns the offset. Throws std::system_error, as `read` does.
  size_t append(const char* from, size_t bytes);
  // Any thread may call it.
  void read(size_t offset, size_t bytes, char* to);

 private:
  using Clock = std::chrono::steady_clock;

  void drop_cached(size_t offset, size_t bytes) const;

  const int descriptor_;
  const double bytes_per_second_;
  bool direct_ = false;
  size_t size_ = 0;
  std::mutex pace_;
  Clock::time_point busy_until_;
};

}  // namespace foredraft
