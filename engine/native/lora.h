// LoRA adapters, and their part in a matrix product.
#pragma once

#include <memory>

#include "matrix.h"

namespace foredraft {

// What an adapter adds to one matrix. kernels.h has the layouts.
struct Update {
  int ranks, depth, panels;
  const uint32_t* a;
  std::vector<Strip> strips;
};

// All in one buffer, so that it lies in huge pages.
class Adapter {
 public:
  explicit Adapter(size_t words) : words_(words) {}

  // Takes bfloat16 A [ranks][inputs] and B [outputs][ranks]. Where matrices are fused, B is zero outside each
  // one's own ranks, and those zeros are not stored.
  void add(const uint16_t* a, const uint16_t* b, int ranks, int inputs, int outputs);
  // The most words that `add` needs.
  static size_t count_words(int ranks, int inputs, int outputs);

  std::vector<Update> updates;

 private:
  Buffer<uint32_t> words_;
  size_t used_ = 0;
};

// A step's rows, by adapter.
struct AdapterRows {
  struct Group {
    const Adapter* adapter;
    std::vector<int> rows;
  };

  void clear() { groups.clear(), adapted.clear(); }
  // Adds the next rows. The base model's have no adapter.
  void append(const Adapter* adapter, int count);

  std::vector<Group> groups;
  std::vector<uint8_t> adapted;  // For each row, whether it is in a group.
};

// Its work joins the two rounds that a product has in any case, so that the threads meet no more often.
class LoraProduct {
 public:
  explicit LoraProduct(Device& device) : device_(device) {}

  // Prepares for each adapter's update number `index`. Returns false if none of them changes that matrix.
  bool plan(const AdapterRows& rows, int index, const Matrix& matrix, const float* in);
  int shrink_tasks() const { return int(shrinks_.size()); }
  void shrink(int task) const { device_.kernels.shrink(shrinks_[task]); }
  // Once all is shrunk, returns the `deltas` of some panels, valid until this thread's next call.
  const float* expand(int first_panel, int end_panel, int thread) const;
  const uint8_t* adapted() const { return adapted_.data(); }

 private:
  struct Group {
    const Update* update;
    const std::vector<int>* rows;
  };

  Device& device_;
  std::vector<Group> groups_;
  std::vector<ShrinkTask> shrinks_;
  std::vector<uint8_t> adapted_;
  int stride_ = 0;
  size_t deltas_each_ = 0;
  Buffer<float> shrunk_, deltas_;
};

}  // namespace foredraft
