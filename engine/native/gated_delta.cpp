#include "gated_delta.h"

#include <cmath>
#include <numeric>

#include "state_paths.h"

namespace foredraft {
namespace {

// One head's rows lie too far apart for the hardware to fetch ahead.
constexpr int kRowsAhead = 4;

void prefetch(const float* values, int count) {
  for (int at = 0; at < count; at += 16) __builtin_prefetch(values + at);
}

// Calls work(first channel of the layer, count) for the parts of a key head: its query, its key and its values.
template <typename Work>
void for_each_part(const DeltaShape& shape, int head, const Work& work) {
  for (const int part : {0, 1}) work((part * shape.key_heads + head) * shape.key_dim, shape.key_dim);
  for (int value = head * shape.group(); value < (head + 1) * shape.group(); ++value) {
    work(2 * shape.key_heads * shape.key_dim + value * shape.value_dim, shape.value_dim);
  }
}

float* copy_padded(const float* from, int count, float* to) {
  float* end = to + round_up(count, kDeltaColumns);
  std::fill(std::copy_n(from, count, to), end, 0.f);
  return end;
}

float* gather_head(const DeltaShape& shape, int head, const float* channels, float* out) {
  for_each_part(shape, head, [&](int first, int count) { out = copy_padded(channels + first, count, out); });
  return out;
}

double softplus(double value) { return std::max(value, 0.) + std::log1p(std::exp(-std::abs(value))); }

}  // namespace

// One key head of one walk. It reads each piece of the source before it writes that piece anywhere.
class GatedDelta::HeadTask {
 public:
  HeadTask(GatedDelta& owner, const Layer& layer, const Walk& walk, const Operands& operands, int head, int thread)
      : kernels_(owner.device_.kernels),
        cache_(owner.cache_),
        layer_(layer),
        shape_(layer.shape),
        walk_(walk),
        operands_(operands),
        scratch_(owner.scratch_[thread]),
        head_(head),
        count_(int(walk.rows.size())),
        channels_(shape_.head_channels()),
        history_(shape_.conv_width - 1),
        offset_(layer.offset + head * shape_.head_floats() * sizeof(float)),
        tiles_(scratch_.floats.data()),
        inputs_(tiles_ + walk.tiles * shape_.keys() * kDeltaColumns + history_ * channels_),
        mixed_(inputs_ + size_t(count_) * channels_) {}

  static size_t scratch_floats(const DeltaShape& shape, const Walk& walk) {
    return walk.tiles * shape.keys() * kDeltaColumns + (shape.conv_width + 2 * walk.rows.size()) * shape.head_channels();
  }

  void run() {
    convolve();
    for (int value = 0; value < shape_.group(); ++value) {
      read_gates(value);
      for (int column = 0; column < shape_.values(); column += kDeltaColumns) recur(column);
      if (operands_.out) write_outputs(head_ * shape_.group() + value);
    }
  }

 private:
  float* input(int node) const { return inputs_ + ptrdiff_t(node) * channels_; }

  void read_source(float* out, size_t bytes) const {
    if (walk_.source.empty()) return void(std::memset(out, 0, bytes));
    cache_.read_state(walk_.source, offset_, bytes, out);
  }

  void convolve() {
    const size_t bytes = history_ * channels_ * sizeof(float);
    const DeltaConvolution task{layer_.convolution.data() + size_t(head_) * shape_.conv_width * channels_,
                                shape_.conv_width, channels_, shape_.keys(), 1 / std::sqrt(float(shape_.key_dim))};
    read_source(input(-history_), bytes);
    for (int node = 0; node < count_; ++node) {
      if (node + kRowsAhead < count_) {
        const float* later = operands_.qkvz.row(walk_.rows[node + kRowsAhead]);
        for_each_part(shape_, head_, [&](int first, int count) { prefetch(later + first, count); });
      }
      gather_head(shape_, head_, operands_.qkvz.row(walk_.rows[node]), input(node));
      for (int tap = history_, at = node; tap >= 0; --tap, at = walk_.parent(at)) scratch_.taps[tap] = input(at);
      float* mixed = mixed_ + size_t(node) * channels_;
      scratch_.rows[node] = {.query = mixed, .overlap = kernels_.convolve_delta(task, scratch_.taps.data(), mixed)};
    }
    for (const Leg& leg : walk_.legs) {
      if (!leg.pages.empty()) cache_.write_state(leg.pages, offset_, bytes, input(leg.rows - history_));
    }
    offset_ += bytes;
  }

  void read_gates(int value) {
    const int head = head_ * shape_.group() + value;
    // In double, so that a libm's last bit is rounded away.
    const double rate = std::exp(double(layer_.log_rates[head]));
    for (int node = 0; node < count_; ++node) {
      const float* b = operands_.ba.row(walk_.rows[node]) + operands_.first_b + head;
      DeltaRow& row = scratch_.rows[node];
      row.value = mixed_ + size_t(node) * channels_ + 2 * shape_.keys() + value * shape_.values();
      row.decay = float(std::exp(-rate * softplus(b[shape_.value_heads] + layer_.step_biases[head])));
      row.beta = float(1 / (1 + std::exp(-double(*b))));
    }
  }

  void recur(int column) {
    const size_t bytes = shape_.keys() * kDeltaColumns * sizeof(float);
    read_source(tiles_, bytes);
    const char* next = cache_.find_state(walk_.source, offset_ + bytes);
    int first = 0;
    for (const Leg& leg : walk_.legs) {
      kernels_.recur_delta({tiles_, shape_.keys(), column, scratch_.rows.data(), walk_.passes.data() + first,
                            leg.end - first, std::exchange(next, nullptr)});
      if (!leg.pages.empty()) cache_.write_state(leg.pages, offset_, bytes, tiles_);
      first = leg.end;
    }
    offset_ += bytes;
  }

  void write_outputs(int head) {
    const int width = shape_.value_dim, padded = shape_.values(), first_z = shape_.channels() + head * width;
    float* z = mixed_ + size_t(count_) * channels_;
    for (int node = 0; node < count_; ++node) {
      if (node + kRowsAhead < count_) {
        prefetch(operands_.qkvz.row(walk_.rows[node + kRowsAhead]) + first_z, width);
        prefetch(operands_.out->row(walk_.rows[node + kRowsAhead]) + head * width, width);
      }
      float* values = scratch_.rows[node].value;
      copy_padded(operands_.qkvz.row(walk_.rows[node]) + first_z, width, z);
      kernels_.rms_norm(values, layer_.gain.data(), width, padded, layer_.epsilon, values);
      kernels_.gate(Activation::silu, z, values, padded, values);
      std::copy_n(values, width, operands_.out->row(walk_.rows[node]) + head * width);
    }
  }

  const Kernels& kernels_;
  KvCache& cache_;
  const Layer& layer_;
  const DeltaShape& shape_;
  const Walk& walk_;
  const Operands& operands_;
  Scratch& scratch_;
  const int head_, count_, channels_, history_;
  size_t offset_;  // Of the next piece of the state.
  float *const tiles_, *const inputs_, *const mixed_;
};

void GatedDelta::Walk::plan_leg(int end, Words pages) {
  const int first = legs.empty() ? 0 : legs.back().rows;
  for (int node = first; node <= end; ++node) passes.push_back({0, 0, node > first ? node - 1 : -1, node < end ? node : -1});
  legs.push_back({int(passes.size()), end, {pages.begin(), pages.end()}});
}

// Depth first. A node takes over its parent's tile, unless a later sibling needs that.
void GatedDelta::Walk::plan_tree() {
  const int count = int(parents.size());
  std::vector<int> first_child(count + 1, -1), sibling(count);
  for (int node = count - 1; node >= 0; --node) sibling[node] = std::exchange(first_child[parents[node] + 1], node);
  std::vector<std::pair<int, int>> waiting{{first_child[0], 0}};
  while (!waiting.empty()) {
    auto [node, tile] = waiting.back();
    waiting.pop_back();
    passes.push_back({tile, tile, -1, node});
    for (int child = 0; child >= 0; node = child) {
      const int from = tile;
      if (sibling[node] >= 0) waiting.emplace_back(sibling[node], tile++);
      if ((child = first_child[node + 1]) >= 0) passes.push_back({from, tile, node, child});
      tiles = std::max(tiles, tile + 1);
    }
  }
  legs.push_back({int(passes.size()), count, {}});
}

int GatedDelta::add_layer(DeltaLayer layer) {
  const DeltaShape shape = layer.shape;
  require(std::min({shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim, shape.conv_width}) > 0 &&
              shape.value_heads % shape.key_heads == 0,
          "a recurrent layer's sizes must be positive, and its key heads must divide its value heads");
  require(int(layer.convolution.size()) == shape.channels() * shape.conv_width &&
              int(layer.log_rates.size()) == shape.value_heads && int(layer.step_biases.size()) == shape.value_heads &&
              int(layer.gain.size()) == shape.value_dim,
          "the weights do not fit the recurrent layer");
  const size_t offset = layers_.empty() ? 0 : layers_.back().offset + layers_.back().shape.state_bytes();
  require(offset + shape.state_bytes() <= cache_.state.bytes, "the cache's states have no room for this layer");

  std::vector<float> by_head(size_t(shape.key_heads) * shape.conv_width * shape.head_channels());
  float* to = by_head.data();
  for (int head = 0; head < shape.key_heads; ++head) {
    for (int tap = 0; tap < shape.conv_width; ++tap) {
      to = gather_head(shape, head, layer.convolution.data() + tap * shape.channels(), to);
    }
  }
  layer.convolution = std::move(by_head);
  layer.gain.resize(shape.values());
  const int width = shape.channels() + 2 * shape.value_heads;
  layers_.push_back({std::move(layer), offset, {.width = width, .stride = round_up(width, kPanel), .values = {}}});
  return int(layers_.size()) - 1;
}

// Before the threads start, which cannot throw.
void GatedDelta::reserve(const std::vector<Walk>& walks) {
  size_t floats = 0, rows = 0, taps = 0;
  for (const Walk& walk : walks) {
    for (const Leg& leg : walk.legs) cache_.claim_state(leg.pages);
    rows = std::max(rows, walk.rows.size());
    for (const Layer& layer : layers_) {
      floats = std::max(floats, HeadTask::scratch_floats(layer.shape, walk));
      taps = std::max(taps, size_t(layer.shape.conv_width));
    }
  }
  for (Scratch& one : scratch_) one.floats.reserve(floats), one.rows.resize(rows), one.taps.resize(taps);
}

void GatedDelta::start(const Step& step) {
  if (layers_.empty()) return;
  const int parts = cache_.state.parts;
  walks_.clear();
  kept_rows_ = 0, finished_layers_ = 0;
  for (size_t at = 0; at < step.segments.size(); ++at) {
    const Segment& segment = step.segments[at];
    Walk& walk = walks_.emplace_back();
    const Words source = segment.source_state(segment.position ? parts : 0);
    walk.source.assign(source.begin(), source.end());
    walk.rows.resize(segment.tokens.size());
    std::iota(walk.rows.begin(), walk.rows.end(), step.first_rows[at]);
    if (segment.parents.empty()) {
      for (int index = 0; index < segment.state_writes(parts); ++index) {
        const auto write = segment.state_write(index, parts);
        walk.plan_leg(write.rows, write.pages);
      }
    } else {
      const Words target = segment.state_write(0, parts).pages;
      walk.target.assign(target.begin(), target.end());
      walk.parents.assign(segment.parents.begin(), segment.parents.end());
      walk.first_kept = std::exchange(kept_rows_, kept_rows_ + segment.nodes());
      walk.plan_tree();
    }
  }
  reserve(walks_);
}

void GatedDelta::run(int index, const Register& qkvz, const Register& ba, Register& out) {
  Layer& layer = layers_[index];
  const DeltaShape& shape = layer.shape;
  const Register& kept = layer.kept.resize(kept_rows_);
  const Operands operands{qkvz, ba, 0, &out};
  device_.pool.run(int(walks_.size()) * shape.key_heads, [&](int task, int thread) {
    const Walk& walk = walks_[task / shape.key_heads];
    const int head = task % shape.key_heads;
    HeadTask(*this, layer, walk, operands, head, thread).run();
    for (int node = 0; node < int(walk.parents.size()); ++node) {
      const float* from = qkvz.row(walk.rows[node]);
      float* to = kept.row(walk.first_kept + node);
      for_each_part(shape, head, [&](int first, int count) { std::copy_n(from + first, count, to + first); });
      if (head == 0) std::copy_n(ba.row(walk.rows[node]), 2 * shape.value_heads, to + shape.channels());
    }
  });
  // The register may have held another value, and NaN times a zero weight is not zero.
  for (int row = 0; row < out.rows; ++row) std::fill(out.row(row) + shape.output_width(), out.row(row + 1), 0.f);
  ++finished_layers_;
}

void GatedDelta::commit(Words words) {
  if (layers_.empty()) return;
  std::vector<const Walk*> trees;
  std::vector<Words> parents;
  for (const Walk& walk : walks_) {
    if (!walk.parents.empty()) trees.push_back(&walk), parents.push_back(walk.parents);
  }
  const std::vector<Words> paths = read_paths(words, parents);
  std::vector<Walk> chains;
  for (size_t at = 0; at < trees.size(); ++at) {
    if (paths[at].empty()) continue;
    require(finished_layers_ == layers_.size(), "the last step did not finish");
    Walk& chain = chains.emplace_back();
    chain.source = trees[at]->source;
    for (const int node : paths[at]) chain.rows.push_back(trees[at]->first_kept + node);
    chain.plan_leg(int(chain.rows.size()), trees[at]->target);
  }
  // A second commit would advance a state twice.
  walks_.clear();
  if (chains.empty()) return;
  reserve(chains);
  ThreadPool::Shift shift(device_.pool);
  for (const Layer& layer : layers_) {
    const int heads = layer.shape.key_heads;
    const Operands operands{layer.kept, layer.kept, layer.shape.channels(), nullptr};
    device_.pool.run(int(chains.size()) * heads, [&](int task, int thread) {
      HeadTask(*this, layer, chains[task / heads], operands, task % heads, thread).run();
    });
  }
}

}  // namespace foredraft
