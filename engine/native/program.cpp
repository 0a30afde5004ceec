#include "program.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace foredraft {
namespace {

// Below this, handing rows to another thread costs more than it saves.
constexpr int kRowsPerTask = 8;
// One head's rows lie too far apart for the hardware to fetch ahead.
constexpr int kRowsAhead = 3;

void prefetch(const float* values, int count) {
  for (int at = 0; at < count; at += 16) __builtin_prefetch(values + at, 1);
}

}  // namespace

Program::Program(Device& device, KvCache& cache, std::vector<float> rope_frequencies, double rope_scale, int max_loras)
    : device_(device),
      cache_(cache),
      multiplier_(device),
      lora_(device),
      adapters_(1 + std::max(max_loras, 0)),
      rope_frequencies_(std::move(rope_frequencies)),
      rope_scale_(rope_scale) {
  if (int(rope_frequencies_.size()) * 2 != cache.head_dim) throw std::invalid_argument("wrong number of frequencies");
}

int Program::add_register(int width) {
  registers_.push_back({.width = width, .stride = round_up(width, kPanel), .values = {}});
  return int(registers_.size()) - 1;
}

void Program::check_width(int index, int width) const {
  if (registers_.at(index).stride != round_up(width, kPanel)) throw std::invalid_argument("operand widths differ");
}

Program::Register& Program::target(int index, int rows) {
  Register& found = registers_[index];
  found.rows = rows;
  found.values.reserve(size_t(rows) * found.stride);
  return found;
}

template <typename Work>
void Program::for_each_row(int rows, const Work& work) {
  device_.pool.run(count_tiles(rows, kRowsPerTask), [&](int task, int) {
    for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) work(row);
  });
}

void Program::embed(std::shared_ptr<Matrix> table, int out, int first_token, int vocab_size) {
  check_width(out, table->inputs);
  vocab_size_ = vocab_size ? vocab_size : table->outputs;
  operations_.push_back([=, this](const Step& step) {
    const Register& to = target(out, int(step.rows.size()));
    for_each_row(to.rows, [&](int row) {
      const int at = step.rows[row].token - first_token;
      const bool held = 0 <= at && at < table->outputs;
      std::fill(to.row(row) + (held ? table->inputs : 0), to.row(row + 1), 0.f);
      if (held) table->read_output(at, to.row(row));
    });
  });
}

void Program::rms_norm(int in, std::vector<float> weight, float epsilon, int out) {
  check_width(in, int(weight.size())), check_width(out, int(weight.size()));
  weight.resize(registers_[in].stride);
  operations_.push_back([=, this](const Step&) {
    const Register &from = registers_[in], &to = target(out, from.rows);
    for_each_row(to.rows, [&](int row) {
      device_.kernels.rms_norm(from.row(row), weight.data(), from.width, from.stride, epsilon, to.row(row));
    });
  });
}

void Program::matmul(int in, std::shared_ptr<Matrix> matrix, Epilogue epilogue, int out, int update) {
  check_width(in, matrix->inputs);
  check_width(out, epilogue == Epilogue::swiglu ? matrix->outputs / 2 : matrix->outputs);
  const size_t index = matrices_.size();
  matrices_.push_back(matrix);
  if (update >= 0) updated_.emplace_back(update, matrix.get());
  const AdapterRows* rows = outputs_selected_ ? &output_rows_ : &all_rows_;
  operations_.push_back([=, this](const Step&) {
    const Matrix& next = *matrices_[(index + 1) % matrices_.size()];
    const Register &from = registers_[in], &to = target(out, from.rows);
    const bool adapts = update >= 0 && lora_.plan(*rows, update, *matrix, from.row(0));
    multiplier_.multiply(from.row(0), from.rows, *matrix, next, epilogue, to.row(0), to.stride,
                         adapts ? &lora_ : nullptr);
  });
}

void Program::attention(int qkv, int layer, int heads, int out, int window, HeadNorms norms) {
  check_width(qkv, (heads + 2 * cache_.heads) * cache_.head_dim), check_width(out, heads * cache_.head_dim);
  if (layer < 0 || layer >= cache_.layers || heads % cache_.heads) throw std::invalid_argument("no such layer or heads");
  if (window < 0) throw std::invalid_argument("a window cannot be negative");
  for (std::vector<float>* weight : {&norms.query, &norms.key}) {
    if (weight->empty()) continue;
    if (int(weight->size()) != cache_.head_dim) throw std::invalid_argument("a head's norm must have head_dim weights");
    weight->resize(round_up(cache_.head_dim, kPanel));
  }
  operations_.push_back([=, this](const Step& step) {
    run_attention(step, registers_[qkv], layer, heads, window, norms, target(out, int(step.rows.size())));
  });
}

void Program::copy(int in, int out) {
  check_width(out, registers_.at(in).width);
  operations_.push_back([=, this](const Step&) {
    const Register &from = registers_[in], &to = target(out, from.rows);
    std::copy(from.row(0), from.row(from.rows), to.row(0));
  });
}

void Program::select_outputs(int in, int out) {
  outputs_selected_ = true;
  check_width(out, registers_.at(in).width);
  operations_.push_back([=, this](const Step& step) {
    const Register &from = registers_[in], &to = target(out, int(step.output_rows.size()));
    for (int row = 0; row < to.rows; ++row) std::copy_n(from.row(step.output_rows[row]), to.stride, to.row(row));
  });
}

void Program::pause() { operations_.emplace_back(); }

void Program::set_adapter(int slot, std::shared_ptr<Adapter> adapter) {
  require(0 < slot && slot < int(adapters_.size()), "there is no such adapter slot");
  for (const auto& [index, matrix] : updated_) {
    const Update& update = adapter->updates.at(index);
    require(update.depth == matrix->depth && update.panels == matrix->panels, "the adapter does not fit the model");
  }
  adapters_[slot] = std::move(adapter);
}

const Program::Register& Program::run(Words words, int result) {
  const Step& step = step_.emplace(words, cache_.pages, vocab_size_, int(adapters_.size()) - 1);
  all_rows_.clear(), output_rows_.clear();
  if (!updated_.empty()) {
    for (const Segment& segment : step.segments) {
      all_rows_.append(adapters_[segment.adapter].get(), int(segment.tokens.size()));
      output_rows_.append(adapters_[segment.adapter].get(), segment.outputs);
    }
  }
  ThreadPool::Shift shift(device_.pool);
  const int half = cache_.head_dim / 2;
  turns_.reserve(step.rows.size() * cache_.head_dim);
  for_each_row(int(step.rows.size()), [&](int row) {
    float* turn = turns_.data() + size_t(row) * cache_.head_dim;
    for (int at = 0; at < half; ++at) {
      const double angle = float(step.rows[row].position) * rope_frequencies_[at];
      turn[at] = float(std::cos(angle) * rope_scale_), turn[at + half] = float(std::sin(angle) * rope_scale_);
    }
  });
  next_operation_ = 0;
  run_piece();
  return view(result);
}

const Program::Register& Program::resume(int result) {
  if (!step_) throw std::logic_error("no step is paused");
  ThreadPool::Shift shift(device_.pool);
  run_piece();
  return view(result);
}

void Program::run_piece() {
  while (next_operation_ < operations_.size()) {
    if (interrupted_) throw Interrupted();
    const auto& operation = operations_[next_operation_++];
    if (!operation) return;
    operation(*step_);
  }
  step_.reset();
}

void Program::normalize_head(float* head, const std::vector<float>& weight, float epsilon) const {
  if (weight.empty()) return;
  float padded[kMaxHeadDim];
  std::fill(std::copy_n(head, cache_.head_dim, padded), padded + weight.size(), 0.f);
  device_.kernels.rms_norm(padded, weight.data(), cache_.head_dim, int(weight.size()), epsilon, padded);
  std::copy_n(padded, cache_.head_dim, head);
}

void Program::run_attention(const Step& step, Register& qkv, int layer, int heads, int window, const HeadNorms& norms,
                            Register& out) {
  const Kernels& kernels = device_.kernels;
  const int head_dim = cache_.head_dim, kv_heads = cache_.heads, group = heads / kv_heads;

  device_.pool.run(int(step.segments.size()) * kv_heads, [&](int task, int) {
    const Segment& segment = step.segments[task / kv_heads];
    const int kv_head = task % kv_heads;
    const HeadCache cache = cache_.head(layer, kv_head, segment.pages.data());
    for (int index = 0; index < int(segment.tokens.size()); ++index) {
      const int row = step.first_rows[task / kv_heads] + index;
      if (row + kRowsAhead < qkv.rows) {
        const float* later = qkv.row(row + kRowsAhead);
        prefetch(later + kv_head * group * head_dim, group * head_dim);
        for (int part : {heads, heads + kv_heads}) prefetch(later + (part + kv_head) * head_dim, head_dim);
      }
      const float* turn = turns_.data() + size_t(row) * head_dim;
      for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        normalize_head(qkv.row(row) + head * head_dim, norms.query, norms.epsilon);
        kernels.rotate(qkv.row(row) + head * head_dim, turn, head_dim);
        cache_.change_basis(qkv.row(row) + head * head_dim);
      }
      float* key = qkv.row(row) + (heads + kv_head) * head_dim;
      normalize_head(key, norms.key, norms.epsilon);
      kernels.rotate(key, turn, head_dim);
      cache_.change_basis(key);
      kernels.store_kv(cache, step.rows[row].slot, key, key + kv_heads * head_dim);
    }
  });

  // A tile is a few queries that read the same keys: neighbouring rows, and the heads of a group.
  struct Tile {
    int segment, kv_head, first, end;
  };
  const int tile_queries = kernels.tile_queries(cache_.head(layer, 0, nullptr));
  std::vector<Tile> tiles;
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    for (int segment = 0; segment < int(step.segments.size()); ++segment) {
      const int queries = int(step.segments[segment].tokens.size()) * group;
      const int count = count_tiles(queries, tile_queries);
      for (int tile = 0; tile < count; ++tile) {
        tiles.push_back({segment, kv_head, share_start(queries, count, tile), share_start(queries, count, tile + 1)});
      }
    }
  }
  const int stride = round_up(step.most_slots, kPageTokens);
  scratch_.reserve(size_t(device_.pool.size()) * kMaxQueries * stride);
  device_.pool.run(int(tiles.size()), [&](int task, int thread) {
    const Tile& tile = tiles[task];
    Query queries[kMaxQueries];
    for (int query = tile.first; query < tile.end; ++query) {
      const int index = step.first_rows[tile.segment] + query / group;
      const int column = (tile.kv_head * group + query % group) * head_dim;
      const Row& row = step.rows[index];
      const int hidden = window ? std::max(0, row.leading + row.scattered_count - window) : 0;
      queries[query - tile.first] = {qkv.row(index) + column, out.row(index) + column, row.leading,
                                     step.scattered.data() + row.first_scattered, row.scattered_count, hidden};
    }
    kernels.attend(cache_.head(layer, tile.kv_head, step.segments[tile.segment].pages.data()), queries,
                   tile.end - tile.first, 1.f / std::sqrt(float(head_dim)),
                   scratch_.data() + size_t(thread) * kMaxQueries * stride, stride);
  });
  // The register may have held another value, and NaN times a zero weight is not zero.
  for (int row = 0; row < out.rows; ++row) std::fill(out.row(row) + heads * head_dim, out.row(row + 1), 0.f);
}

}  // namespace foredraft
