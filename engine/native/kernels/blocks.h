// The order in which a matrix product visits its weights, and how it prefetches them. Neither can
// change a result.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

// A tile keeps kTileRows * kTileVectors sums in registers.
constexpr int kTileVectors = 2;
constexpr int kTileRows = kRegisters == 32 ? 14 : kLanes == 8 ? 6 : 5;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kSlices = kPanel / kTileColumns;

// Words of one column in a block, which stays in the first-level cache while every tile uses it.
constexpr int kBlockWords = 160;
// A single stream gains more from prefetching further ahead than it loses by feeding tiles from the second level.
constexpr int kInOrderBlockWords = 256;
constexpr int kLine = 64;
constexpr int kStreams = 4;
// Up to this many activations stay in the second-level cache while the panels pass one by one.
constexpr size_t kCachedActivations = 256 << 10;

// A panel has two lines for each word, and a narrow tile prefetches only one, if a chunk still reaches every stream.
constexpr int lines_per_word(int chunk_words) { return kSlices > 1 && chunk_words >= kStreams ? 1 : 2; }

// Walks the next block while this one is multiplied, so that memory and arithmetic overlap.
struct Prefetcher {
  const char* at;
  size_t stream_bytes;
  int step;

  // Called once for each line of weights that is read.
  INLINE void issue(int sequence) {
    __builtin_prefetch(at + sequence % kStreams * stream_bytes, 0, 2);
    if (sequence % kStreams == kStreams - 1) at += step;
  }

  // For one of the `kWords` words of a chunk.
  template <int kWords>
  INLINE void issue_for(int word) {
    constexpr int kLines = lines_per_word(kWords);
    UNROLL for (int line = 0; line < kLines; ++line) issue(word * kLines + line);
  }
};

// One tile of rows meets one block of one panel.
struct Visit {
  const uint32_t* weights;
  const uint32_t* next_block;
  float* sums;
  int first_input, inputs;
  int panel, tile, row, rows;
};

class Blocks {
 public:
  // A tile passes over a block `slices` times.
  Blocks(const MatmulTask& task, int slices)
      : task_(task),
        per_word_(inputs_per_word(task.format)),
        blocks_(count_tiles(task.depth / per_word_, task.many_streams ? kBlockWords : kInOrderBlockWords)),
        block_inputs_(round_up(count_tiles(task.depth, blocks_), task.span)),
        tiles_(count_tiles(task.rows, kTileRows)),
        slices_(slices),
        in_order_(!task.many_streams && size_t(task.rows) * task.depth <= kCachedActivations) {}

  template <typename Work>
  INLINE void for_each(const Work& work) const {
    const size_t panel_words = words(task_.depth);
    const int together = in_order_ ? 1 : task_.panels;
    for (int group = 0; group < task_.panels; group += together) {
      for (int first = 0; first < task_.depth; first += block_inputs_) {
        const int inputs = smaller(block_inputs_, task_.depth - first);
        const bool more = first + inputs < task_.depth || group + together < task_.panels;
        for (int tile = 0; tile < tiles_; ++tile) {
          const int row = share_start(task_.rows, tiles_, tile), end = share_start(task_.rows, tiles_, tile + 1);
          for (int panel = group; panel < group + together; ++panel) {
            const uint32_t* block = task_.weights + panel * panel_words + words(first);
            const uint32_t* next = more ? block + words(inputs) : task_.next + (panel - group) * task_.next_panel_words;
            float* sums = task_.sums + (size_t(panel) * task_.rows + row) * kPanel;
            work(Visit{block, next, sums, first, inputs, panel, tile, row, end - row});
          }
        }
      }
    }
  }

  INLINE size_t block_bytes() const { return words(block_inputs_) * sizeof(uint32_t); }

  // Every pass over a block prefetches its share of the next.
  INLINE Prefetcher prefetcher(const Visit& at, int slice) const {
    const int passes = tiles_ * slices_, pass = at.tile * slices_ + slice;
    const char* next = reinterpret_cast<const char*>(at.next_block);
    const int stride = 2 * kLine / lines_per_word(kChunk / per_word_);
    if (task_.many_streams) {
      return {next + block_bytes() / kStreams * pass / passes, block_bytes() / kStreams, count_tiles(stride, passes)};
    }
    return {next + block_bytes() * pass / passes, size_t(stride / passes), count_tiles(kStreams * stride, passes)};
  }

 private:
  INLINE size_t words(int inputs) const { return size_t(inputs / per_word_) * kPanel; }

  const MatmulTask& task_;
  const int per_word_, blocks_, block_inputs_, tiles_, slices_;
  const bool in_order_;
};

}  // namespace
}  // namespace foredraft
