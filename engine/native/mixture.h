// Computes a layer of experts. Each one that the step touches is read once, for all its rows.
#pragma once

#include "experts.h"
#include "grouped_multiplier.h"

namespace foredraft {

class Mixture {
 public:
  explicit Mixture(Device& device) : device_(device), multiplier_(device) {}

  // A guess at the next mixture's logits, or none.
  struct Ahead {
    const Experts* experts;
    const Register* logits;
  };

  // Runs during a Shift. `next` is the matrix to prefetch.
  void run(const Experts& experts, const Register& in, const Register& logits, Ahead ahead, const PackedMatrix& next,
           Register& out);
  // By the last run.
  const std::vector<int>& touched() const { return routing_.touched(); }

 private:
  struct Member {
    int index;
    Expert expert;
  };

  void run_resident(const Experts& experts, const Register& in, const PackedMatrix& next);
  void run_cached(const Experts& experts, const Register& in, Ahead ahead, const PackedMatrix& next);
  size_t wave_rows() const;
  bool wave_is_full() const;
  void run_wave(const Register& in, const PackedMatrix& next);
  void add_up(Register& out);

  Device& device_;
  GroupedMultiplier multiplier_;
  Routing routing_, guess_;
  // The experts that are computed together. How they fall into waves changes no bit.
  std::vector<Member> wave_;
  std::vector<Product> products_;
  std::vector<int> counting_;  // 0, 1, 2, ...
  Buffer<float> inner_;
  Buffer<float> results_;  // A row for each choice, by its place.
};

}  // namespace foredraft
