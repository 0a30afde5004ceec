#include "kv_cache.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace foredraft {
namespace {

// Bytes from a key's pair of bfloat16 dimensions to its next.
constexpr int kPairStride = kPageTokens * sizeof(uint32_t);

int value_width(const CacheShape& shape) { return round_up(shape.head_dim, kPanel); }

void widen_pair(const char* word, float& low, float& high) {
  uint32_t bits;
  std::memcpy(&bits, word, sizeof bits);
  low = std::bit_cast<float>(bits << 16), high = std::bit_cast<float>(bits & 0xffff0000u);
}

}  // namespace

KvCache::KvCache(CacheShape full, CacheShape window, int pages, bool int8, StateShape state)
    : pages(pages),
      int8(int8),
      state(state),
      full_(full),
      window_(window),
      runs_(count_tiles(pages, kRunPages)),
      item_bytes_(int8 ? 1 : 2),
      strip_cells_((full.layers ? full : window).heads) {
  std::vector<CacheShape> shapes;
  for (const CacheShape& shape : {full, window}) {
    require(shape.layers >= 0 && shape.layers_per_page > 0 && shape.heads > 0, "a cache group needs layers and heads");
    require(shape.head_dim >= 2 && shape.head_dim % 2 == 0 && shape.head_dim <= kMaxHeadDim,
            "head_dim must be even and at most 512");
    if (shape.layers) shapes.push_back(shape);
  }
  require(!shapes.empty() && pages >= 0, "a cache needs a group and pages");
  require(full.parts() <= 1 && (!window.layers || window.window > 0), "only a window group has parts, and a window");

  const int first = head_bytes(shapes.front()), last = head_bytes(shapes.back());
  const int small = std::min(first, last), large = std::max(first, last);
  // With int8's scales, two heads take a little more than one of twice the size.
  cell_bytes_ = std::max(large, (large + small / 8) / small * small);
  for (const CacheShape& shape : shapes) {
    cells_ = std::max(cells_, count_tiles(shape.layers_per_page * shape.heads, int(cell_bytes_) / head_bytes(shape)));
  }
  require(state.parts >= 0 && !state.parts == !state.bytes, "a state needs both parts and bytes");
  if (state.parts) cells_ = std::max(cells_, int((state.bytes - 1) / (state.parts * cell_bytes_)) + 1);
  fillings_.resize(pages);
  bytes_ = Buffer<char>(size_t(round_up(cells_, strip_cells_)) * runs_ * kRunPages * cell_bytes_);
}

int KvCache::head_bytes(const CacheShape& shape) const {
  return ((shape.head_dim + value_width(shape)) * item_bytes_ + (int8 ? 2 * sizeof(float) : 0)) * kPageTokens;
}

const CacheShape& KvCache::shape(CacheLayer layer) const {
  const CacheShape& shape = layer.window ? window_ : full_;
  if (layer.index < 0 || layer.index >= shape.layers) throw std::out_of_range("no such layer");
  return shape;
}

char* KvCache::cell(int index, int page) const {
  if (page < 0 || page >= pages) throw std::out_of_range("no such KV page");
  const size_t run = size_t(index / strip_cells_) * runs_ + page / kRunPages;
  return bytes_.data() + ((run * strip_cells_ + index % strip_cells_) * kRunPages + page % kRunPages) * cell_bytes_;
}

HeadCache KvCache::locate(const CacheShape& shape, int index) const {
  const int bytes = head_bytes(shape), per_cell = int(cell_bytes_) / bytes;
  return {
      .base = cell(index / per_cell, 0) + index % per_cell * bytes,
      .page_bytes = cell_bytes_,
      .run_bytes = strip_cells_ * kRunPages * cell_bytes_,
      .parts = shape.parts(),
      .head_dim = shape.head_dim,
      .value_width = value_width(shape),
      .int8 = int8,
  };
}

HeadCache KvCache::head(CacheLayer layer, int head, const Segment& segment) const {
  const CacheShape& group = shape(layer);
  HeadCache found = locate(group, layer.index % group.layers_per_page * group.heads + head);
  found.pages = layer.window ? segment.window_pages.data() + layer.index / group.layers_per_page : segment.pages.data();
  found.first_place = layer.window ? segment.window_start : 0;
  return found;
}

// Pages leave the process whole. So what the heads do not cover must not keep an earlier sequence's bytes.
void KvCache::claim(int page, const CacheShape& shape, int part) {
  const int layers = std::min(shape.layers_per_page, shape.layers - part * shape.layers_per_page);
  const Filling filling{layers * shape.heads, head_bytes(shape)}, before = std::exchange(fillings_[page], filling);
  if (before == filling || before == Filling{}) return;
  const int per_cell = int(cell_bytes_) / filling.head_bytes;
  for (int index = 0; index < cells_; ++index) {
    const size_t used = std::clamp(filling.heads - index * per_cell, 0, per_cell) * size_t(filling.head_bytes);
    std::memset(cell(index, page) + used, 0, cell_bytes_ - used);
  }
}

void KvCache::claim_pages(const Segment& segment) {
  if (segment.tokens.empty()) return;
  const int end = segment.start + segment.nodes(), parts = window_.parts();
  for (int place = (end - int(segment.tokens.size())) / kPageTokens; place < blocks_for(end); ++place) {
    if (full_.layers) claim(segment.pages[place], full_, 0);
    for (int part = 0; part < parts; ++part) claim(segment.window_page(place, part, parts), window_, part);
  }
}

char* KvCache::find_state(Words table, size_t offset) const {
  const size_t index = offset / cell_bytes_, part = index / cells_;
  return part < table.size() ? cell(int(index % cells_), table[part]) + offset % cell_bytes_ : nullptr;
}

template <typename Work>
void KvCache::for_each_piece(Words table, size_t offset, size_t bytes, const Work& work) const {
  for (size_t done = 0, size; done < bytes; done += size) {
    size = std::min(bytes - done, cell_bytes_ - (offset + done) % cell_bytes_);
    work(find_state(table, offset + done), done, size);
  }
}

void KvCache::claim_state(Words table) {
  for (int part = 0; part < int(table.size()); ++part) {
    const Filling before = std::exchange(fillings_[table[part]], state_filling(part));
    const size_t end = (part + 1) * page_bytes(), used = std::max(state.bytes, part * page_bytes());
    if (used >= end || before == state_filling(part) || before == Filling{}) continue;
    for_each_piece(table, used, end - used, [](char* piece, size_t, size_t size) { std::memset(piece, 0, size); });
  }
}

void KvCache::read_state(Words table, size_t offset, size_t bytes, void* out) const {
  for_each_piece(table, offset, bytes, [&](const char* piece, size_t done, size_t size) {
    std::memcpy(static_cast<char*>(out) + done, piece, size);
  });
}

void KvCache::write_state(Words table, size_t offset, size_t bytes, const void* in) {
  for_each_piece(table, offset, bytes, [&](char* piece, size_t done, size_t size) {
    std::memcpy(piece, static_cast<const char*>(in) + done, size);
  });
}

KvCache::Slot KvCache::slot(const CacheShape& shape, int index, int at) const {
  if (at < 0 || at / kPageTokens >= pages) throw std::out_of_range("no such KV slot");
  char* keys = find_page(locate(shape, index), at / kPageTokens);
  char* values = keys + shape.head_dim * kPageTokens * item_bytes_;
  const int token = at % kPageTokens, width = value_width(shape);
  if (!int8) return {keys + token * sizeof(uint32_t), values + token * width * item_bytes_, nullptr};
  return {keys + token, values + token * width, reinterpret_cast<float*>(values + kPageTokens * width) + token};
}

int KvCache::find_slot(const std::vector<int32_t>& table, int64_t index) const {
  if (index < 0 || size_t(index / kPageTokens) >= table.size()) throw std::out_of_range("a slot has no block");
  const int page = table[index / kPageTokens];
  if (page < 0 || page >= pages) throw std::out_of_range("no such KV page");
  return page * kPageTokens + int(index % kPageTokens);
}

void KvCache::change_basis(float* head, int head_dim) const {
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

void KvCache::copy(const CacheShape& shape, const Slot& source, const Slot& target) {
  const int head_dim = shape.head_dim;
  if (source.key == target.key) return;
  std::memcpy(target.value, source.value, value_width(shape) * item_bytes_);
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
  const int head_dim = full_.head_dim;
  if (int8) {
    const float scale = source.scales[0];
    for (int at = 0; at < head_dim; ++at) out[at] = int8_t(source.key[at * kPageTokens]) * scale;
    return change_basis(out, head_dim);
  }
  for (int pair = 0; pair < head_dim / 2; ++pair) {
    widen_pair(source.key + pair * kPairStride, out[2 * pair], out[2 * pair + 1]);
  }
}

void KvCache::copy_slot(int from, int to, bool window) {
  const CacheShape& group = shape({window, 0});
  for (int index = 0; index < group.layers_per_page * group.heads; ++index) {
    copy(group, slot(group, index, from), slot(group, index, to));
  }
  if (fillings_[to / kPageTokens] != fillings_[from / kPageTokens]) fillings_[to / kPageTokens] = kUnknown;
}

void KvCache::read_keys(int layer, const std::vector<int32_t>& table, int count, float* out) const {
  const int heads = shape({false, layer}).heads;
  for (int head = layer * heads; head < (layer + 1) * heads; ++head) {
    for (int index = 0; index < count; ++index, out += full_.head_dim) {
      read_key(slot(full_, head, find_slot(table, index)), out);
    }
  }
}

void KvCache::gather_slots(int layer, const std::vector<int32_t>& source, const int64_t* kept, int count,
                           const std::vector<int32_t>& target) {
  const int heads = shape({false, layer}).heads;
  for (int index = 0; index < count; index += kPageTokens) claim(find_slot(target, index) / kPageTokens, full_, 0);
  for (int head = layer * heads; head < (layer + 1) * heads; ++head) {
    for (int index = 0; index < count; ++index, ++kept) {
      copy(full_, slot(full_, head, find_slot(source, *kept)), slot(full_, head, find_slot(target, index)));
    }
  }
}

void KvCache::read_page(int page, uint8_t* out) const {
  for (int index = 0; index < cells_; ++index) std::memcpy(out + index * cell_bytes_, cell(index, page), cell_bytes_);
}

void KvCache::write_page(int page, const uint8_t* in) {
  for (int index = 0; index < cells_; ++index) std::memcpy(cell(index, page), in + index * cell_bytes_, cell_bytes_);
  fillings_[page] = kUnknown;
}

}  // namespace foredraft
