// The matrix product. Lanes are output columns, so each output is one chain of multiply-adds over
// the inputs in order, whatever the number of rows.
#pragma once

#include "blocks.h"
#include "integer_matmul.h"
#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

#if defined(__AVX512BF16__)
constexpr bool kPairProducts = true;
#else
constexpr bool kPairProducts = false;
#endif

// A tile keeps kTileRows * kTileVectors sums in registers.
constexpr int kTileVectors = 2;
constexpr int kTileRows = kRegisters == 32 ? 14 : 5;
constexpr int kTileColumns = kTileVectors * kLanes;

template <Format kFormat>
constexpr bool kPacksPairs = kPairProducts && kFormat == Format::bfloat16;
// Floats that one row of a packed chunk occupies.
template <Format kFormat>
constexpr int kChunkFloats = kPacksPairs<kFormat> ? kChunk / 2 : kChunk;

void pack(Format format, const float* in, int rows, int depth, float* packed) {
#if defined(__AVX512VNNI__)
  if (format == Format::int8) return quantize_rows(in, rows, depth, packed);
#endif
  for (int first = 0; first < depth; first += kChunk) {
    for (int row = 0; row < rows; ++row) {
      const float* from = in + size_t(row) * depth + first;
      if (kPairProducts && format == Format::bfloat16) {
        uint16_t rounded[kChunk];
        for (int input = 0; input < kChunk; ++input) rounded[input] = uint16_t(to_bfloat16(from[input]));
        __builtin_memcpy(packed, rounded, sizeof rounded);
        packed += kChunk / 2;
      } else {
        __builtin_memcpy(packed, from, kChunk * sizeof(float));
        packed += kChunk;
      }
    }
  }
}

// An int8 weight is read together with the bytes below it, as a fraction: the quantiser allows for
// them, which saves masking them off here.
template <Format kFormat>
INLINE Floats unpack(Words words, int input) {
  if constexpr (kFormat == Format::int8) return __builtin_convertvector(Ints(words << (24 - 8 * input)), Floats);
  return input == 0 ? low_half(words) : high_half(words);
}

template <Format kFormat, int kRows>
INLINE void multiply_word(const uint32_t* weights, const float* packed, int word,
                          Floats (&sums)[kRows][kTileVectors]) {
  Words words[kTileVectors];
  UNROLL for (int v = 0; v < kTileVectors; ++v) words[v] = load<Words>(weights + v * kLanes);
#if defined(__AVX512BF16__)
  if constexpr (kPacksPairs<kFormat>) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Words pair = load<uint32_t>(packed + row * kChunk / 2 + word) + Words{};
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        sums[row][v] = _mm512_dpbf16_ps(sums[row][v], __m512bh(words[v]), __m512bh(pair));
      }
    }
    return;
  }
#endif
  constexpr int kInputs = kFormat == Format::int8 ? 4 : 2;
  UNROLL for (int input = 0; input < kInputs; ++input) {
    Floats columns[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) columns[v] = unpack<kFormat>(words[v], input);
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats activation = splat(packed[row * kChunk + word * kInputs + input]);
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        sums[row][v] = multiply_add(columns[v], activation, sums[row][v]);
      }
    }
  }
}

// Continues the sums of one tile over `chunks` chunks of inputs.
template <Format kFormat, int kRows = kTileRows>
void multiply_tile(int rows, const uint32_t* weights, const float* packed, int chunks, bool fresh, float* saved,
                   Prefetcher ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_tile<kFormat, kRows - 1>(rows, weights, packed, chunks, fresh, saved, ahead);
  }
  constexpr int kWords = kChunk / (kFormat == Format::int8 ? 4 : 2);
  Floats sums[kRows][kTileVectors];
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      sums[row][v] = fresh ? Floats{} : load(saved + row * kPanel + v * kLanes);
    }
  }
  for (int chunk = 0; chunk < chunks; ++chunk) {
    UNROLL for (int word = 0; word < kWords; ++word) {
      ahead.issue(2 * word);
      ahead.issue(2 * word + 1);
      multiply_word<kFormat, kRows>(weights + word * kPanel, packed, word, sums);
      // Stops the compiler from hoisting later loads, which would spill the sums.
      asm volatile("" ::: "memory");
    }
    weights += kWords * kPanel;
    packed += kRows * kChunkFloats<kFormat>;
  }
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) store(saved + row * kPanel + v * kLanes, sums[row][v]);
  }
}

void finish(const MatmulTask& task) {
  for (int row = 0; row < task.rows; ++row) {
    float* out = task.out + size_t(row) * task.out_stride;
    for (int panel = 0; panel < task.panels; ++panel) {
      const auto sum_at = [&](int column) {
        Floats sum = load(task.sums + (size_t(panel) * task.rows + row) * kPanel + column);
        if (task.scales) sum *= load(task.scales + panel * kPanel + column);
        return task.bias ? sum + load(task.bias + panel * kPanel + column) : sum;
      };
      const int width = task.epilogue == Epilogue::swiglu ? kPanel / 2 : kPanel;
      for (int column = 0; column < width; column += kLanes, out += kLanes) {
        Floats value = sum_at(column);
        if (task.epilogue == Epilogue::add) value += load(out);
        if (task.epilogue == Epilogue::swiglu) value = value / (1.f + exponential(-value)) * sum_at(column + width);
        store(out, value);
      }
    }
  }
}

template <Format kFormat>
void multiply_panels(const MatmulTask& task) {
  constexpr int kSlices = kPanel / kTileColumns;
  const Blocks blocks(task, kTileRows, kSlices);
  blocks.for_each([&](const Visit& at) {
    const float* packed =
        task.packed + size_t(at.row) * task.depth + size_t(at.first_input / kChunk) * at.rows * kChunkFloats<kFormat>;
    for (int slice = 0; slice < kSlices; ++slice) {
      multiply_tile<kFormat>(at.rows, at.weights + slice * kTileColumns, packed, at.inputs / kChunk,
                             at.first_input == 0, at.sums + slice * kTileColumns, blocks.prefetcher(at, slice));
    }
  });
}

void matmul(const MatmulTask& task) {
  if (task.format == Format::bfloat16) {
    multiply_panels<Format::bfloat16>(task);
  } else {
#if defined(__AVX512VNNI__)
    multiply_integer_panels(task, kTileRows);
#else
    multiply_panels<Format::int8>(task);
#endif
  }
  finish(task);
}

}  // namespace
}  // namespace foredraft
