// A request's state in a drafter that reads the target's hidden states.
#pragma once

#include "block_tables.h"
#include "guess_tree.h"

namespace foredraft {

// A token with the drafter's confidence in it.
using Scored = std::pair<int, float>;

// What a block predicts, by position. With DFlash2's selector, a score is noisy and not yet normalised.
struct BlockGuesses {
  int depth = 0, width = 0;
  std::vector<Scored> scored;  // [position, width]
  // The selector's. Both are [position, width], and `pairs` is [position, 1 + width, width].
  std::vector<float> logits, pairs;
};

// foredraft_drafter's Context extends it. The first `covered` slots hold keys and values that were made from
// hidden states, and a draft may overwrite the others.
struct ContextState : GuessTree {
  ContextState(std::shared_ptr<Sequence> of, BlockTables blocks) : GuessTree(std::move(of)), tables(std::move(blocks)) {}

  // Roots an empty tree at the sequence's last token.
  void begin(int depth, Integers tokens, std::vector<double> probs) {
    length = sequence->length(), max_depth = depth, block.depth = 0;
    clear();
    set_hint(hint = std::move(tokens), hint_probs = std::move(probs));
  }

  // Keeps the latest `most` tokens of the sequence and of its bias that are not `listed`.
  void find_rare_tokens(std::span<const bool> listed, size_t most) {
    const auto note = [&](int token) {
      if (size_t(token) >= listed.size() || listed[token]) return;
      std::erase(rare_tokens, token);
      rare_tokens.push_back(token);
      if (rare_tokens.size() > most) rare_tokens.erase(rare_tokens.begin());
    };
    const Words tokens = sequence->tokens();
    for (const int token : tokens.subspan(std::min(searched_, tokens.size()))) note(token);
    if (!std::exchange(searched_, tokens.size())) {
      for (const int token : Words(sequence->bias).first(sequence->bias.size() / 2)) note(token);
    }
  }

  BlockTables tables;
  int covered = 0;
  Integers hint, rare_tokens;
  std::vector<double> hint_probs;
  BlockGuesses block;
  // For each stored node of EAGLE-3's tree, its row among all that the batch's draft has computed.
  Integers rows;

 private:
  size_t searched_ = 0;
};

using Contexts = std::vector<ContextState*>;

// Ids come from another process.
inline void replace_unknown(Integers& tokens, int vocab_size) {
  std::replace_if(tokens.begin(), tokens.end(), [&](int token) { return token < 0 || token >= vocab_size; }, 0);
}

// Covers so many more tokens of a context. The row for a hidden state has the token that follows it.
inline void lay_out_context(ContextState& context, int count, int vocab_size, StepWriter& step) {
  const Words following = cut(context.sequence->tokens(), context.covered + 1, count);
  Integers tokens(following.begin(), following.end());
  replace_unknown(tokens, vocab_size);
  step.add(context.tables.with_blocks({tokens, {}, {}, context.covered, context.covered, 0, 0}));
  context.covered += count;
}

}  // namespace foredraft
