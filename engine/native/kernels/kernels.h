// The interface between the runtime and the kernels of one instruction set.
//
// Kernels are row-invariant: every sum runs in one order, fixed by the index summed over and never by
// the tile, thread or page that a row falls in.
#pragma once

#include <cstddef>
#include <cstdint>

namespace foredraft {

// Weights lie in panels of kPanel output columns, as [panel][word][column]. A 32-bit word holds one
// column's weights for consecutive inputs: two in bfloat16 or int16, four in int8 or fp8, and otherwise eight.
constexpr int kPanel = 32;
// Activations are packed as [chunk][row][kChunk inputs].
constexpr int kChunk = 16;
// The most inputs whose products with quantised weights are summed before they are scaled.
constexpr int kMaxSpan = 128;
// The most rows that strays are multiplied with at once.
constexpr int kStackRows = 16;
// Tokens in a page of the KV cache.
constexpr int kPageTokens = 16;
// One head's pages lie together in runs of this many. With the other heads between them they would be a
// power of two apart, and crowd a few sets of the CPU's caches.
constexpr int kRunPages = 32;
constexpr int kMaxQueries = 16;
constexpr int kMaxHeadDim = 512;
// The inputs that share an MXFP4 scale.
constexpr int kMxGroup = 32;
// LoRA's A lies as [tile of ranks][2 * kStrip inputs][rank][word], where word w holds inputs w and w + kStrip.
// Its B lies in strips of columns, as [strip][word][column], where a word holds two consecutive ranks.
constexpr int kRankTile = 4, kStrip = 16;
// A recurrent head's matrix lies in tiles, as [tile][key][kDeltaColumns values].
constexpr int kDeltaColumns = 16;

// int16 is another way to store bfloat16 weights: see alignment.h.
enum class Format { bfloat16, int8, fp8, int4, mxfp4, int16 };

enum class Activation { silu, gelu_tanh, swigluoai, sigmoid };

// What happens to a finished sum.
enum class Epilogue {
  store,
  add,    // Added to the output.
  gated,  // A panel holds 16 gate columns, then their 16 up columns.
};

// A weight that an int16 panel cannot hold. One of zero only bridges a long gap.
struct Stray {
  uint8_t skip;  // Inputs past the previous stray.
  uint8_t column;
  uint16_t weight;  // In bfloat16.
};

struct MatmulTask {
  Format format;
  Epilogue epilogue;
  Activation activation;
  const uint32_t* weights;  // The first panel.
  // These start at the first panel too.
  const float* scales;        // [panel][group][column].
  const uint32_t* zeros;      // For int4: [panel][zero_words][column], with eight groups in a word.
  const uint32_t* exponents;  // MXFP4's scales: [panel][exponent_words][column], with four groups in a word.
  const float* bias;          // One for each column, or null.
  int group;                  // The inputs that share a scale.
  int groups;                 // None for bfloat16.
  int span;                   // The inputs that are summed together. No span crosses groups or blocks.
  // For int16: a panel's strays lie between its entry in `first_strays` and the next, in order of input.
  const Stray* strays;
  const size_t* first_strays;
  const float* stacks;  // For int16: the activations again, as [stack][input][row].
  int panels;
  int depth;  // Inputs, padded to a multiple of kPanel.
  const float* packed;
  int rows;
  float* out;  // At the first panel's first column.
  int out_stride;
  float* sums;  // Scratch for scratch_rows(rows) * panels * kPanel values.
  // What this thread reads next, to prefetch.
  const uint32_t* next;
  size_t next_panel_words;
  // Whether this CPU reads memory faster at several places at once than in order.
  bool many_streams;
  // What LoRA adds to the sums, as [row][panel][column], or null. Only the `adapted` rows have any.
  const float* deltas;
  const uint8_t* adapted;
};

// Some ranks of A times `count` rows. `rows` index both `in` and `shrunk`.
struct ShrinkTask {
  const uint32_t* a;
  int first_rank, end_rank, depth;
  const float* in;
  const int* rows;
  int count;
  float* shrunk;
  int stride;
};

// Outside its ranks, these columns of B are zero.
struct Strip {
  const uint32_t* weights;
  int first_rank, end_rank;
};

// Some strips of B times `count` rows. `rows` index both `shrunk` and `deltas`.
struct ExpandTask {
  const Strip* strips;
  int strip_count;
  const float* shrunk;
  int stride;
  const int* rows;
  int count;
  float* deltas;
  const uint32_t* next;  // What this thread reads next, to prefetch.
};

// One KV head of one sequence. A page holds keys, then values.
// In bfloat16, keys lie as [dimension pair][token], and values as [token][word], where word w holds
// dimensions w and w + value_width / 2.
// In int8, keys lie as [dimension][token], and values as [token][dimension]. Float scales follow, as
// [key, value][token].
struct HeadCache {
  char* base;  // This head's part of page 0.
  size_t page_bytes, run_bytes;  // To its next page within a run, and to its next run.
  // The sequence's page at place `p` is pages[(p - first_place) * parts]. A window has none before that place.
  const int32_t* pages;
  int first_place, parts;
  int head_dim;
  int value_width;  // head_dim, padded to a multiple of kPanel.
  bool int8;
};

// A query reads slots [0, leading), then the `scattered` ones. Its own slot is the last of them all.
// A sliding window hides the first `hidden` keys of that sequence.
struct Query {
  const float* vector;
  float* out;
  int leading;
  const int32_t* scattered;
  int scattered_count;
  int hidden;
  float sink;  // A score that joins the softmax and has no value, or minus infinity.
};

// One key head's channels: `keys` of its query, as many of its key, and then its values.
struct DeltaConvolution {
  const float* weights;  // [tap][channel], the oldest first.
  int width, channels, keys;
  float query_scale;
};

// One row of one value head.
struct DeltaRow {
  const float* query;  // Its key follows.
  float* value;        // The output replaces it.
  float overlap;       // The query times the key.
  float decay, beta;
};

// Advances tile `from` by the row that the last pass read, into tile `to`. Then reads that for a row's output.
// Either row may be -1.
struct DeltaPass {
  int from, to, applied, read;
};

struct DeltaTask {
  float* tiles;
  int keys, column;
  const DeltaRow* rows;
  const DeltaPass* passes;
  int pass_count;
  const char* next;  // The tile that this thread reads next, to prefetch, or null.
};

struct Kernels {
  const char* name;
  // Whether int8 weights are multiplied as bytes. They then lie in order, not by paired_shift.
  bool byte_products;
  // Whether bfloat16 weights are faster as int16.
  bool aligns_weights;
  // The most rows that `pack` takes at once, and the most queries that `attend` does.
  int (*tile_rows)(Format, int depth);
  int (*tile_queries)(const HeadCache&);
  // Packs one tile of `rows` rows.
  void (*pack)(Format, const float* in, int rows, int depth, int span, float* packed);
  // Packs one stack of `rows` rows. Null unless `aligns_weights`.
  void (*stack_rows)(const float* in, int rows, int depth, float* stack);
  void (*matmul)(const MatmulTask&);
  void (*shrink)(const ShrinkTask&);
  void (*expand)(const ExpandTask&);
  void (*rms_norm)(const float* in, const float* weight, int width, int stride, float epsilon, float* out);
  void (*gate)(Activation, const float* gates, const float* in, int stride, float* out);
  // Each value becomes cap * tanh(value / cap).
  void (*soft_cap)(float* values, int stride, float cap);
  // Turns a head's first `rotary_dim` dimensions. `turn` holds half as many cosines, then the sines.
  void (*rotate)(float* head, const float* turn, int rotary_dim);
  void (*store_kv)(const HeadCache&, int slot, const float* key, const float* value);
  // `scores` is scratch: for each query, `stride` values that cover its last page.
  void (*attend)(const HeadCache&, const Query*, int count, float scale, float* scores, int stride);
  // Applies SiLU and the L2 norms too. Returns the query times the key.
  float (*convolve_delta)(const DeltaConvolution&, const float* const* taps, float* out);
  void (*recur_delta)(const DeltaTask&);
  float (*maximum)(const float* values, int count);
  // The sum of exp((value - shift) * scale).
  float (*sum_exp)(const float* values, int count, float shift, float scale);
  // Writes the indices of the values that reach `floor`, and returns how many there are.
  int (*find_at_least)(const float* values, int count, float floor, int32_t* indices);
};

// These are static so that the linker never hands one instruction set's copy to another.

// Rows are split evenly over the fewest tiles that hold them.
static inline int count_tiles(int rows, int tile_rows) { return (rows + tile_rows - 1) / tile_rows; }
static inline int share_start(int total, int shares, int share) { return int(int64_t(total) * share / shares); }
static inline int round_up(int value, int multiple) { return (value + multiple - 1) / multiple * multiple; }
static inline char* find_page(const HeadCache& cache, unsigned page) {
  return cache.base + page / kRunPages * cache.run_bytes + page % kRunPages * cache.page_bytes;
}
// AMX keeps whole registers of sums, and two for each row of bytes.
static inline int scratch_rows(int rows) { return 2 * round_up(rows, 16); }
static inline int zero_words(int groups) { return count_tiles(groups, 8); }
static inline int exponent_words(int groups) { return count_tiles(groups, 4); }

static constexpr int inputs_per_word(Format format) {
  if (format == Format::bfloat16 || format == Format::int16) return 2;
  return format == Format::int8 || format == Format::fp8 ? 4 : 8;
}

// The most panels in one task. They share the activations that sit in the CPU's caches.
static constexpr int task_panels(Format format) { return format == Format::int16 ? 8 : 4; }

// Where a word keeps the weight of its `input`: even inputs in the low half, odd ones in the high half.
static constexpr int paired_shift(Format format, int input) {
  return input % 2 * 16 + input / 2 * (32 / inputs_per_word(format));
}

}  // namespace foredraft
