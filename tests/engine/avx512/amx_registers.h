// The AMX intrinsics that the kernels use, for registers whose rows have 64 bytes.
#pragma once

static thread_local struct {
  int rows;
  __m512i row[16];
} matrix_registers[8];

#define EACH_ROW(index) for (int row = 0; row < matrix_registers[index].rows; ++row)
#define ROW_OF(index) matrix_registers[index].row[row]

EMULATED void _tile_loadconfig(const void* shapes) {
  for (int index = 0; index < 8; ++index) matrix_registers[index] = {static_cast<const uint8_t*>(shapes)[48 + index], {}};
}

EMULATED void _tile_release() {
  for (auto& one : matrix_registers) one.rows = 0;
}

EMULATED void _tile_zero(int index) { EACH_ROW(index) ROW_OF(index) = __m512i{}; }

EMULATED void _tile_loadd(int index, const void* from, long stride) {
  EACH_ROW(index) __builtin_memcpy(&ROW_OF(index), static_cast<const char*>(from) + row * stride, 64);
}

EMULATED void _tile_stream_loadd(int index, const void* from, long stride) { _tile_loadd(index, from, stride); }

EMULATED void _tile_stored(int index, void* to, long stride) {
  EACH_ROW(index) __builtin_memcpy(static_cast<char*>(to) + row * stride, &ROW_OF(index), 64);
}

EMULATED void _tile_dpbssd(int sums, int rows, int columns) {
  EACH_ROW(sums) EACH_LANE {
    const __m512i word = matrix_registers[columns].row[lane];
    for (int shift = 0; shift < 32; shift += 8) ROW_OF(sums) += (ROW_OF(rows)[lane] << shift >> 24) * (word << shift >> 24);
  }
}

// Like the hardware, this adds up a whole register's products before it adds them to the sum.
EMULATED void _tile_dpbf16ps(int sums, int rows, int columns) {
  EACH_ROW(sums) {
    __m512 part{};
    EACH_LANE {
      part = _mm512_dpbf16_ps(part, __m512bh(_mm512_set1_epi32(ROW_OF(rows)[lane])), __m512bh(matrix_registers[columns].row[lane]));
    }
    ROW_OF(sums) = __m512i(__m512(ROW_OF(sums)) + part);
  }
}
