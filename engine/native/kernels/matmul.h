// The matrix product. Lanes are output columns, so each output is one chain of multiply-adds over
// the inputs in order, whatever the number of rows.
#pragma once

#include "aligned_matmul.h"
#include "amx_matmul.h"
#include "blocks.h"
#include "byte_matmul.h"
#include "epilogue.h"
#include "kernels.h"
#include "quantised_matmul.h"
#include "simd.h"

namespace foredraft {
namespace {

// Floats that one row of a packed chunk occupies, for bfloat16 weights.
constexpr int kChunkFloats = kPairProducts ? kChunk / 2 : kChunk;

int tile_rows([[maybe_unused]] Format format, [[maybe_unused]] int depth) {
#if defined(__AMX_TILE__)
  if (runs_on_amx(format, depth)) return kAmxRows;
#endif
  return kTileRows;
}

void pack(Format format, const float* in, int rows, int depth, int span, float* packed) {
#if defined(__AMX_TILE__)
  if (runs_on_amx(format, depth)) return (format == Format::int8 ? pack_amx_bytes : pack_amx_pairs)(in, rows, depth, packed);
#endif
#if defined(__AVX512VNNI__)
  if (format == Format::int8) return round_to_byte_groups(in, rows, depth, packed);
#endif
  if (kShortProducts && format != Format::bfloat16 && format != Format::fp8) {
    return round_to_shorts(format, in, rows, depth, span, packed);
  }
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

template <int kRows>
INLINE void multiply_word(const uint32_t* weights, const float* packed, int word, Floats (&sums)[kRows][kTileVectors]) {
#if defined(__AVX512BF16__)
  Words words[kTileVectors];
  UNROLL for (int v = 0; v < kTileVectors; ++v) words[v] = load<Words>(weights + v * kLanes);
  UNROLL for (int row = 0; row < kRows; ++row) {
    const Words pair = load<uint32_t>(packed + row * kChunk / 2 + word) + Words{};
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      sums[row][v] = _mm512_dpbf16_ps(sums[row][v], __m512bh(words[v]), __m512bh(pair));
    }
  }
#else
  UNROLL for (int input = 0; input < 2; ++input) {
    Floats columns[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Words words = load<Words>(weights + v * kLanes);
      columns[v] = input ? high_half(words) : low_half(words);
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats activation = splat(packed[row * kChunk + word * 2 + input]);
      UNROLL for (int v = 0; v < kTileVectors; ++v) add_product(sums[row][v], columns[v], activation);
    }
  }
#endif
}

// Continues the sums of one tile over `chunks` chunks of inputs.
template <int kRows = kTileRows>
void multiply_tile(int rows, const uint32_t* weights, const float* packed, int chunks, bool fresh, float* saved,
                   Prefetcher ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_tile<kRows - 1>(rows, weights, packed, chunks, fresh, saved, ahead);
  }
  constexpr int kWords = kChunk / 2, kChunksAhead = 6;
  Floats sums[kRows][kTileVectors];
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      sums[row][v] = fresh ? Floats{} : load(saved + row * kPanel + v * kLanes);
    }
  }
  for (int chunk = 0; chunk < chunks; ++chunk) {
    UNROLL for (int word = 0; word < kWords; ++word) {
      ahead.issue_for<kWords>(word);
      // Full tiles come from many rows, whose activations outgrow the second-level cache.
      if (kPairProducts && kRows >= kTileRows - 2 && word * kLanes < kRows * kChunkFloats) {
        __builtin_prefetch(packed + kChunksAhead * kRows * kChunkFloats + word * kLanes);
      }
      multiply_word<kRows>(weights + word * kPanel, packed, word, sums);
      keep_order();
    }
    weights += kWords * kPanel;
    packed += kRows * kChunkFloats;
  }
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) store(saved + row * kPanel + v * kLanes, sums[row][v]);
  }
}

void multiply_panels(const MatmulTask& task) {
  const Blocks blocks(task, kSlices);
  blocks.for_each([&](const Visit& at) {
    const float* packed =
        task.packed + size_t(at.row) * task.depth + size_t(at.first_input / kChunk) * at.rows * kChunkFloats;
    for (int slice = 0; slice < kSlices; ++slice) {
      multiply_tile(at.rows, at.weights + slice * kTileColumns, packed, at.inputs / kChunk,
                    at.first_input == 0, at.sums + slice * kTileColumns, blocks.prefetcher(at, slice));
    }
  });
}

void matmul(const MatmulTask& task) {
#if defined(__AMX_TILE__)
  if (runs_on_amx(task.format, task.depth)) {
    return task.format == Format::int8 ? AmxProduct<true>(task).run() : AmxProduct<false>(task).run();
  }
#endif
  switch (task.format) {
    case Format::bfloat16: multiply_panels(task); break;
#if defined(__AVX512VNNI__)
    case Format::int8: multiply_byte_panels(task); break;
#else
    case Format::int8: multiply_quantised_panels<Format::int8>(task); break;
#endif
    case Format::fp8: multiply_quantised_panels<Format::fp8>(task); break;
    case Format::int4: multiply_quantised_panels<Format::int4>(task); break;
    case Format::mxfp4: multiply_quantised_panels<Format::mxfp4>(task); break;
    case Format::int16: multiply_aligned_panels(task); break;
  }
  finish(task);
}

}  // namespace
}  // namespace foredraft
