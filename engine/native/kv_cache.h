// The paged KV cache, in bfloat16 or int8. HeadCache gives the layout of one head's page.
//
// A page is a row of equal cells, which either cache group fills with its heads, layer by layer. A cell holds one
// head, or several if the other group's are larger. Cells lie as [strip][run][cell][page], and a strip is a layer
// of the first group.
#pragma once

#include <vector>

#include "buffer.h"
#include "formats.h"
#include "kernels/kernels.h"

namespace foredraft {

// Mirrors foredraft_engine.cache_layout.CacheGroup. A group that the model lacks has no layers.
struct CacheShape {
  int layers = 0, layers_per_page = 1, heads = 1, head_dim = 2, window = 0;

  int parts() const { return count_tiles(layers, layers_per_page); }
};

struct CacheLayer {
  bool window;  // Its group.
  int index;    // Among that group's layers.
};

// A recurrent state runs through the cells of `parts` pages. Zeros follow its `bytes`.
struct StateShape {
  int parts = 0;
  size_t bytes = 0;
};

class KvCache {
 public:
  KvCache(CacheShape full, CacheShape window, int pages, bool int8 = false, StateShape state = {});

  CacheGroups groups() const { return {full_.layers > 0, window_.window, window_.parts(), state.parts}; }
  const CacheShape& shape(CacheLayer layer) const;
  HeadCache head(CacheLayer layer, int head, const Segment& segment) const;
  // Call it before the segment's rows are stored.
  void claim_pages(const Segment& segment);

  // Takes a query or a key to the basis in which keys are stored, or back. In int8 that is a Hadamard
  // transform: it keeps dot products, and spreads the few large dimensions that would set a key's scale.
  void change_basis(float* head, int head_dim) const;

  // Slots count through the whole cache: page * kPageTokens + offset.
  void copy_slot(int from, int to, bool window);

  // These two count the layers of the full group.
  // Writes a sequence's first keys as [head][count][head_dim].
  void read_keys(int layer, const std::vector<int32_t>& table, int count, float* out) const;
  // `kept` is [head][count]. It rises, so no slot is overwritten before it is read.
  void gather_slots(int layer, const std::vector<int32_t>& source, const int64_t* kept, int count,
                    const std::vector<int32_t>& target);

  // Call it before a state is written.
  void claim_state(Words table);
  // Null beyond the pages.
  char* find_state(Words table, size_t offset) const;
  void read_state(Words table, size_t offset, size_t bytes, void* out) const;
  void write_state(Words table, size_t offset, size_t bytes, const void* in);

  size_t page_bytes() const { return cells_ * cell_bytes_; }
  void read_page(int page, uint8_t* out) const;
  void write_page(int page, const uint8_t* in);

  const int pages;
  const bool int8;
  const StateShape state;

 private:
  struct Slot {
    char *key, *value;
    float* scales;  // For int8: the key's, and kPageTokens later the value's.
  };
  // What a page was last filled with: the first `heads` heads, each of `head_bytes`. Nothing, in a fresh one.
  struct Filling {
    int heads, head_bytes;
    bool operator==(const Filling&) const = default;
  };
  static constexpr Filling kUnknown{-1, 0};
  static constexpr Filling state_filling(int part) { return {-2, part}; }

  int head_bytes(const CacheShape& shape) const;
  char* cell(int index, int page) const;
  // `index` counts a page's heads through its layers.
  HeadCache locate(const CacheShape& shape, int index) const;
  void claim(int page, const CacheShape& shape, int part);
  // Calls work(address, bytes before it, bytes) for each piece that lies in one cell.
  template <typename Work>
  void for_each_piece(Words table, size_t offset, size_t bytes, const Work& work) const;
  Slot slot(const CacheShape& shape, int index, int at) const;
  int find_slot(const std::vector<int32_t>& table, int64_t index) const;
  void copy(const CacheShape& shape, const Slot& source, const Slot& target);
  void read_key(const Slot& source, float* out) const;

  const CacheShape full_, window_;
  const int runs_, item_bytes_, strip_cells_;
  int cells_ = 0;
  size_t cell_bytes_ = 0;
  std::vector<Filling> fillings_;
  Buffer<char> bytes_;
};

}  // namespace foredraft
