// Prices the rows of a step, from a curve through its measured times.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "../formats.h"

namespace foredraft {

class CostCurve {
 public:
  // Rows and seconds, both rising.
  explicit CostCurve(std::vector<std::pair<int, double>> points) : points_(std::move(points)) {
    require(!points_.empty(), "no step has been timed");
    const auto slope = [&](size_t at) {
      return (points_[at].second - points_[at - 1].second) / (points_[at].first - points_[at - 1].first);
    };
    for (size_t at = 2; at < points_.size(); ++at) {
      if (slope(at) < slope(at - 1)) convex_from_ = points_[at].first;
    }
  }

  // Sizes beyond the largest that was timed are assumed to be slow.
  double seconds(int rows) const {
    const auto after = std::lower_bound(points_.begin(), points_.end(), std::pair(rows, 0.0));
    if (after == points_.end()) return points_.back().second * rows / points_.back().first;
    if (after == points_.begin()) return after->second;
    const auto [left, low] = after[-1];
    return low + (after->second - low) * (rows - left) / (after->first - left);
  }

  // What each of up to `most` further rows costs in tokens, for as long as that is below one. It never falls.
  // Where rows get cheaper, as they do once few experts are untouched, the first share the cost with the rest.
  std::vector<double> row_prices(int base_rows, int most, double tokens_per_second, double least) const {
    struct Run {
      int rows;
      double price;
    };
    std::vector<Run> runs;
    double before = seconds(base_rows);
    for (int rows = base_rows + 1; rows <= base_rows + most; ++rows) {
      const double after = seconds(rows);
      Run run{1, tokens_per_second * (after - std::exchange(before, after))};
      for (; rows <= convex_from_ && !runs.empty() && runs.back().price > run.price; runs.pop_back()) {
        const auto [count, price] = runs.back();
        run = {run.rows + count, (run.rows * run.price + count * price) / (run.rows + count)};
      }
      runs.push_back(run);
      if (run.price >= 1 && rows >= convex_from_) break;
    }
    std::vector<double> prices;
    for (const auto [rows, price] : runs) {
      if ((least = std::max(least, price)) >= 1) break;
      prices.insert(prices.end(), rows, least);
    }
    return prices;
  }

  // How many of the first rows give the best net gain, at a price for each second, in a step that may take
  // `most_seconds`. Returns them with their net gain and their gain.
  std::tuple<int, double, double> best_rows(std::span<const double> gains, double price, double most_seconds) const {
    std::tuple<int, double, double> best{0, 0, 0};
    double total = 0;
    for (int rows = 1; rows <= int(gains.size()) && seconds(rows) <= most_seconds; ++rows) {
      const double net = (total += gains[rows - 1]) - price * seconds(rows);
      if (rows == 1 || net > std::get<1>(best)) best = {rows, net, total};
    }
    return best;
  }

 private:
  std::vector<std::pair<int, double>> points_;
  int convex_from_ = 0;
};

}  // namespace foredraft
