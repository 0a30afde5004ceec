// One pass of a drafter such as EAGLE-3, which adds a level to the trees of all its requests.
#pragma once

#include <unordered_map>

#include "context.h"

namespace foredraft {

// A node takes its parent's hidden state, so it can be expanded only a pass later. A tree's root takes the slot
// of the last token covered, and its other nodes the next.
class LevelStep {
 public:
  void offer_roots(const Contexts& contexts) {
    for (ContextState* context : contexts) context->rows.clear(), offers_.push_back({context, 0, 1});
  }

  // Offers up to `width` nodes of each tree. Their gains are expected tokens.
  void offer(const Contexts& contexts, const Budget& budget, int width) {
    const double threshold = walk_trees(contexts, budget);
    for (ContextState* context : contexts) {
      int left = width;
      for (const int at : context->walked) {
        const Guess& node = context->nodes[at];
        const double gain = node.prob * budget.hit_rate - threshold;
        if (gain <= 0 || !left) break;
        if (!at || !context->nodes[node.parent].is_expanded() || !context->can_expand(at, context->max_depth)) continue;
        offers_.push_back({context, at, gain * (1 - context->hint_coverage(at))}), --left;
      }
    }
  }

  // Returns the `most` highest gains.
  std::vector<double> rank(size_t most) {
    std::stable_sort(offers_.begin(), offers_.end(), [](const Offer& a, const Offer& b) { return a.gain > b.gain; });
    std::vector<double> gains(std::min(most, offers_.size()));
    for (size_t at = 0; at < gains.size(); ++at) gains[at] = offers_[at].gain;
    return gains;
  }

  // Takes the first `count` offers, as the draft's rows from `first_row` on.
  void lay_out(size_t count, int first_row, int vocab_size, int guesses, StepWriter& step, SamplingWriter& sampling) {
    offers_.resize(std::min(count, offers_.size()));
    std::unordered_map<ContextState*, size_t> places;
    for (const Offer& offer : offers_) places.emplace(offer.context, places.size());
    std::stable_sort(offers_.begin(), offers_.end(),
                     [&](const Offer& a, const Offer& b) { return places[a.context] < places[b.context]; });
    Integers tokens, parents;
    for (size_t row = 0; row < offers_.size(); ++row) {
      ContextState& context = *offers_[row].context;
      const auto parent_of = [&](int node) { return node ? context.nodes[context.nodes[node].parent].cache_index : -1; };
      const int node = offers_[row].node;
      if (node) parent_rows.push_back(context.rows[parent_of(node)]);
      context.store(node), context.rows.push_back(first_row + int(row));
      tokens.push_back(context.nodes[node].token);
      sampling.add(*context.sequence, context.length, context.path(node), int(row), -1, guesses, {});
      if (row + 1 < offers_.size() && offers_[row + 1].context == &context) continue;
      replace_unknown(tokens, vocab_size);
      for (const int stored : context.stored) parents.push_back(parent_of(stored));
      const int start = context.covered - 1;
      step.add(context.tables.with_blocks({tokens, parents, {}, start, start, int(tokens.size()), 0}));
      tokens.clear(), parents.clear();
    }
  }

  // Of each row.
  Contexts contexts() const {
    Contexts found;
    for (const Offer& offer : offers_) found.push_back(offer.context);
    return found;
  }

  void accept(const Samples& samples, int guesses) {
    require(samples.width >= 2 + 2 * guesses, "the samples lack their guesses");
    for (size_t row = 0; row < offers_.size(); ++row) {
      const float* pairs = samples.row(int(row)) + 2;
      for (int rank = 0; rank < guesses && pairs[2 * rank + 1] > 0; ++rank) {
        offers_[row].context->add_guess(offers_[row].node, int(pairs[2 * rank]), std::min(1.f, pairs[2 * rank + 1]), !rank);
      }
    }
  }

  // For each row of a later level, the row whose hidden state it takes.
  Integers parent_rows;

 private:
  struct Offer {
    ContextState* context;
    int node;
    double gain;
  };

  std::vector<Offer> offers_;
};

}  // namespace foredraft
