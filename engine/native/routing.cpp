#include "routing.h"

#include <numeric>

namespace foredraft {
namespace {

// Whatever the logits hold, even NaN, the experts are distinct and exist.
void choose(const Kernels& kernels, const Router& router, const float* logits, Routing::Choice* best) {
  for (int expert = 0; expert < router.count; ++expert) {
    int at = std::min(expert, router.top_k);
    for (; at > 0 && logits[expert] > logits[best[at - 1].expert]; --at) {
      if (at < router.top_k) best[at] = best[at - 1];
    }
    if (at < router.top_k) best[at].expert = expert;
  }
  // The kernels' exponential, since the C library's may differ between machines.
  const float peak = logits[best[0].expert];
  float chosen = 0;
  for (int at = 0; at < router.top_k; ++at) {
    chosen += best[at].weight = kernels.sum_exp(logits + best[at].expert, 1, peak, 1);
  }
  const float total = router.renormalise ? chosen : kernels.sum_exp(logits, router.count, peak, 1);
  for (int at = 0; at < router.top_k; ++at) {
    best[at].weight /= total;
    if (!router.scales.empty()) best[at].weight *= router.scales[best[at].expert];
  }
}

}  // namespace

void Routing::route(Device& device, const Router& router, const Register& logits) {
  top_k_ = router.top_k;
  choices_.resize(size_t(logits.rows) * top_k_), rows_.resize(choices_.size());
  for_each_row(device.pool, logits.rows, [&](int row) {
    choose(device.kernels, router, logits.row(row), choices_.data() + size_t(row) * top_k_);
  });

  // A counting sort. Each expert's entry starts as its end, and falls to its start.
  first_places_.assign(router.count + 1, 0), touched_.clear();
  for (const Choice& choice : choices_) ++first_places_[choice.expert];
  for (int expert = 0; expert < router.count; ++expert) {
    if (first_places_[expert]) touched_.push_back(expert);
  }
  std::partial_sum(first_places_.begin(), first_places_.end(), first_places_.begin());
  for (int at = int(choices_.size()) - 1; at >= 0; --at) {
    choices_[at].place = --first_places_[choices_[at].expert];
    rows_[choices_[at].place] = at / top_k_;
  }
}

void Routing::rank_touched() {
  std::vector<float> weights(first_places_.size());
  // NaN would leave them without an order.
  for (const Choice& choice : choices_) weights[choice.expert] += choice.weight > 0 ? choice.weight : 0;
  std::ranges::stable_sort(touched_, [&](int a, int b) { return weights[a] > weights[b]; });
}

}  // namespace foredraft
