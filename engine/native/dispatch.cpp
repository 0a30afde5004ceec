#include "dispatch.h"

#include <stdexcept>

#if defined(WITH_AMX)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace foredraft {

namespace paths {
extern const Kernels portable, avx2, avx512, avx512vnni, avx512bf16, amx;
}

#if defined(WITH_AMX)
static bool may_use_amx() {
#if defined(EMULATE_AVX512)
  return true;
#else
  constexpr unsigned kBfloat16 = 1 << 22, kRegisters = 1 << 24, kBytes = 1 << 25, kAll = kBfloat16 | kRegisters | kBytes;
  unsigned unused, features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  // Linux lends the registers only to a process that asks.
  constexpr int kRequestPermission = 0x1023, kRegisterState = 18;
  return (features & kAll) == kAll && syscall(SYS_arch_prctl, kRequestPermission, kRegisterState) == 0;
#endif
}
#endif

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(EMULATE_AVX512)
  const bool avx512 = avx2, vnni = avx2, bf16 = avx2;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
#endif
#if defined(WITH_AMX)
  if (bf16 && may_use_amx()) found.push_back(&paths::amx);
#endif
  if (bf16) found.push_back(&paths::avx512bf16);
  if (vnni) found.push_back(&paths::avx512vnni);
  if (avx512) found.push_back(&paths::avx512);
  if (avx2) found.push_back(&paths::avx2);
#endif
  found.push_back(&paths::portable);
  return found;
}

static const Kernels& find_kernels(const std::string& path) {
  for (const Kernels* kernels : runnable_kernels()) {
    if (path == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the kernel path " + path);
}

bool prefers_many_streams() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel") && !__builtin_cpu_is("skylake-avx512");
#else
  return false;
#endif
}

Device::Device(const std::string& path, int threads, bool many_streams)
    : kernels(find_kernels(path)), many_streams(many_streams), pool(threads) {}

}  // namespace foredraft
