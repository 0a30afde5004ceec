#include "mixture.h"

#include <numeric>

namespace foredraft {
namespace {

// With so many rows for each thread, a wave's activations still fit the last-level cache.
constexpr size_t kWaveRows = 128;

}  // namespace

void Mixture::run(const Experts& experts, const Register& in, const Register& logits, Ahead ahead,
                  const PackedMatrix& next, Register& out) {
  routing_.route(device_, experts.router, logits);
  results_.reserve(size_t(in.rows) * experts.router.top_k * in.stride);
  if (experts.cache) {
    run_cached(experts, in, ahead, next);
  } else {
    run_resident(experts, in, next);
  }
  add_up(out);
}

void Mixture::run_resident(const Experts& experts, const Register& in, const PackedMatrix& next) {
  const std::vector<int>& touched = routing_.touched();
  for (size_t at = 0; at < touched.size();) {
    for (wave_.clear(); at < touched.size() && !wave_is_full(); ++at) {
      wave_.push_back({touched[at], experts[touched[at]]});
    }
    run_wave(in, at < touched.size() ? experts[touched[at]].gated : next);
  }
}

// Each wave takes the experts that have arrived, and the others load meanwhile.
void Mixture::run_cached(const Experts& experts, const Register& in, Ahead ahead, const PackedMatrix& next) {
  ExpertCache& cache = *experts.cache;
  ExpertCache::Wanted guessed;
  if (ahead.experts) {
    guess_.route(device_, ahead.experts->router, *ahead.logits);
    guess_.rank_touched();
    guessed = {ahead.experts->layer, guess_.touched()};
  }
  cache.begin({experts.layer, routing_.touched()}, guessed);
  for (size_t left = routing_.touched().size(); left; left -= wave_.size()) {
    for (wave_.clear(); !wave_is_full();) {
      const auto found = cache.take(wave_.empty());
      if (!found) break;
      wave_.push_back({found->expert, experts[found->expert].in_record(found->record)});
    }
    run_wave(in, next);
    cache.release();
  }
}

size_t Mixture::wave_rows() const {
  size_t rows = 0;
  for (const Member& member : wave_) rows += routing_.rows_of(member.index).size();
  return rows;
}

bool Mixture::wave_is_full() const { return wave_rows() >= kWaveRows * device_.pool.size(); }

void Mixture::run_wave(const Register& in, const PackedMatrix& next) {
  const PackedMatrix& first_down = wave_[0].expert.down;
  const size_t rows = wave_rows();
  inner_.reserve(rows * first_down.depth);
  counting_.resize(rows);
  std::iota(counting_.begin(), counting_.end(), 0);

  products_.clear();
  float* inner = inner_.data();
  for (const auto& [index, expert] : wave_) {
    products_.push_back({expert.gated, routing_.rows_of(index), inner});
    inner += routing_.rows_of(index).size() * first_down.depth;
  }
  multiplier_.multiply(in.row(0), products_, first_down, Epilogue::gated, first_down.depth);

  products_.clear();
  const int* first_row = counting_.data();
  for (const auto& [index, expert] : wave_) {
    const size_t count = routing_.rows_of(index).size();
    float* results = results_.data() + size_t(routing_.first_place(index)) * in.stride;
    products_.push_back({expert.down, {first_row, count}, results});
    first_row += count;
  }
  multiplier_.multiply(inner_.data(), products_, next, Epilogue::store, in.stride);
}

void Mixture::add_up(Register& out) {
  for_each_row(device_.pool, out.rows, [&](int row) {
    const int stride = out.stride;
    float* __restrict sums = out.row(row);
    std::fill_n(sums, stride, 0.f);
    for (const auto [expert, weight, place] : routing_.choices_of(row)) {
      const float* result = results_.data() + size_t(place) * stride;
      for (int at = 0; at < stride; ++at) sums[at] += weight * result[at];
    }
  });
}

}  // namespace foredraft
