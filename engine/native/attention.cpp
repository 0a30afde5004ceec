#include "attention.h"

#include <cmath>

namespace foredraft {
namespace {

// One head's rows lie too far apart for the hardware to fetch ahead.
constexpr int kRowsAhead = 3;

void prefetch(const float* values, int count) {
  for (int at = 0; at < count; at += 16) __builtin_prefetch(values + at, 1);
}

}  // namespace

int Attention::add_rope(std::vector<float> frequencies, double scale) {
  ropes_.push_back({std::move(frequencies), scale, {}});
  return int(ropes_.size()) - 1;
}

AttentionLayer Attention::prepare(AttentionLayer layer) const {
  const CacheShape& shape = cache_.shape(layer.cached);
  require(layer.heads >= 0 && layer.heads % shape.heads == 0, "the KV heads must divide the heads");
  require(ropes_.at(layer.rope).rotary_dim() <= shape.head_dim, "there are too many frequencies");
  require(layer.window >= 0, "a window cannot be negative");
  require(!layer.cached.window || (0 < layer.window && layer.window <= shape.window),
          "a layer sees more keys than its cache group keeps");
  require(layer.sinks.empty() || int(layer.sinks.size()) == layer.heads, "each head needs a sink");
  layer.sinks.resize(layer.heads, -INFINITY);
  for (std::vector<float>* weight : {&layer.norms.query, &layer.norms.key, &layer.norms.value}) {
    if (weight->empty()) continue;
    require(int(weight->size()) == shape.head_dim, "a head's norm must have head_dim weights");
    weight->resize(round_up(shape.head_dim, kPanel));
  }
  return layer;
}

int Attention::input_width(const AttentionLayer& layer) const {
  const CacheShape& shape = cache_.shape(layer.cached);
  return (layer.heads + (layer.stores ? 2 * shape.heads : 0)) * shape.head_dim;
}

void Attention::start(const Step& step) {
  for (const Segment& segment : step.segments) cache_.claim_pages(segment);
  for (Rope& rope : ropes_) rope.turns.reserve(step.rows.size() * rope.rotary_dim());
  for_each_row(device_.pool, int(step.rows.size()), [&](int row) {
    for (const Rope& rope : ropes_) {
      float* turn = rope.turn(row);
      for (int at = 0, half = rope.rotary_dim() / 2; at < half; ++at) {
        const double angle = float(step.rows[row].position) * rope.frequencies[at];
        turn[at] = float(std::cos(angle) * rope.scale), turn[at + half] = float(std::sin(angle) * rope.scale);
      }
    }
  });
}

void Attention::run(const Step& step, const AttentionLayer& layer, Register& qkv, Register& out) {
  require(layer.causal || step.scattered.empty(), "only the rows of a chain can see later rows");
  rotate_and_store(step, layer, qkv);
  attend(step, layer, qkv, out);
  // The register may have held another value, and NaN times a zero weight is not zero.
  for (int row = 0; row < out.rows; ++row) std::fill(out.row(row) + output_width(layer), out.row(row + 1), 0.f);
}

void Attention::normalize_head(float* head, int head_dim, const std::vector<float>& weight, float epsilon) const {
  if (weight.empty()) return;
  float padded[kMaxHeadDim];
  std::fill(std::copy_n(head, head_dim, padded), padded + weight.size(), 0.f);
  device_.kernels.rms_norm(padded, weight.data(), head_dim, int(weight.size()), epsilon, padded);
  std::copy_n(padded, head_dim, head);
}

void Attention::rotate_and_store(const Step& step, const AttentionLayer& layer, Register& qkv) {
  const CacheShape& shape = cache_.shape(layer.cached);
  const int head_dim = shape.head_dim, kv_heads = shape.heads, heads = layer.heads, group = heads / kv_heads;
  const Rope& rope = ropes_[layer.rope];
  const HeadNorms& norms = layer.norms;
  device_.pool.run(int(step.segments.size()) * kv_heads, [&](int task, int) {
    const Segment& segment = step.segments[task / kv_heads];
    const int kv_head = task % kv_heads;
    const HeadCache cache = cache_.head(layer.cached, kv_head, segment);
    for (int index = 0; index < int(segment.tokens.size()); ++index) {
      const int row = step.first_rows[task / kv_heads] + index;
      if (row + kRowsAhead < qkv.rows) {
        const float* later = qkv.row(row + kRowsAhead);
        prefetch(later + kv_head * group * head_dim, group * head_dim);
        for (int part : {heads, heads + kv_heads}) {
          if (layer.stores) prefetch(later + (part + kv_head) * head_dim, head_dim);
        }
      }
      const auto turn = [&](float* head, const std::vector<float>& norm) {
        normalize_head(head, head_dim, norm, norms.epsilon);
        device_.kernels.rotate(head, rope.turn(row), rope.rotary_dim());
        cache_.change_basis(head, head_dim);
      };
      for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        turn(qkv.row(row) + head * head_dim, norms.query);
      }
      if (!layer.stores) continue;
      float *key = qkv.row(row) + (heads + kv_head) * head_dim, *value = key + kv_heads * head_dim;
      turn(key, norms.key);
      normalize_head(value, head_dim, norms.value, norms.epsilon);
      device_.kernels.store_kv(cache, step.rows[row].slot, key, value);
    }
  });
}

void Attention::attend(const Step& step, const AttentionLayer& layer, const Register& qkv, Register& out) {
  if (step.segments.empty() || !layer.heads) return;
  const CacheShape& shape = cache_.shape(layer.cached);
  const int group = layer.heads / shape.heads;
  // A tile is a few queries that read the same keys: neighbouring rows, and the heads of a group.
  struct Tile {
    int segment, kv_head, first, end;
  };
  const int tile_queries = device_.kernels.tile_queries(cache_.head(layer.cached, 0, step.segments[0]));
  std::vector<Tile> tiles;
  for (int kv_head = 0; kv_head < shape.heads; ++kv_head) {
    for (int segment = 0; segment < int(step.segments.size()); ++segment) {
      const int queries = int(step.segments[segment].tokens.size()) * group;
      const int count = count_tiles(queries, tile_queries);
      for (int tile = 0; tile < count; ++tile) {
        tiles.push_back({segment, kv_head, share_start(queries, count, tile), share_start(queries, count, tile + 1)});
      }
    }
  }
  const int stride = round_up(step.most_slots, kPageTokens);
  scores_.reserve(size_t(device_.pool.size()) * kMaxQueries * stride);
  device_.pool.run(int(tiles.size()), [&](int task, int thread) {
    const Tile& tile = tiles[task];
    Query queries[kMaxQueries];
    for (int query = tile.first; query < tile.end; ++query) {
      const int index = step.first_rows[tile.segment] + query / group, head = tile.kv_head * group + query % group;
      const Row& row = step.rows[index];
      const int later_rows = int(step.segments[tile.segment].tokens.size()) - 1 - query / group;
      const int ahead = layer.causal ? 0 : layer.window ? std::min(later_rows, layer.window - 1) : later_rows;
      queries[query - tile.first] = {
          .vector = qkv.row(index) + head * shape.head_dim,
          .out = out.row(index) + head * shape.head_dim,
          .leading = row.leading + ahead,
          .scattered = step.scattered.data() + row.first_scattered,
          .scattered_count = row.scattered_count,
          .hidden = layer.window ? std::max(0, row.leading + row.scattered_count - layer.window) : 0,
          .sink = layer.sinks[head],
      };
    }
    device_.kernels.attend(cache_.head(layer.cached, tile.kv_head, step.segments[tile.segment]), queries,
                           tile.end - tile.first, layer.scale, scores_.data() + size_t(thread) * kMaxQueries * stride,
                           stride);
  });
}

}  // namespace foredraft
