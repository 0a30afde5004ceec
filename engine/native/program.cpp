#include "program.h"

#include <algorithm>
#include <stdexcept>

namespace foredraft {

Program::Program(Device& device, KvCache& cache, int max_loras)
    : device_(device),
      cache_(cache),
      multiplier_(device),
      attention_(device, cache),
      gated_delta_(device, cache),
      mixture_(device),
      lora_(device),
      adapters_(1 + std::max(max_loras, 0)) {}

int Program::add_register(int width) {
  registers_.push_back({.width = width, .stride = round_up(width, kPanel), .values = {}});
  return int(registers_.size()) - 1;
}

void Program::check_width(int index, int width) const {
  if (registers_.at(index).stride != round_up(width, kPanel)) throw std::invalid_argument("operand widths differ");
}

template <typename Work>
void Program::map_rows(int in, int out, Work work) {
  operations_.push_back([=, this](const Step&) {
    const Register &from = registers_[in], &to = registers_[out].resize(from.rows);
    for_each_row(device_.pool, to.rows, [&](int row) { work(from.row(row), to.row(row), row); });
  });
}

void Program::embed(std::shared_ptr<Matrix> table, int out, int first_token, int vocab_size) {
  check_width(out, table->inputs);
  vocab_size_ = vocab_size ? vocab_size : table->outputs;
  operations_.push_back([=, this](const Step& step) {
    const Register& to = registers_[out].resize(int(step.rows.size()));
    for_each_row(device_.pool, to.rows, [&](int row) {
      const int at = step.rows[row].token - first_token;
      const bool held = 0 <= at && at < table->outputs;
      std::fill(to.row(row) + (held ? table->inputs : 0), to.row(row + 1), 0.f);
      if (held) table->read_output(at, to.row(row));
    });
  });
}

void Program::input(int out) {
  operations_.push_back([=, this](const Step& step) {
    require(registers_.at(out).rows == int(step.rows.size()), "each row needs a hidden state");
  });
}

const Register& Program::resize(int index, int rows) {
  require(rows >= 0, "rows cannot be negative");
  const Register& to = registers_.at(index).resize(rows);
  for (int row = 0; row < rows; ++row) std::fill(to.row(row) + to.width, to.row(row + 1), 0.f);
  return to;
}

void Program::rms_norm(int in, std::vector<float> weight, float epsilon, int out) {
  check_width(in, int(weight.size())), check_width(out, int(weight.size()));
  const int width = registers_[in].width, stride = registers_[in].stride;
  weight.resize(stride);
  map_rows(in, out, [=, this](const float* from, float* to, int) {
    device_.kernels.rms_norm(from, weight.data(), width, stride, epsilon, to);
  });
}

void Program::matmul(int in, std::shared_ptr<Matrix> matrix, Epilogue epilogue, int out, int update) {
  check_width(in, matrix->inputs);
  check_width(out, epilogue == Epilogue::gated ? matrix->outputs / 2 : matrix->outputs);
  const size_t index = matrices_.size();
  matrices_.push_back(matrix);
  if (update >= 0) updated_.emplace_back(update, matrix.get());
  const AdapterRows* rows = outputs_selected_ ? &output_rows_ : &all_rows_;
  operations_.push_back([=, this](const Step&) {
    const Matrix& next = *matrices_[(index + 1) % matrices_.size()];
    const Register &from = registers_[in], &to = registers_[out].resize(from.rows);
    const bool adapts = update >= 0 && lora_.plan(*rows, update, *matrix, from.row(0));
    multiplier_.multiply(from.row(0), from.rows, *matrix, next, epilogue, to.row(0), to.stride,
                         adapts ? &lora_ : nullptr);
  });
}

void Program::attention(int qkv, AttentionLayer given, int out) {
  require(!outputs_selected_, "attention needs every row");
  const AttentionLayer layer = attention_.prepare(std::move(given));
  check_width(qkv, attention_.input_width(layer)), check_width(out, attention_.output_width(layer));
  operations_.push_back([=, this](const Step& step) {
    attention_.run(step, layer, registers_[qkv], registers_[out].resize(int(step.rows.size())));
  });
}

void Program::experts(int in, int logits, std::shared_ptr<Experts> experts, int out,
                      std::shared_ptr<Experts> following, int guess) {
  require(experts->complete(), "some experts are missing");
  const int hidden = (*experts)[0].gated.inputs;
  check_width(in, hidden), check_width(out, hidden), check_width(logits, experts->router.count);
  if (following) {
    require(following->complete() && following->cache == experts->cache, "the next mixture must share the cache");
    check_width(guess, following->router.count);
  }
  const size_t after = matrices_.size(), index = touched_experts_.size();
  touched_experts_.emplace_back();
  operations_.push_back([=, this](const Step&) {
    const Register& from = registers_[in];
    require(from.rows == registers_[logits].rows, "operands differ in rows");
    const PackedMatrix& next = !matrices_.empty() ? *matrices_[after % matrices_.size()] : (*experts)[0].gated;
    const Mixture::Ahead ahead{following.get(), &registers_[guess]};
    mixture_.run(*experts, from, registers_[logits], ahead, next, registers_[out].resize(from.rows));
    touched_experts_[index] = mixture_.touched();
  });
}

void Program::gated_delta(int qkvz, int ba, DeltaLayer layer, int out) {
  require(!outputs_selected_, "a recurrent layer needs every row");
  const DeltaShape shape = layer.shape;
  check_width(qkvz, shape.channels() + shape.output_width()), check_width(ba, 2 * shape.value_heads);
  check_width(out, shape.output_width());
  operations_.push_back([=, this, index = gated_delta_.add_layer(std::move(layer))](const Step& step) {
    gated_delta_.run(index, registers_[qkvz], registers_[ba], registers_[out].resize(int(step.rows.size())));
  });
}

void Program::scale(int in, float factor, int out) {
  check_width(out, registers_.at(in).width);
  map_rows(in, out, [factor, stride = registers_[in].stride](const float* from, float* to, int) {
    std::transform(from, from + stride, to, [factor](float value) { return value * factor; });
  });
}

void Program::add(int in, int out) {
  check_width(out, registers_.at(in).width);
  map_rows(in, out, [stride = registers_[in].stride](const float* from, float* to, int) {
    std::transform(to, to + stride, from, to, std::plus<>());
  });
}

void Program::columns(int in, int start, int out) {
  const int width = registers_.at(out).width, stride = registers_[out].stride;
  require(0 <= start && start + width <= registers_.at(in).width, "there are no such columns");
  map_rows(in, out, [=](const float* from, float* to, int) {
    std::fill(std::copy_n(from + start, width, to), to + stride, 0.f);
  });
}

void Program::join_columns(int first, int second, int out) {
  const int left = registers_.at(first).width, right = registers_.at(second).width;
  check_width(out, left + right);
  map_rows(first, out, [=, this, stride = registers_[out].stride](const float* from, float* to, int row) {
    std::fill(std::copy_n(registers_[second].row(row), right, std::copy_n(from, left, to)), to + stride, 0.f);
  });
}

void Program::convolve_blocks(int in, int changes, std::vector<float> kernel, int block_size, int out) {
  const int width = registers_.at(in).width, stride = registers_[in].stride, size = int(kernel.size()) / width;
  const int groups = size ? registers_.at(changes).width / size : 0;
  check_width(out, width);
  require(block_size > 0 && groups > 0 && width % groups == 0, "the groups must divide the columns");
  map_rows(in, out, [=, this, each = width / groups](const float* from, float* to, int row) {
    std::fill(to, to + stride, 0.f);
    for (int back = 0; back < std::min(size, row % block_size + 1); ++back) {
      const float *earlier = from - back * stride, *base = kernel.data() + back * width;
      for (int group = 0; group < groups; ++group) {
        const float change = registers_[changes].row(row)[back * groups + group];
        for (int at = group * each; at < (group + 1) * each; ++at) to[at] += (base[at] + change) * earlier[at];
      }
    }
  });
}

void Program::gate(int gates, int in, Activation activation, int out) {
  const int width = registers_.at(in).width;
  const bool single = registers_.at(gates).width == 1;
  check_width(gates, single ? 1 : width), check_width(out, width);
  map_rows(in, out, [=, this, stride = registers_[in].stride](const float* from, float* to, int row) {
    const float* row_gates = registers_[gates].row(row);
    if (single) std::fill(std::fill_n(to, width, *row_gates), to + stride, 0.f);
    device_.kernels.gate(activation, single ? to : row_gates, from, stride, to);
  });
}

void Program::soft_cap(int values, float cap) {
  require(cap > 0, "a cap must be positive");
  map_rows(values, values, [=, this, stride = registers_.at(values).stride](const float*, float* to, int) {
    device_.kernels.soft_cap(to, stride, cap);
  });
}

void Program::copy(int in, int out) {
  check_width(out, registers_.at(in).width);
  operations_.push_back([=, this](const Step&) {
    const Register &from = registers_[in], &to = registers_[out].resize(from.rows);
    std::copy(from.row(0), from.row(from.rows), to.row(0));
  });
}

void Program::select_outputs(int in, int out) {
  outputs_selected_ = true;
  check_width(out, registers_.at(in).width);
  operations_.push_back([=, this](const Step& step) {
    const Register &from = registers_[in], &to = registers_[out].resize(int(step.output_rows.size()));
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

const Register& Program::run(Words words, int result) {
  const Step& step = step_.emplace(words, cache_.pages, vocab_size_, int(adapters_.size()) - 1, cache_.groups());
  all_rows_.clear(), output_rows_.clear();
  if (!updated_.empty()) {
    for (const Segment& segment : step.segments) {
      all_rows_.append(adapters_[segment.adapter].get(), int(segment.tokens.size()));
      output_rows_.append(adapters_[segment.adapter].get(), segment.outputs);
    }
  }
  ThreadPool::Shift shift(device_.pool);
  attention_.start(step);
  gated_delta_.start(step);
  next_operation_ = 0;
  run_piece();
  return view(result);
}

const Register& Program::resume(int result) {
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

}  // namespace foredraft
