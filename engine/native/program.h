// A model's operations, recorded once and replayed for any step: in one call, or in one for each piece
// between the pauses at which the caller exchanges registers with other ranks.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "attention.h"
#include "gated_delta.h"
#include "mixture.h"
#include "multiplier.h"

namespace foredraft {

struct Interrupted {};

class Program {
 public:
  Program(Device& device, KvCache& cache, int max_loras = 0);
  Program(const Program&) = delete;

  // Recording.
  int add_register(int width);
  // A table may hold only the tokens from `first_token` of a larger vocabulary. The others give zeros.
  void embed(std::shared_ptr<Matrix> table, int out, int first_token = 0, int vocab_size = 0);
  // The caller fills that register before each run. See `resize`.
  void input(int out);
  void rms_norm(int in, std::vector<float> weight, float epsilon, int out);
  // Adapters add their `update`, counted from 0, unless that is negative.
  void matmul(int in, std::shared_ptr<Matrix> matrix, Epilogue epilogue, int out, int update = -1);
  int add_rope(std::vector<float> frequencies, double scale) { return attention_.add_rope(std::move(frequencies), scale); }
  void attention(int qkv, AttentionLayer layer, int out);
  // With `following`, the register `guess` has a guess at that mixture's logits.
  void experts(int in, int logits, std::shared_ptr<Experts> experts, int out, std::shared_ptr<Experts> following = {},
               int guess = 0);
  void gated_delta(int qkvz, int ba, DeltaLayer layer, int out);
  void scale(int in, float factor, int out);
  // Adds to `out`.
  void add(int in, int out);
  // As many columns as `out` has.
  void columns(int in, int start, int out);
  void join_columns(int first, int second, int out);
  // `kernel` is [size, width]. The back ends' interface has the formula.
  void convolve_blocks(int in, int changes, std::vector<float> kernel, int block_size, int out);
  void gate(int gates, int in, Activation activation, int out);
  void soft_cap(int values, float cap);
  void copy(int in, int out);
  // Keeps only the rows whose logits are wanted. All later products are of those rows.
  void select_outputs(int in, int out);
  void pause();

  // Between steps. Slots count from 1.
  void set_adapter(int slot, std::shared_ptr<Adapter> adapter);
  void commit_states(Words paths) { gated_delta_.commit(paths); }

  // Runs to the first pause, or to the end. The result is valid until the next call.
  const Register& run(Words step, int result);
  // Runs on to the next pause, or to the end.
  const Register& resume(int result);
  const Register& view(int index) const { return registers_.at(index); }
  // Returns so many rows to fill.
  const Register& resize(int index, int rows);
  // By each mixture, in the last step.
  const std::vector<std::vector<int>>& touched_experts() const { return touched_experts_; }
  // While this is set, a run throws Interrupted before its next operation. Any thread may set it.
  void set_interrupted(bool interrupted) { interrupted_ = interrupted; }

 private:
  void check_width(int index, int width) const;
  // Records work(a row of `in`, the same row of `out`, its number).
  template <typename Work>
  void map_rows(int in, int out, Work work);
  void run_piece();

  Device& device_;
  KvCache& cache_;
  Multiplier multiplier_;
  Attention attention_;
  GatedDelta gated_delta_;
  Mixture mixture_;
  LoraProduct lora_;
  std::vector<std::shared_ptr<Adapter>> adapters_;  // By slot.
  std::vector<std::pair<int, const Matrix*>> updated_;
  AdapterRows all_rows_, output_rows_;
  bool outputs_selected_ = false;
  int vocab_size_ = INT32_MAX;  // A model without a table ignores its tokens.
  std::vector<std::function<void(const Step&)>> operations_;  // An empty one is a pause.
  std::optional<Step> step_;
  size_t next_operation_ = 0;
  std::atomic<bool> interrupted_ = false;
  std::vector<std::shared_ptr<Matrix>> matrices_;  // In the order of their use.
  std::vector<Register> registers_;
  std::vector<std::vector<int>> touched_experts_;
};

}  // namespace foredraft
