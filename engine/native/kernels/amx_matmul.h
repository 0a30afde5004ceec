// Products with bfloat16 and int8 weights on AMX. A panel is already two registers of columns side by side.
//
// For int8, a row is rounded to 16 bits with one scale, and multiplied as a row of high bytes and one of low
// bytes. The sums are exact, and need no scaling until the end.
#pragma once

#include "amx.h"
#include "blocks.h"
#include "epilogue.h"
#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

#if defined(__AMX_TILE__)
// The words of a column that one step of a product takes.
constexpr int kStepWords = 16;
constexpr int kPanelRowBytes = kPanel * sizeof(uint32_t), kStepBytes = kStepWords * kPanelRowBytes;
// Over this many steps, a square's rows stay in the first-level cache while the panels pass.
constexpr int kBlockSteps = 16;
constexpr int kSquareFloats = 2 * kAmxRows * kPanel;

INLINE bool runs_on_amx(Format format, int depth) {
  // Beyond this depth, the sums of bytes could overflow.
  constexpr int kDeepest = 1 << 16;
  return format == Format::bfloat16 || (format == Format::int8 && depth % kAmxRowBytes == 0 && depth <= kDeepest);
}

// A tile lies as [step][row][32 inputs].
void pack_amx_pairs(const float* in, int rows, int depth, float* packed) {
  for (int row = 0; row < rows; ++row) {
    const float* from = in + size_t(row) * depth;
    float* to = packed + row * kStepWords;
    for (int first = 0; first < depth; first += 2 * kLanes, to += rows * kStepWords) {
      store(to, _mm512_cvtne2ps_pbh(load(from + first + kLanes), load(from + first)));
    }
  }
}

// A tile lies as [high, low][step][row][64 inputs], and then the rows' scales.
void pack_amx_bytes(const float* in, int rows, int depth, float* packed) {
  constexpr float kPeak = 127 * 256;
  const size_t plane = size_t(rows) * depth / sizeof(float);
  for (int row = 0; row < rows; ++row) {
    const float* from = in + size_t(row) * depth;
    const float peak = peak_of(from, depth), steps = peak > 0 ? kPeak / peak : 0;
    packed[2 * plane + row] = peak / kPeak;
    for (int at = 0; at < depth; at += kLanes) {
      const Ints whole = Ints(_mm512_cvtps_epi32(load(from + at) * steps)), high = (whole + 128) >> 8;
      float* to = packed + (at / kAmxRowBytes * rows + row) * kStepWords + at % kAmxRowBytes / sizeof(float);
      store(to, _mm512_cvtsepi32_epi8(__m512i(high)));
      store(to + plane, _mm512_cvtsepi32_epi8(__m512i(whole - (high << 8))));
    }
  }
}

// The packed rows that fill one register. Without rows, the register is not used.
struct Operand {
  const float* packed;
  int row, rows;

  INLINE const float* at(int step) const { return packed + step * rows * kStepWords; }
};

// The rows of a square: two tiles of bfloat16, or the high and low bytes of one.
struct Band {
  int index;
  Operand upper, lower;
};

template <bool kBytes>
class AmxProduct {
 public:
  explicit AmxProduct(const MatmulTask& task)
      : task_(task),
        tiles_(count_tiles(task.rows, kAmxRows)),
        bands_(kBytes ? tiles_ : count_tiles(tiles_, 2)),
        steps_(task.depth / inputs_per_word(task.format) / kStepWords),
        block_steps_(count_tiles(steps_, count_tiles(steps_, kBlockSteps))) {}

  void run() const {
    // A tile that is a row short multiplies whatever follows it, and that row's sums are never read.
    const AmxRegisters registers(count_tiles(task_.rows, tiles_));
    for (int first = 0; first < steps_; first += block_steps_) {
      const int end = smaller(first + block_steps_, steps_);
      for (int index = 0; index < bands_; ++index) {
        const Band band = band_at(index), following = band_at((index + 1) % bands_);
        for (int panel = 0; panel < task_.panels; ++panel) {
          float* sums = task_.sums + size_t(index * task_.panels + panel) * kSquareFloats;
          start_square(band, first ? sums : nullptr);
          multiply(band, following, panel, first, end);
          store_square(band, sums);
          if (end == steps_) finish_square(band, panel, sums);
        }
      }
    }
  }

 private:
  INLINE Band band_at(int index) const {
    const auto operand = [&](int half) -> Operand {
      const int tile = kBytes ? index : 2 * index + half;
      const int row = share_start(task_.rows, tiles_, tile);
      const int rows = tile < tiles_ ? share_start(task_.rows, tiles_, tile + 1) - row : 0;
      return {task_.packed + size_t(row) * task_.depth + (kBytes ? half * rows * steps_ * kStepWords : 0), row, rows};
    };
    return {index, operand(0), operand(1)};
  }

  static INLINE void start_square(const Band& band, const float* saved) {
    if (!saved) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      return;
    }
    _tile_loadd(0, saved, kPanelRowBytes);
    _tile_loadd(1, saved + kLanes, kPanelRowBytes);
    if (!band.lower.rows) return;
    _tile_loadd(2, saved + kSquareFloats / 2, kPanelRowBytes);
    _tile_loadd(3, saved + kSquareFloats / 2 + kLanes, kPanelRowBytes);
  }

  static INLINE void store_square(const Band& band, float* sums) {
    _tile_stored(0, sums, kPanelRowBytes);
    _tile_stored(1, sums + kLanes, kPanelRowBytes);
    if (band.lower.rows) {
      _tile_stored(2, sums + kSquareFloats / 2, kPanelRowBytes);
      _tile_stored(3, sums + kSquareFloats / 2 + kLanes, kPanelRowBytes);
    }
    publish(sums);
  }

  static INLINE void multiply_step(const Band& band, int step, const char* weights) {
// The instructions take their registers as literals.
#define ADD_PRODUCT(sums, rows, columns) \
  if constexpr (kBytes) _tile_dpbssd(sums, rows, columns); else _tile_dpbf16ps(sums, rows, columns)
    _tile_loadd(4, band.upper.at(step), kAmxRowBytes);
    _tile_stream_loadd(6, weights, kPanelRowBytes);
    ADD_PRODUCT(0, 4, 6);
    _tile_stream_loadd(7, weights + kAmxRowBytes, kPanelRowBytes);
    ADD_PRODUCT(1, 4, 7);
    if (!band.lower.rows) return;
    _tile_loadd(5, band.lower.at(step), kAmxRowBytes);
    ADD_PRODUCT(2, 5, 6);
    ADD_PRODUCT(3, 5, 7);
#undef ADD_PRODUCT
  }

  // Every band prefetches its share of the panel's next block, and every panel its share of the following band.
  INLINE void multiply(const Band& band, const Band& following, int panel, int first, int end) const {
    const char* weights = reinterpret_cast<const char*>(task_.weights) + (size_t(panel) * steps_ + first) * kStepBytes;
    const char* next_block = end < steps_ ? weights + (end - first) * kStepBytes
                                          : reinterpret_cast<const char*>(task_.next + panel * task_.next_panel_words);
    const int stream_bytes = block_steps_ * kStepBytes / kStreams, step_share = count_tiles(kStepBytes / kStreams, bands_);
    int fetched = share_start(stream_bytes / kLine, bands_, band.index) * kLine, due = fetched;

    const int following_first = following.index ? first : end % steps_;
    const int lines = bands_ > 1 ? count_tiles(following.upper.rows, task_.panels) : 0;
    int line = panel * lines * (end - first);

    for (int step = first; step < end; ++step, weights += kStepBytes) {
      multiply_step(band, step, weights);
      for (due += step_share; fetched < due; fetched += kLine) {
        UNROLL for (int stream = 0; stream < kStreams; ++stream) prefetch(next_block + stream * stream_bytes + fetched);
      }
      for (const int last = line + lines; line < last; ++line) {
        prefetch(following.upper.at(following_first) + line * kStepWords);
        prefetch(following.lower.at(following_first) + line * kStepWords);
      }
      for (int row = 2 * (step - first); end == steps_ && row < smaller(2 * (step - first + 1), band_rows(band)); ++row) {
        const float* out = outputs_at(task_, panel, band.upper.row + row);
        prefetch(out), prefetch(out + kLanes);
      }
    }
  }

  static INLINE int band_rows(const Band& band) { return kBytes ? band.upper.rows : band.upper.rows + band.lower.rows; }

  INLINE void finish_square(const Band& band, int panel, float* square) const {
    for (int row = 0; row < band_rows(band); ++row) {
      float* sums = square + (row < band.upper.rows ? row : row - band.upper.rows + kAmxRows) * kPanel;
      if constexpr (kBytes) {
        const float scale = band.lower.at(steps_)[row];
        UNROLL for (int column = 0; column < kPanel; column += kLanes) {
          const Floats high = __builtin_convertvector(load<Ints>(sums + column), Floats);
          const Floats low = __builtin_convertvector(load<Ints>(sums + kSquareFloats / 2 + column), Floats);
          store(sums + column, multiply_add(high, splat(256), low) * scale * load(task_.scales + panel * kPanel + column));
        }
      }
      finish_row(task_, panel, band.upper.row + row, sums);
    }
  }

  const MatmulTask& task_;
  const int tiles_, bands_, steps_, block_steps_;
};
#endif

}  // namespace
}  // namespace foredraft
