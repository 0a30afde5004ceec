#include "kv_cache.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace foredraft {
namespace {

// Bytes from a key's pair of bfloat16 dimensions to its next.
constexpr int kPairStride = kPageTokens * sizeof(uint32_t);

void widen_pair(const char* word, float& low, float& high) {
  uint32_t bits;
  std::memcpy(&bits, word, sizeof bits);
  low = std::bit_cast<float>(bits << 16), high = std::bit_cast<float>(bits & 0xffff0000u);
}

}  // namespace

KvCache::KvCache(int layers, int pages, int heads, int head_dim, bool int8)
    : layers(layers),
      pages(pages),
      heads(heads),
      head_dim(head_dim),
      int8(int8),
      runs_(count_tiles(pages, kRunPages)),
      value_width_(round_up(head_dim, kPanel)),
      item_bytes_(int8 ? 1 : 2),
      head_bytes_(((head_dim + value_width_) * item_bytes_ + (int8 ? 2 * sizeof(float) : 0)) * kPageTokens),
      bytes_(size_t(layers) * runs_ * kRunPages * heads * head_bytes_) {
  if (head_dim < 2 || head_dim % 2 || head_dim > kMaxHeadDim) {
    throw std::invalid_argument("head_dim must be even and at most 256");
  }
}

char* KvCache::page_of(int layer, int head, int page) const {
  if (page < 0 || page >= pages) throw std::out_of_range("no such KV page");
  return find_page(this->head(layer, head, nullptr), page);
}

HeadCache KvCache::head(int layer, int head, const int32_t* page_table) const {
  if (layer < 0 || layer >= layers) throw std::out_of_range("no such layer");
  const size_t head_run = kRunPages * head_bytes_;
  char* base = bytes_.data() + (size_t(layer) * runs_ * heads + head) * head_run;
  return {base, head_bytes_, heads * head_run, page_table, head_dim, value_width_, int8};
}

KvCache::Slot KvCache::slot(int layer, int head, int at) const {
  if (at < 0 || at / kPageTokens >= pages) throw std::out_of_range("no such KV slot");
  char* keys = page_of(layer, head, at / kPageTokens);
  char* values = keys + head_dim * kPageTokens * item_bytes_;
  const int token = at % kPageTokens;
  if (!int8) return {keys + token * sizeof(uint32_t), values + token * value_width_ * item_bytes_, nullptr};
  return {keys + token, values + token * value_width_,
          reinterpret_cast<float*>(values + kPageTokens * value_width_) + token};
}

int KvCache::find_slot(const std::vector<int32_t>& table, int64_t index) const {
  if (index < 0 || size_t(index / kPageTokens) >= table.size()) throw std::out_of_range("a slot has no block");
  const int page = table[index / kPageTokens];
  if (page < 0 || page >= pages) throw std::out_of_range("no such KV page");
  return page * kPageTokens + int(index % kPageTokens);
}

void KvCache::change_basis(float* head) const {
  if (!int8) return;
  int size = head_dim;
  for (; size % 2 == 0; size /= 2) {
    for (float* low = head; low < head + head_dim; low += size) {
      float* high = low + size / 2;
      for (int at = 0; at < size / 2; ++at) {
        const float sum = low[at] + high[at], difference = low[at] - high[at];
        low[at] = sum, high[at] = difference;
      }
    }
  }
  const float scale = 1 / std::sqrt(float(head_dim / size));
  for (int at = 0; at < head_dim; ++at) head[at] *= scale;
}

void KvCache::copy(const Slot& source, const Slot& target) {
  if (source.key == target.key) return;
  std::memcpy(target.value, source.value, value_width_ * item_bytes_);
  char *const from = source.key, *const to = target.key;
  if (int8) {
    for (int at = 0, end = head_dim * kPageTokens; at < end; at += kPageTokens) to[at] = from[at];
    for (int at : {0, kPageTokens}) target.scales[at] = source.scales[at];
    return;
  }
  for (int at = 0, end = head_dim / 2 * kPairStride; at < end; at += kPairStride) {
    std::memcpy(to + at, from + at, sizeof(uint32_t));
  }
}

void KvCache::read_key(const Slot& source, float* out) const {
  if (int8) {
    const float scale = source.scales[0];
    for (int at = 0; at < head_dim; ++at) out[at] = int8_t(source.key[at * kPageTokens]) * scale;
    return change_basis(out);
  }
  for (int pair = 0; pair < head_dim / 2; ++pair) {
    widen_pair(source.key + pair * kPairStride, out[2 * pair], out[2 * pair + 1]);
  }
}

void KvCache::copy_slot(int from, int to) {
  for (int layer = 0; layer < layers; ++layer) {
    for (int head = 0; head < heads; ++head) copy(slot(layer, head, from), slot(layer, head, to));
  }
}

void KvCache::read_keys(int layer, const std::vector<int32_t>& table, int count, float* out) const {
  for (int head = 0; head < heads; ++head) {
    for (int index = 0; index < count; ++index, out += head_dim) read_key(slot(layer, head, find_slot(table, index)), out);
  }
}

void KvCache::gather_slots(int layer, const std::vector<int32_t>& source, const int64_t* kept, int count,
                           const std::vector<int32_t>& target) {
  for (int head = 0; head < heads; ++head) {
    for (int index = 0; index < count; ++index, ++kept) {
      copy(slot(layer, head, find_slot(source, *kept)), slot(layer, head, find_slot(target, index)));
    }
  }
}

void KvCache::read_page(int page, uint8_t* out) const {
  for (int layer = 0; layer < layers; ++layer) {
    for (int head = 0; head < heads; ++head, out += head_bytes_) std::memcpy(out, page_of(layer, head, page), head_bytes_);
  }
}

void KvCache::write_page(int page, const uint8_t* in) {
  for (int layer = 0; layer < layers; ++layer) {
    for (int head = 0; head < heads; ++head, in += head_bytes_) std::memcpy(page_of(layer, head, page), in, head_bytes_);
  }
}

}  // namespace foredraft
