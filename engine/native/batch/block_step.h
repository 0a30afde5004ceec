// One pass of DFlash, which predicts a block of positions for each request.
#pragma once

#include "context.h"

namespace foredraft {

struct BlockShape {
  // A block's last `reach` rows predict a token each.
  int size, reach, mask_token, vocab_size;
};

class BlockStep {
 public:
  BlockStep(Contexts contexts, BlockShape shape) : contexts_(std::move(contexts)), shape_(shape) {}

  void lay_out(StepWriter& step) const {
    Integers tokens(shape_.size, shape_.mask_token);
    for (const ContextState* context : contexts_) {
      tokens[0] = context->nodes[0].token;
      replace_unknown(tokens, shape_.vocab_size);
      step.add(context->tables.with_blocks({tokens, {}, {}, context->covered, context->covered, shape_.reach, 0}));
    }
  }

  bool has_penalties() const {
    return std::any_of(contexts_.begin(), contexts_.end(), [](auto* one) { return one->sequence->has_penalties; });
  }

  // Only penalties read a path's tokens. None is chosen yet, so they get each output's `likeliest`.
  void sample(Words likeliest, int guesses, SamplingWriter& sampling) const {
    for (size_t at = 0; at < contexts_.size(); ++at) {
      const int first = int(at) * shape_.reach;
      for (int depth = 0; depth < depth_of(*contexts_[at]); ++depth) {
        sampling.add(*contexts_[at]->sequence, contexts_[at]->length, cut(likeliest, first, depth), first + depth, -1, guesses, {});
      }
    }
  }

  // For each output, the one parent that is known already: the anchor, and then the hint's tokens.
  Integers known_parents() const {
    Integers tokens;
    for (const ContextState* context : contexts_) {
      const size_t end = tokens.size() + shape_.reach;
      tokens.push_back(context->nodes[0].token);
      tokens.insert(tokens.end(), context->hint.begin(), context->hint.end());
      tokens.resize(end);
    }
    replace_unknown(tokens, shape_.vocab_size);
    return tokens;
  }

  void accept(const Samples& samples, int guesses) {
    require(samples.width >= 2 + 2 * guesses, "the samples lack their guesses");
    int row = 0;
    for (ContextState* context : contexts_) {
      BlockGuesses& block = context->block = {depth_of(*context), guesses};
      for (int depth = 0; depth < block.depth; ++depth) {
        const float* pairs = samples.row(row++) + 2;
        for (int rank = 0; rank < guesses; ++rank) {
          const float confidence = pairs[2 * rank + 1];
          block.scored.push_back(confidence > 0 ? Scored(int(pairs[2 * rank]), std::min(1.f, confidence)) : Scored(-1, 0));
        }
      }
    }
  }

  // After `accept`. For each output, `table` has lines of `width`: its candidates, their logits, and their
  // pair scores after the known parent and after each candidate of the output before.
  void accept_selector(std::span<const float> table, int width) {
    const size_t each = size_t(3 + width) * width;
    require(table.size() == contexts_.size() * shape_.reach * each, "the selector's table has another shape");
    for (size_t at = 0; at < contexts_.size(); ++at) {
      BlockGuesses& block = contexts_[at]->block;
      const BlockGuesses sampled = std::exchange(block, {block.depth, width});
      for (int depth = 0; depth < block.depth; ++depth) {
        const float* lines = table.data() + (at * shape_.reach + depth) * each;
        const auto guesses = std::span(sampled.scored).subspan(depth * sampled.width, sampled.width);
        for (const float token : std::span(lines, width)) {
          const auto found = std::find_if(guesses.begin(), guesses.end(), [&](Scored one) { return one.first == int(token); });
          block.scored.emplace_back(int(token), found == guesses.end() ? -INFINITY : std::log(found->second));
        }
        block.logits.insert(block.logits.end(), lines + width, lines + 2 * width);
        block.pairs.insert(block.pairs.end(), lines + 2 * width, lines + each);
      }
    }
  }

 private:
  int depth_of(const ContextState& context) const { return std::min(shape_.reach, context.max_depth); }

  const Contexts contexts_;
  const BlockShape shape_;
};

}  // namespace foredraft
