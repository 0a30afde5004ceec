// A model's operations, recorded once and replayed for any step in one call.
#pragma once

#include <functional>
#include <memory>

#include "dispatch.h"
#include "kv_cache.h"
#include "matrix.h"
#include "step.h"

namespace foredraft {

class Program {
 public:
  Program(Device& device, KvCache& cache, std::vector<float> rope_frequencies);
  Program(const Program&) = delete;

  // Recording. A register holds `width` floats for each row of a step, zero-padded to whole panels.
  int add_register(int width);
  void embed(std::shared_ptr<Matrix> table, int out);
  void rms_norm(int in, std::vector<float> weight, float epsilon, int out);
  void matmul(int in, std::shared_ptr<Matrix> matrix, Epilogue epilogue, int out);
  // Rotates the queries and keys in `qkv`, stores keys and values, and attends.
  void attention(int qkv, int layer, int heads, int out);
  // Keeps only the rows whose logits are wanted.
  void select_outputs(int in, int out);

  struct Register {
    int width, stride, rows = 0;
    Buffer<float> values;
    float* row(int index) const { return values.data() + size_t(index) * stride; }
  };

  // The result is valid until the next run.
  const Register& run(std::vector<Segment> segments, int result);

 private:
  Register& target(int index, int rows);
  void check_width(int index, int width) const;
  void run_matmul(const Register& in, const Matrix& matrix, const Matrix& next, Epilogue epilogue, Register& out);
  void run_attention(const Step& step, Register& qkv, int layer, int heads, Register& out);
  template <typename Work>
  void for_each_row(int rows, const Work& work);

  Device& device_;
  KvCache& cache_;
  const std::vector<float> rope_frequencies_;
  int vocab_size_ = 0;
  std::vector<std::function<void(const Step&)>> operations_;
  std::vector<std::shared_ptr<Matrix>> matrices_;  // In the order of their use.
  std::vector<Register> registers_;
  Buffer<float> packed_, scratch_, turns_;
};

}  // namespace foredraft
