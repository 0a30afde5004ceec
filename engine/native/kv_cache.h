// The paged KV cache, in bfloat16, as [layer][page][head]. HeadCache gives the layout within.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "buffer.h"
#include "kernels/kernels.h"

namespace foredraft {

class KvCache {
 public:
  KvCache(int layers, int pages, int heads, int head_dim)
      : layers(layers),
        pages(pages),
        heads(heads),
        head_dim(head_dim),
        value_words_(round_up(head_dim, kPanel) / 2),
        head_words_((head_dim / 2 + value_words_) * kPageTokens),
        words_(size_t(layers) * pages * heads * head_words_) {
    if (head_dim % 2 || head_dim > kMaxHeadDim) throw std::invalid_argument("head_dim must be even and at most 256");
  }

  HeadCache head(int layer, int head, const int32_t* page_table) const {
    const size_t page_words = heads * head_words_;
    return {words_.data() + size_t(layer) * pages * page_words + head * head_words_, page_words, page_table, head_dim,
            value_words_};
  }

  // Slots count through the whole cache: page * kPageTokens + offset.
  void copy_slot(int from, int to) {
    check_slot(from), check_slot(to);
    for_each_head([&](int layer, int head) { copy(slot(layer, head, from), slot(layer, head, to)); });
  }

  // Writes [head][count][head_dim].
  void read_keys(int layer, const std::vector<int32_t>& table, int count, float* out) const {
    for (int head = 0; head < heads; ++head) {
      for (int index = 0; index < count; ++index) {
        const Slot source = slot(layer, head, find_slot(layer, table, index));
        for (int at = 0; at < head_dim; ++at) {
          *out++ = std::bit_cast<float>(source.key[at / 2 * kPageTokens] >> (at % 2 * 16) << 16);
        }
      }
    }
  }

  // `kept` is [head][count]. It rises, so no slot is overwritten before it is read.
  void gather_slots(int layer, const std::vector<int32_t>& source, const int64_t* kept, int count,
                    const std::vector<int32_t>& target) {
    for (int head = 0; head < heads; ++head) {
      for (int index = 0; index < count; ++index) {
        const int from = find_slot(layer, source, *kept++), to = find_slot(layer, target, index);
        if (from != to) copy(slot(layer, head, from), slot(layer, head, to));
      }
    }
  }

  // Writes [layer][head][key, value][head_dim].
  void read_slot(int from, uint16_t* out) const {
    check_slot(from);
    for_each_head([&](int layer, int head) {
      const Slot source = slot(layer, head, from);
      for (int at = 0; at < head_dim; ++at) *out++ = source.key[at / 2 * kPageTokens] >> (at % 2 * 16);
      for (int at = 0; at < head_dim; ++at) *out++ = source.value[at % value_words_] >> (at / value_words_ * 16);
    });
  }

  // A page of every layer, as it is stored.
  size_t page_bytes() const { return layers * heads * head_words_ * sizeof(uint32_t); }

  void read_page(int page, uint8_t* out) const {
    for_each_layer(page, [&](uint32_t* stored, size_t at, size_t bytes) { std::memcpy(out + at, stored, bytes); });
  }

  void write_page(int page, const uint8_t* in) {
    for_each_layer(page, [&](uint32_t* stored, size_t at, size_t bytes) { std::memcpy(stored, in + at, bytes); });
  }

  const int layers, pages, heads, head_dim;

 private:
  struct Slot {
    uint32_t *key, *value;
  };

  Slot slot(int layer, int index, int at) const {
    const HeadCache cache = head(layer, index, nullptr);
    uint32_t* page = cache.base + at / kPageTokens * cache.page_words;
    return {page + at % kPageTokens, page + head_dim / 2 * kPageTokens + at % kPageTokens * value_words_};
  }

  void copy(const Slot& source, const Slot& target) {
    for (int pair = 0; pair < head_dim / 2; ++pair) target.key[pair * kPageTokens] = source.key[pair * kPageTokens];
    std::copy_n(source.value, value_words_, target.value);
  }

  int find_slot(int layer, const std::vector<int32_t>& table, int64_t index) const {
    if (layer < 0 || layer >= layers) throw std::out_of_range("no such layer");
    if (index < 0 || size_t(index / kPageTokens) >= table.size()) throw std::out_of_range("a slot has no block");
    const int at = table[index / kPageTokens] * kPageTokens + int(index % kPageTokens);
    check_slot(at);
    return at;
  }

  void check_slot(int at) const {
    if (at < 0 || at / kPageTokens >= pages) throw std::out_of_range("no such KV slot");
  }

  template <typename Visit>
  void for_each_head(const Visit& visit) const {
    for (int layer = 0; layer < layers; ++layer) {
      for (int head = 0; head < heads; ++head) visit(layer, head);
    }
  }

  template <typename Visit>
  void for_each_layer(int page, const Visit& visit) const {
    if (page < 0 || page >= pages) throw std::out_of_range("no such KV page");
    const size_t bytes = page_bytes() / layers;
    for (int layer = 0; layer < layers; ++layer) {
      const HeadCache cache = head(layer, 0, nullptr);
      visit(cache.base + page * cache.page_words, layer * bytes, bytes);
    }
  }

  const int value_words_;
  const size_t head_words_;
  Buffer<uint32_t> words_;
};

}  // namespace foredraft
