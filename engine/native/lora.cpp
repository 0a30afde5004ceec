#include "lora.h"

#include <algorithm>
#include <stdexcept>

namespace foredraft {
namespace {

// A task's rows stay in the second-level cache, and even one row of a low rank gives each thread a task.
constexpr int kShrinkTaskRows = 16, kShrinkTaskRanks = 16;

}  // namespace

size_t Adapter::count_words(int ranks, int inputs, int outputs) {
  return size_t(round_up(ranks, kRankTile)) * (round_up(inputs, kPanel) + round_up(outputs, kPanel)) / 2;
}

void Adapter::add(const uint16_t* a, const uint16_t* b, int ranks, int inputs, int outputs) {
  if (used_ + count_words(ranks, inputs, outputs) > words_.size()) throw std::invalid_argument("the adapter is full");
  uint32_t* to = words_.data() + used_;
  Update update{round_up(ranks, kRankTile), round_up(inputs, kPanel), count_tiles(outputs, kPanel), to, {}};
  const auto a_at = [&](int rank, int input) -> uint32_t {
    return rank < ranks && input < inputs ? a[size_t(rank) * inputs + input] : 0;
  };
  const auto b_at = [&](int output, int rank) -> uint32_t {
    return output < outputs && rank < ranks ? b[size_t(output) * ranks + rank] : 0;
  };

  for (int tile = 0; tile < ranks; tile += kRankTile) {
    for (int first = 0; first < update.depth; first += 2 * kStrip) {
      for (int rank = tile; rank < tile + kRankTile; ++rank) {
        for (int at = first; at < first + kStrip; ++at) *to++ = a_at(rank, at) | a_at(rank, at + kStrip) << 16;
      }
    }
  }
  for (int first = 0; first < update.panels * kPanel; first += kStrip) {
    const auto is_zero = [&](int rank) {
      for (int at = first; at < first + kStrip; ++at) {
        if (b_at(at, rank) | b_at(at, rank + 1)) return false;
      }
      return true;
    };
    Strip strip{to, 0, round_up(ranks, 2)};
    while (strip.first_rank < strip.end_rank && is_zero(strip.first_rank)) strip.first_rank += 2;
    while (strip.first_rank < strip.end_rank && is_zero(strip.end_rank - 2)) strip.end_rank -= 2;
    for (int rank = strip.first_rank; rank < strip.end_rank; rank += 2) {
      for (int at = first; at < first + kStrip; ++at) *to++ = b_at(at, rank) | b_at(at, rank + 1) << 16;
    }
    update.strips.push_back(strip);
  }
  // It marks the end, for prefetching.
  update.strips.push_back({to, 0, 0});
  used_ = to - words_.data();
  updates.push_back(std::move(update));
}

void AdapterRows::append(const Adapter* adapter, int count) {
  const int first = int(adapted.size());
  adapted.resize(first + count, adapter != nullptr);
  if (!adapter || !count) return;
  auto group = std::find_if(groups.begin(), groups.end(), [&](const Group& one) { return one.adapter == adapter; });
  if (group == groups.end()) group = groups.insert(group, {adapter, {}});
  for (int row = first; row < first + count; ++row) group->rows.push_back(row);
}

bool LoraProduct::plan(const AdapterRows& rows, int index, const Matrix& matrix, const float* in) {
  if (rows.groups.empty()) return false;
  groups_.clear(), shrinks_.clear();
  adapted_ = rows.adapted, stride_ = 0;
  for (const AdapterRows::Group& group : rows.groups) {
    const Update& update = group.adapter->updates[index];
    if (update.ranks) {
      groups_.push_back({&update, &group.rows});
      stride_ = std::max(stride_, round_up(update.ranks, kShrinkTaskRanks));
    } else {
      for (const int row : group.rows) adapted_[row] = false;
    }
  }
  if (groups_.empty()) return false;

  shrunk_.reserve(adapted_.size() * stride_);
  deltas_each_ = adapted_.size() * task_panels(matrix.format) * kPanel;
  deltas_.reserve(device_.pool.size() * deltas_each_);
  for (const auto& [update, group] : groups_) {
    for (int at = 0; at < int(group->size()); at += kShrinkTaskRows) {
      for (int rank = 0; rank < update->ranks; rank += kShrinkTaskRanks) {
        shrinks_.push_back({
            .a = update->a,
            .first_rank = rank,
            .end_rank = std::min(rank + kShrinkTaskRanks, update->ranks),
            .depth = matrix.depth,
            .in = in,
            .rows = group->data() + at,
            .count = std::min(kShrinkTaskRows, int(group->size()) - at),
            .shrunk = shrunk_.data(),
            .stride = stride_,
        });
      }
    }
  }
  return true;
}

const float* LoraProduct::expand(int first_panel, int end_panel, int thread) const {
  const int first = first_panel * kPanel / kStrip, end = end_panel * kPanel / kStrip;
  float* deltas = deltas_.data() + thread * deltas_each_;
  for (size_t at = 0; at < groups_.size(); ++at) {
    // After the last adapter, this thread most likely goes on to the next panels.
    const Strip& next = at + 1 < groups_.size() ? groups_[at + 1].update->strips[first] : groups_[0].update->strips[end];
    device_.kernels.expand({
        .strips = groups_[at].update->strips.data() + first,
        .strip_count = end - first,
        .shrunk = shrunk_.data(),
        .stride = stride_,
        .rows = groups_[at].rows->data(),
        .count = int(groups_[at].rows->size()),
        .deltas = deltas,
        .next = next.weights,
    });
  }
  return deltas;
}

}  // namespace foredraft
