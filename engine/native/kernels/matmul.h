// The matrix product. Lanes are output columns, so each output is one chain of multiply-adds over
// the inputs in order, whatever the number of rows.
#pragma once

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
constexpr int kTileRows = kRegisters == 32 ? 12 : 5;
constexpr int kTileColumns = kTileVectors * kLanes;
// Words of one column in a block: what a panel contributes before the next panel has its turn.
constexpr int kBlockWords = 160;
constexpr int kLine = 64;
// A core reads memory fastest with several streams in flight.
constexpr int kStreams = 4;

// Walks the next block while this one is multiplied, so that memory and arithmetic overlap.
struct Prefetcher {
  const char* at;
  size_t stream_bytes;
  int step;

  INLINE void issue(int sequence) {
    __builtin_prefetch(at + sequence % kStreams * stream_bytes, 0, 2);
    if (sequence % kStreams == kStreams - 1) at += step;
  }
};

template <Format kFormat>
constexpr bool kPacksPairs = kPairProducts && kFormat == Format::bfloat16;
// Floats that one row of a packed chunk occupies.
template <Format kFormat>
constexpr int kChunkFloats = kPacksPairs<kFormat> ? kChunk / 2 : kChunk;

void pack(Format format, const float* in, int rows, int depth, float* packed) {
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
        const Floats sum = load(task.sums + (size_t(panel) * task.rows + row) * kPanel + column);
        return task.scales ? sum * load(task.scales + panel * kPanel + column) : sum;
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
  const int chunk_words = kChunk / inputs_per_word(kFormat);
  const int chunks = task.depth / kChunk;
  const size_t panel_words = size_t(chunks) * chunk_words * kPanel;
  const int blocks = count_tiles(chunks * chunk_words, kBlockWords);
  const int block_chunks = count_tiles(chunks, blocks);
  const size_t stream_bytes = size_t(block_chunks) * chunk_words * kPanel * sizeof(uint32_t) / kStreams;
  const int tiles = count_tiles(task.rows, kTileRows);
  // Every pass over a block prefetches its share of the next.
  const int passes = tiles * (kPanel / kTileColumns);
  const int step = count_tiles(kLine, passes);

  for (int first = 0; first < chunks; first += block_chunks) {
    const int count = smaller(block_chunks, chunks - first);
    for (int tile = 0; tile < tiles; ++tile) {
      const int row = share_start(task.rows, tiles, tile);
      const int rows = share_start(task.rows, tiles, tile + 1) - row;
      const float* packed = task.packed + size_t(row) * task.depth + size_t(first) * rows * kChunkFloats<kFormat>;
      for (int panel = 0; panel < task.panels; ++panel) {
        const uint32_t* block = task.weights + panel * panel_words + size_t(first) * chunk_words * kPanel;
        const uint32_t* next = first + count < chunks ? block + size_t(count) * chunk_words * kPanel
                                                      : task.next + panel * task.next_panel_words;
        float* saved = task.sums + (size_t(panel) * task.rows + row) * kPanel;
        for (int column = 0; column < kPanel; column += kTileColumns) {
          const int pass = (tile * kPanel + column) / kTileColumns;
          const Prefetcher ahead{reinterpret_cast<const char*>(next) + stream_bytes * pass / passes, stream_bytes,
                                 step};
          multiply_tile<kFormat>(rows, block + column, packed, count, first == 0, saved + column, ahead);
        }
      }
    }
  }
  finish(task);
}

void matmul(const MatmulTask& task) {
  task.format == Format::int8 ? multiply_panels<Format::int8>(task) : multiply_panels<Format::bfloat16>(task);
}

}  // namespace
}  // namespace foredraft
