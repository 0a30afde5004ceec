// Zeroed memory in huge pages, which costs nothing until it is touched.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

namespace foredraft {

template <typename Item>
class Buffer {
 public:
  Buffer() = default;

  explicit Buffer(size_t count) : count_(count), mapped_bytes_(count * sizeof(Item) + kHugePage) {
    mapping_ = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    items_ = reinterpret_cast<Item*>((reinterpret_cast<uintptr_t>(mapping_) + kHugePage - 1) & ~(kHugePage - 1));
#if defined(MADV_HUGEPAGE)
    madvise(items_, count * sizeof(Item), MADV_HUGEPAGE);
#endif
  }

  Buffer(Buffer&& other) noexcept { *this = std::move(other); }

  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(count_, other.count_);
    std::swap(mapped_bytes_, other.mapped_bytes_);
    std::swap(mapping_, other.mapping_);
    std::swap(items_, other.items_);
    return *this;
  }

  ~Buffer() {
    if (mapping_) munmap(mapping_, mapped_bytes_);
  }

  Item* data() const { return items_; }
  size_t size() const { return count_; }

  // Growing loses the contents.
  void reserve(size_t count) {
    if (count > count_) *this = Buffer(count + count / 2);
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;

  size_t count_ = 0, mapped_bytes_ = 0;
  void* mapping_ = nullptr;
  Item* items_ = nullptr;
};

}  // namespace foredraft
