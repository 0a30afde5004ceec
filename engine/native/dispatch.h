// Chooses kernels for the CPU at hand.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "thread_pool.h"

namespace foredraft {

// The kernel paths that this CPU can run, fastest first.
std::vector<const Kernels*> runnable_kernels();

// One kernel path, with the threads that run it.
struct Device {
  Device(const std::string& path, int threads);

  const Kernels& kernels;
  ThreadPool pool;
};

}  // namespace foredraft
