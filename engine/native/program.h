// A model's operations, recorded once and replayed for any step: in one call, or in one for each piece
// between the pauses at which the caller exchanges registers with other ranks.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "dispatch.h"
#include "kv_cache.h"
#include "multiplier.h"
#include "step.h"

namespace foredraft {

// RMS norms over each query head and each key head. Without weights there are none.
struct HeadNorms {
  std::vector<float> query, key;
  float epsilon = 0;
};

struct Interrupted {};

class Program {
 public:
  Program(Device& device, KvCache& cache, std::vector<float> rope_frequencies, double rope_scale = 1,
          int max_loras = 0);
  Program(const Program&) = delete;

  // Recording. A register holds `width` floats for each row of a step, zero-padded to whole panels.
  int add_register(int width);
  // A table may hold only the tokens from `first_token` of a larger vocabulary. The others give zeros.
  void embed(std::shared_ptr<Matrix> table, int out, int first_token = 0, int vocab_size = 0);
  void rms_norm(int in, std::vector<float> weight, float epsilon, int out);
  // Adapters add their `update`, counted from 0, unless that is negative.
  void matmul(int in, std::shared_ptr<Matrix> matrix, Epilogue epilogue, int out, int update = -1);
  // Rotates the queries and keys in `qkv`, stores keys and values, and attends to the last `window`
  // of them, or to all if that is 0.
  void attention(int qkv, int layer, int heads, int out, int window = 0, HeadNorms norms = {});
  void copy(int in, int out);
  // Keeps only the rows whose logits are wanted. All later products are of those rows.
  void select_outputs(int in, int out);
  void pause();

  // Between steps. Slots count from 1.
  void set_adapter(int slot, std::shared_ptr<Adapter> adapter);

  struct Register {
    int width, stride, rows = 0;
    Buffer<float> values;
    float* row(int index) const { return values.data() + size_t(index) * stride; }
  };

  // Runs to the first pause, or to the end. The result is valid until the next call.
  const Register& run(Words step, int result);
  // Runs on to the next pause, or to the end.
  const Register& resume(int result);
  const Register& view(int index) const { return registers_.at(index); }
  // While this is set, a run throws Interrupted before its next operation. Any thread may set it.
  void set_interrupted(bool interrupted) { interrupted_ = interrupted; }

 private:
  Register& target(int index, int rows);
  void check_width(int index, int width) const;
  void run_attention(const Step& step, Register& qkv, int layer, int heads, int window, const HeadNorms& norms,
                     Register& out);
  void normalize_head(float* head, const std::vector<float>& weight, float epsilon) const;
  void run_piece();
  template <typename Work>
  void for_each_row(int rows, const Work& work);

  Device& device_;
  KvCache& cache_;
  Multiplier multiplier_;
  LoraProduct lora_;
  std::vector<std::shared_ptr<Adapter>> adapters_;  // By slot.
  std::vector<std::pair<int, const Matrix*>> updated_;
  AdapterRows all_rows_, output_rows_;
  bool outputs_selected_ = false;
  const std::vector<float> rope_frequencies_;
  const double rope_scale_;
  int vocab_size_ = 0;
  std::vector<std::function<void(const Step&)>> operations_;  // An empty one is a pause.
  std::optional<Step> step_;
  size_t next_operation_ = 0;
  std::atomic<bool> interrupted_ = false;
  std::vector<std::shared_ptr<Matrix>> matrices_;  // In the order of their use.
  std::vector<Register> registers_;
  Buffer<float> scratch_, turns_;
};

}  // namespace foredraft
