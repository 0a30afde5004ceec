// Threads that spin between the operations of a step, and sleep between steps.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace foredraft {

class ThreadPool {
 public:
  // The caller counts as one of the threads.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(shares_.size()); }

  // Holds the pool for one caller, and keeps its workers awake.
  class Shift {
   public:
    explicit Shift(ThreadPool& pool);
    ~Shift();

   private:
    ThreadPool& pool_;
    std::lock_guard<std::mutex> exclusive_;
    unsigned saved_float_mode_;
  };

  // Calls work(task, thread) for every task, during a Shift. Each thread starts on its own even share
  // and then takes from the others', so a thread that lost its core holds up one task at most.
  template <typename Work>
  void run(int tasks, const Work& work) {
    if (tasks == 1) return work(0, 0);
    dispatch(tasks, &work, [](const void* self, int task, int thread) { (*static_cast<const Work*>(self))(task, thread); });
  }

 private:
  using Call = void (*)(const void*, int, int);
  // The unclaimed tasks: the first in the low half, the end in the high half.
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};
  };

  void dispatch(int tasks, const void* work, Call call);
  void drain(int thread);
  void serve(int thread);
  void set_awake(bool awake);

  std::vector<Share> shares_;
  alignas(64) std::atomic<uint64_t> round_{0};
  const void* work_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> awake_{false};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::mutex caller_, sleep_;
  std::condition_variable wake_;
  bool closing_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace foredraft
