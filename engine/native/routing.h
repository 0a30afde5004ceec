// Which experts a step's rows take, grouped by expert.
#pragma once

#include <span>
#include <vector>

#include "rows.h"

namespace foredraft {

// Mirrors foredraft_engine.layer_specs.ExpertsSpec.
struct Router {
  int count, top_k;
  bool renormalise;
  std::vector<float> scales;  // Of each expert's routing weight, or none.
};

class Routing {
 public:
  struct Choice {
    int expert;
    float weight;
    int place;  // Among the step's choices, ordered by expert and then by row.
  };

  // Runs during a Shift.
  void route(Device& device, const Router& router, const Register& logits);

  // Best first.
  std::span<const Choice> choices_of(int row) const { return {choices_.data() + size_t(row) * top_k_, size_t(top_k_)}; }
  int first_place(int expert) const { return first_places_[expert]; }
  std::span<const int> rows_of(int expert) const {
    return {rows_.data() + first_places_[expert], rows_.data() + first_places_[expert + 1]};
  }
  const std::vector<int>& touched() const { return touched_; }
  // Orders those by their summed weights, the heaviest first.
  void rank_touched();

 private:
  int top_k_ = 0;
  std::vector<Choice> choices_;
  std::vector<int> first_places_, rows_, touched_;
};

}  // namespace foredraft
