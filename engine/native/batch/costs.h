// Prices the rows of a step, from the lower convex hull of its measured times.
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
  explicit CostCurve(std::vector<std::pair<int, double>> hull) : hull_(std::move(hull)) {
    require(!hull_.empty(), "no step has been timed");
  }

  // Sizes beyond the largest that was timed are assumed to be slow.
  double seconds(int rows) const {
    const auto after = std::lower_bound(hull_.begin(), hull_.end(), std::pair(rows, 0.0));
    if (after == hull_.end()) return hull_.back().second * rows / hull_.back().first;
    if (after == hull_.begin()) return after->second;
    const auto [left, low] = after[-1];
    return low + (after->second - low) * (rows - left) / (after->first - left);
  }

  // What each of up to `most` further rows costs in tokens, for as long as that is below one. It never falls.
  std::vector<double> row_prices(int base_rows, int most, double tokens_per_second, double least) const {
    std::vector<double> prices;
    double before = seconds(base_rows);
    for (int rows = base_rows + 1; rows <= base_rows + most; ++rows) {
      const double after = seconds(rows);
      if ((least = std::max(least, tokens_per_second * (after - std::exchange(before, after)))) >= 1) break;
      prices.push_back(least);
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
  std::vector<std::pair<int, double>> hull_;
};

}  // namespace foredraft
