// Chooses kernels for the CPU at hand.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "thread_pool.h"

namespace foredraft {

// The kernel paths that this CPU can run, fastest first.
std::vector<const Kernels*> runnable_kernels();

// Ice Lake does. In order, Zen 5 is a fifth faster, and Skylake up to a tenth at 6 to 14 rows.
bool prefers_many_streams();

// One kernel path, with the threads that run it.
struct Device {
  Device(const std::string& path, int threads, bool many_streams);

  const Kernels& kernels;
  const bool many_streams;
  ThreadPool pool;
};

}  // namespace foredraft
