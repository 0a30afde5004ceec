// The paged KV cache, in bfloat16 or int8, as [layer][run][head][page]. HeadCache gives the layout within.
#pragma once

#include <vector>

#include "buffer.h"
#include "kernels/kernels.h"

namespace foredraft {

class KvCache {
 public:
  KvCache(int layers, int pages, int heads, int head_dim, bool int8 = false);

  HeadCache head(int layer, int head, const int32_t* page_table) const;

  // Takes a query or a key to the basis in which keys are stored, or back. In int8 that is a Hadamard
  // transform: it keeps dot products, and spreads the few large dimensions that would set a key's scale.
  void change_basis(float* head) const;

  // Slots count through the whole cache: page * kPageTokens + offset.
  void copy_slot(int from, int to);

  // Writes a sequence's first keys as [head][count][head_dim].
  void read_keys(int layer, const std::vector<int32_t>& table, int count, float* out) const;
  // `kept` is [head][count]. It rises, so no slot is overwritten before it is read.
  void gather_slots(int layer, const std::vector<int32_t>& source, const int64_t* kept, int count,
                    const std::vector<int32_t>& target);

  // A page of every head, as [layer][head].
  size_t page_bytes() const { return layers * heads * head_bytes_; }
  void read_page(int page, uint8_t* out) const;
  void write_page(int page, const uint8_t* in);

  const int layers, pages, heads, head_dim;
  const bool int8;

 private:
  struct Slot {
    char *key, *value;
    float* scales;  // For int8: the key's, and kPageTokens later the value's.
  };

  Slot slot(int layer, int head, int at) const;
  int find_slot(const std::vector<int32_t>& table, int64_t index) const;
  char* page_of(int layer, int head, int page) const;
  void copy(const Slot& source, const Slot& target);
  void read_key(const Slot& source, float* out) const;

  const int runs_, value_width_, item_bytes_;
  const size_t head_bytes_;
  Buffer<char> bytes_;
};

}  // namespace foredraft
