// Chooses which of a batch's draft nodes get rows.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "candidates.h"
#include "costs.h"

namespace foredraft {

// Other requests' drafts may slow a request down to this share of its speed without speculation.
constexpr double kSlowestPace = 0.97;
// A request's lead over that pace is kept within these bounds, and a step may use or win back this share.
constexpr double kLeastLead = -2, kMostLead = 32, kLeadPerStep = 0.5;
// Rows that make a step no slower than this are free.
constexpr double kFreeSlowdown = 1.02;

// What a step's time consists of.
struct Pace {
  // Its time with some draft rows, over its time without speculation.
  double slowdown(int base_rows, int draft_rows) const {
    return (costs.seconds(base_rows + draft_rows) + host_seconds + waited) / (costs.seconds(base_rows) + host_seconds);
  }

  // In tokens.
  double cost(int base_rows, int draft_rows) const {
    return tokens_per_second * (costs.seconds(base_rows + draft_rows) - costs.seconds(base_rows));
  }

  CostCurve costs;
  double host_seconds, waited, tokens_per_second;
};

// One request's share of a step's draft rows.
struct Share {
  // Of its nodes, falling.
  std::vector<double> probs;
  double lead = 0;
  // How many of them get rows, and the tokens that the request can then expect.
  int count = 0;
  double tokens = 1;
};

// The batch's likeliest nodes get rows, for as long as each exceeds its row's threshold. Returns how many do.
// A threshold may count on later and cheaper rows, so with a `pace` the count is that of the best net gain.
inline int share_rows(std::vector<Share>& shares, std::span<const double> min_accept_probs,
                      const std::optional<Pace>& pace, int base_rows) {
  std::vector<std::pair<double, Share*>> ranked;
  for (Share& share : shares) {
    for (const double prob : share.probs) ranked.emplace_back(prob, &share);
  }
  std::stable_sort(ranked.begin(), ranked.end(), [](const auto& a, const auto& b) { return a.first > b.first; });
  int rows = 0;
  double gain = 0, best = 0;
  for (int at = 0; at < int(std::min(ranked.size(), min_accept_probs.size())); ++at) {
    if (ranked[at].first <= min_accept_probs[at]) break;
    const double net = (gain += ranked[at].first) - (pace ? pace->cost(base_rows, at + 1) : 0);
    if (net > best) best = net, rows = at + 1;
  }
  for (const auto& [prob, share] : std::span(ranked).first(rows)) ++share->count, share->tokens += prob;
  return rows;
}

// Takes rows from those who gain least by them, relative to their speed, until every request keeps its pace.
// Returns the rows left.
inline int keep_pace(std::vector<Share>& shares, int rows, const Pace& pace, int base_rows) {
  const auto bearable = [](const Share& one) { return (one.tokens + kLeadPerStep * one.lead) / kSlowestPace; };
  if (!rows) return 0;
  const Share* slowest = &*std::min_element(shares.begin(), shares.end(),
                                            [&](const Share& a, const Share& b) { return bearable(a) < bearable(b); });
  const double free = kFreeSlowdown * pace.slowdown(base_rows, 0);
  const auto is_too_slow = [&] { return pace.slowdown(base_rows, rows) > std::max(free, bearable(*slowest)); };
  if (!is_too_slow()) return rows;
  std::vector<std::pair<double, Share*>> gains;
  for (Share& share : shares) {
    double tokens = 1;
    for (int at = 0; at < share.count; ++at) {
      tokens += share.probs[at];
      gains.emplace_back(share.probs[at] / tokens, &share);
    }
  }
  std::stable_sort(gains.begin(), gains.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  for (const auto& [gain, giver] : gains) {
    if (giver == slowest) continue;
    giver->tokens -= giver->probs[--giver->count], --rows;
    if (bearable(*giver) < bearable(*slowest)) slowest = giver;
    if (!is_too_slow()) break;
  }
  return rows;
}

inline double next_lead(double lead, int tokens, double slowdown) {
  return std::clamp(lead + tokens - kSlowestPace * slowdown, kLeastLead, kMostLead);
}

}  // namespace foredraft
