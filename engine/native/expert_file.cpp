#include "expert_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <thread>

namespace foredraft {
namespace {

// Calls move(bytes done) until all are.
template <typename Move>
void move_all(size_t bytes, const Move& move) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t moved = move(done);
    if (moved > 0) {
      done += moved;
    } else if (moved == 0 || errno != EINTR) {
      throw std::system_error(moved ? errno : EIO, std::generic_category());
    }
  }
}

}  // namespace

ExpertFile::ExpertFile(int descriptor, double bytes_per_second)
    : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)), bytes_per_second_(bytes_per_second) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
#if defined(__APPLE__)
  direct_ = fcntl(descriptor_, F_NOCACHE, 1) == 0;
#else
  direct_ = fcntl(descriptor_, F_SETFL, O_DIRECT) == 0;
  if (!direct_) posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
#endif
}

ExpertFile::~ExpertFile() { close(descriptor_); }

// For file systems without direct reads.
void ExpertFile::drop_cached([[maybe_unused]] size_t offset, [[maybe_unused]] size_t bytes) const {
#if !defined(__APPLE__)
  if (!direct_) posix_fadvise(descriptor_, offset, bytes, POSIX_FADV_DONTNEED);
#endif
}

size_t ExpertFile::append(const char* from, size_t bytes) {
  move_all(bytes, [&](size_t done) { return pwrite(descriptor_, from + done, bytes - done, size_ + done); });
  if (!direct_ && fsync(descriptor_)) throw std::system_error(errno, std::generic_category());
  drop_cached(size_, bytes);
  return (size_ += bytes) - bytes;
}

void ExpertFile::read(size_t offset, size_t bytes, char* to) {
  Clock::time_point due;
  if (bytes_per_second_ > 0) {
    const std::chrono::duration<double> taken(bytes / bytes_per_second_);
    std::lock_guard lock(pace_);
    due = busy_until_ = std::max(busy_until_, Clock::now()) + std::chrono::ceil<Clock::duration>(taken);
  }
  move_all(bytes, [&](size_t done) { return pread(descriptor_, to + done, bytes - done, offset + done); });
  drop_cached(offset, bytes);
  std::this_thread::sleep_until(due);
}

}  // namespace foredraft
