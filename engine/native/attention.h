// Spreads a layer's attention over a device's threads.
#pragma once

#include "kv_cache.h"
#include "rows.h"
#include "step.h"

namespace foredraft {

// RMS norms over each head. Heads without weights are left alone.
struct HeadNorms {
  std::vector<float> query, key, value;
  float epsilon = 0;
};

// Mirrors foredraft_engine.layer_specs.AttentionSpec.
struct AttentionLayer {
  CacheLayer cached;
  bool stores;  // Otherwise it gets only queries, and reads what another layer stored.
  int heads;    // Zero for rows that only store keys and values.
  int rope;  // From Attention::add_rope.
  float scale;
  int window = 0;  // Zero for all keys.
  HeadNorms norms = {};
  std::vector<float> sinks = {};  // For each head, or none.
  bool causal = true;
};

class Attention {
 public:
  Attention(Device& device, KvCache& cache) : device_(device), cache_(cache) {}

  int add_rope(std::vector<float> frequencies, double scale);
  // Checks a layer, and returns it as `run` takes it.
  AttentionLayer prepare(AttentionLayer layer) const;
  int input_width(const AttentionLayer& layer) const;
  int output_width(const AttentionLayer& layer) const { return layer.heads * cache_.shape(layer.cached).head_dim; }

  // These run during a Shift.
  void start(const Step& step);
  // Normalises and rotates the heads in `qkv`, stores keys and values, and attends.
  void run(const Step& step, const AttentionLayer& layer, Register& qkv, Register& out);

 private:
  struct Rope {
    std::vector<float> frequencies;
    double scale;
    Buffer<float> turns;  // For each row of the step.

    int rotary_dim() const { return 2 * int(frequencies.size()); }
    float* turn(int row) const { return turns.data() + size_t(row) * rotary_dim(); }
  };

  void normalize_head(float* head, int head_dim, const std::vector<float>& weight, float epsilon) const;
  void rotate_and_store(const Step& step, const AttentionLayer& layer, Register& qkv);
  void attend(const Step& step, const AttentionLayer& layer, const Register& qkv, Register& out);

  Device& device_;
  KvCache& cache_;
  std::vector<Rope> ropes_;
  Buffer<float> scores_;
};

}  // namespace foredraft
