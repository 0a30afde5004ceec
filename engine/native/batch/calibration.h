// Maps proposers' confidences to observed acceptance probabilities.
#pragma once

#include <array>

#include "drafts.h"

namespace foredraft {

// Bits. kGrammar marks the only token that a grammar allows.
enum Source { kLookup = 1, kModel = 2, kGrammar = 4, kSourceSets = 8 };

// Nodes of one kind share a curve.
struct Kind {
  int proposed_by;
  // Who proposed anything at this place. One that did and is not in `proposed_by` disagrees.
  int consulted;
  // Whether it is the best guess of all who proposed it.
  bool is_top1;
};

// Piecewise linear curves that start as the identity and follow recent outcomes. Fixed ones learn nothing,
// and put the draft model's first guesses first.
class Calibration {
 public:
  static constexpr int kKnots = 17;
  using Knots = std::array<double, kKnots>;

  explicit Calibration(bool fixed) : fixed_(fixed) {
    for (Curve& curve : curves_) {
      for (int knot = 0; knot < kKnots; ++knot) curve.knots[knot] = knot / (kKnots - 1.0);
      curve.weights.fill(kPriorWeight);
    }
  }

  double prob(Kind kind, double confidence) const {
    if (!fixed_) return interpolate(curves_[number(kind)].knots, confidence);
    const bool overruled = kind.consulted & ~kind.proposed_by & kModel;
    if (overruled || !kind.is_top1) return 0.001;
    return kind.proposed_by & kModel ? 0.999 : confidence;
  }

  Knots model_curve(bool is_top1) const {
    Knots knots;
    for (int knot = 0; knot < kKnots; ++knot) knots[knot] = prob({kModel, kModel, is_top1}, knot / (kKnots - 1.0));
    return knots;
  }

  void observe(Kind kind, double confidence, bool accepted) {
    Curve& curve = curves_[number(kind)];
    const double position = confidence * (kKnots - 1), error = accepted - interpolate(curve.knots, confidence);
    const int below = std::min(int(position), kKnots - 2);
    for (const int knot : {below, below + 1}) {
      const double share = 1 - std::abs(position - knot);
      curve.weights[knot] = std::min(curve.weights[knot] + share, kMemory);
      curve.knots[knot] = std::clamp(curve.knots[knot] + error * share / curve.weights[knot], 0.0, 1.0);
    }
  }

  // Says whether any of the draft model's guesses after one token was right.
  void observe_model(bool hit) { hit_rate += std::max(kHitWeight, 1.0 / double(++guesses + 2)) * (hit - hit_rate); }

  double hit_rate = 1;
  int64_t guesses = 0;

 private:
  // The identity counts as this many observations, and each knot remembers about kMemory.
  static constexpr double kPriorWeight = 3, kMemory = 200, kHitWeight = 0.02;

  struct Curve {
    Knots knots, weights;
  };

  static int number(Kind kind) { return (kind.proposed_by * kSourceSets + kind.consulted) * 2 + kind.is_top1; }

  const bool fixed_;
  std::array<Curve, kSourceSets * kSourceSets * 2> curves_;
};

}  // namespace foredraft
