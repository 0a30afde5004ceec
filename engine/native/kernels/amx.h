// The matrix registers of AMX. Products add to a square of four: registers 0 and 1 for the rows in 4, and
// 2 and 3 for those in 5, with the columns in 6 and 7. No row of a product affects another.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

#if defined(__AMX_TILE__)
constexpr int kAmxRows = 16, kAmxRowBytes = 64;

// GCC does not know that these registers are loaded from memory, and would drop or delay the writes to it.
INLINE void publish(const void* written) { __asm__ volatile("" : : "r"(written) : "memory"); }

// To the second-level cache.
INLINE void prefetch(const void* at) { __builtin_prefetch(at, 0, 2); }

// Holds the registers for one call, since another library may shape them between calls.
class AmxRegisters {
 public:
  INLINE explicit AmxRegisters(int rows) {
    struct alignas(64) {
      uint8_t palette = 1, unused[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    UNROLL for (int index = 0; index < 8; ++index) {
      shapes.row_bytes[index] = kAmxRowBytes;
      shapes.rows[index] = index < 6 ? rows : kAmxRows;
    }
    publish(&shapes);
    _tile_loadconfig(&shapes);
    keep_order();
  }

  INLINE ~AmxRegisters() { _tile_release(); }
};
#endif

}  // namespace
}  // namespace foredraft
