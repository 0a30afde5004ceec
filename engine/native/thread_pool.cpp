#include "thread_pool.h"

#include <stdexcept>

#include "kernels/kernels.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace foredraft {
namespace {

// Every thread must round alike, whatever another library did to the caller's. Denormals are slow,
// so they count as zero.
constexpr unsigned kFloatMode = 0x9fc0;

unsigned exchange_float_mode(unsigned mode) {
#if defined(__x86_64__)
  const unsigned previous = _mm_getcsr();
  _mm_setcsr(mode);
  return previous;
#else
  return mode;
#endif
}

// Spins briefly, then offers the core to other processes at every turn.
template <typename Done>
void spin_until(const Done& done) {
  for (int spins = 256; !done();) {
    if (spins == 0) {
      std::this_thread::yield();
      continue;
    }
    --spins;
#if defined(__x86_64__)
    _mm_pause();
#endif
  }
}

size_t checked_count(int threads) {
  if (threads < 1) throw std::invalid_argument("threads must be at least 1");
  return threads;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(checked_count(threads)) {
  for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
}

ThreadPool::~ThreadPool() {
  {
    std::lock_guard lock(sleep_);
    closing_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

ThreadPool::Shift::Shift(ThreadPool& pool)
    : pool_(pool), exclusive_(pool.caller_), saved_float_mode_(exchange_float_mode(kFloatMode)) {}

ThreadPool::Shift::~Shift() {
  pool_.set_awake(false);
  exchange_float_mode(saved_float_mode_);
}

void ThreadPool::set_awake(bool awake) {
  if (awake_ == awake) return;
  {
    std::lock_guard lock(sleep_);
    awake_ = awake;
  }
  if (awake) wake_.notify_all();
}

void ThreadPool::dispatch(int tasks, const void* work, Call call) {
  work_ = work;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < size(); ++thread) {
    const uint64_t first = share_start(tasks, size(), thread), end = share_start(tasks, size(), thread + 1);
    shares_[thread].range.store(end << 32 | first, std::memory_order_release);
  }
  round_.fetch_add(1, std::memory_order_release);
  set_awake(true);
  drain(0);
  spin_until([this] { return unfinished_.load(std::memory_order_acquire) == 0; });
}

void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int offset = 0; offset < size(); ++offset) {
    std::atomic<uint64_t>& share = shares_[(thread + offset) % size()].range;
    for (uint64_t range = share.load(); uint32_t(range) < range >> 32; range = share.load()) {
      // Taking from the far end of another's share leaves its owner a sequential read.
      const bool own = offset == 0;
      const int task = own ? uint32_t(range) : (range >> 32) - 1;
      if (!share.compare_exchange_weak(range, own ? range + 1 : range - (uint64_t(1) << 32))) continue;
      // The round cannot end while this task is unfinished, so work_ is this round's.
      call_(work_, task, thread);
      ++finished;
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  exchange_float_mode(kFloatMode);
  for (uint64_t seen = 0;;) {
    if (!awake_) {
      std::unique_lock lock(sleep_);
      wake_.wait(lock, [this] { return awake_ || closing_; });
      if (closing_) return;
    }
    spin_until([&] { return round_.load(std::memory_order_acquire) != seen || !awake_; });
    seen = round_.load(std::memory_order_acquire);
    drain(thread);
  }
}

}  // namespace foredraft
