// A model's Gated DeltaNet layers. A state is one run of bytes through its pages: for each layer and key head, the
// convolution's last inputs and then the tiles of its value heads' matrices.
//
// Of a tree, only the rows' inputs are kept. Its commit runs the accepted ones again, as a chain.
#pragma once

#include "kv_cache.h"
#include "rows.h"
#include "step.h"

namespace foredraft {

// Mirrors foredraft_engine.layer_specs.RecurrentSpec. Heads are padded with zeros to whole tiles.
struct DeltaShape {
  int key_heads, value_heads, key_dim, value_dim, conv_width;

  int group() const { return value_heads / key_heads; }
  int keys() const { return round_up(key_dim, kDeltaColumns); }
  int values() const { return round_up(value_dim, kDeltaColumns); }
  int channels() const { return 2 * key_heads * key_dim + output_width(); }
  int output_width() const { return value_heads * value_dim; }
  // These two are of one key head with its value heads.
  int head_channels() const { return 2 * keys() + group() * values(); }
  size_t head_floats() const { return (conv_width - 1) * head_channels() + size_t(group()) * keys() * values(); }
  size_t state_bytes() const { return key_heads * head_floats() * sizeof(float); }
};

// Mirrors DeltaWeights, but `convolution` is [tap][channel].
struct DeltaLayer {
  DeltaShape shape;
  std::vector<float> convolution, log_rates, step_biases, gain;
  float epsilon;
};

class GatedDelta {
 public:
  GatedDelta(Device& device, KvCache& cache) : device_(device), cache_(cache), scratch_(device.pool.size()) {}

  // Layers are added in order. Returns the index for `run`.
  int add_layer(DeltaLayer layer);
  void start(const Step& step);
  void run(int layer, const Register& qkvz, const Register& ba, Register& out);
  // Only after a step has run through all layers.
  void commit(Words paths);

 private:
  struct Layer : DeltaLayer {
    size_t offset;  // In a state.
    Register kept;  // The trees' rows: the convolution's inputs, then b and a.
  };
  // The passes up to `end` give the state after `rows` rows, which goes to `pages`. A tree has no pages.
  struct Leg {
    int end, rows;
    std::vector<int32_t> pages;
  };
  // One segment's way through a layer, or one path's.
  struct Walk {
    std::vector<int32_t> source, parents, target;  // No source stands for zeros. Only a tree has the other two.
    std::vector<int> rows;                         // Of the inputs.
    std::vector<DeltaPass> passes;
    std::vector<Leg> legs;
    int tiles = 1, first_kept = 0;

    // The convolution's stored inputs count down from -1.
    int parent(int node) const { return node < 0 || parents.empty() ? node - 1 : parents[node]; }
    void plan_leg(int rows, Words pages);
    void plan_tree();
  };
  // Rows of inputs. A commit has no `out`.
  struct Operands {
    const Register &qkvz, &ba;
    int first_b;
    Register* out;
  };
  struct alignas(64) Scratch {
    Buffer<float> floats;
    std::vector<DeltaRow> rows;
    std::vector<const float*> taps;
  };
  class HeadTask;

  void reserve(const std::vector<Walk>& walks);

  Device& device_;
  KvCache& cache_;
  std::vector<Layer> layers_;
  std::vector<Walk> walks_;
  int kept_rows_ = 0;
  size_t finished_layers_ = 0;
  std::vector<Scratch> scratch_;  // For each thread.
};

}  // namespace foredraft
