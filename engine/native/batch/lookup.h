// N-gram lookup: finds a sequence's last tokens earlier in it, or in outputs of the same cache scope.
#pragma once

#include <bit>
#include <deque>
#include <unordered_map>

#include "drafts.h"

namespace foredraft {

class Lookup {
 public:
  // Indexes a part of each sequence, so that a long prompt is ready by the time that it has been read.
  void prefetch(int64_t id, const std::shared_ptr<Sequence>& sequence) { session(id, sequence).index(tokens_left_); }

  // The tokens that may be indexed are renewed once a step.
  void start_step() { tokens_left_ = kIndexedPerStep; }

  void propose(int64_t id, const std::shared_ptr<Sequence>& sequence, int max_depth, DraftsWriter& drafts) {
    Session& own = session(id, sequence);
    own.index(tokens_left_);
    if (const Words tokens = sequence->tokens(); tokens.size() >= 3) {
      // The longest match wins, then the most recent.
      Match best;
      search_own(own, tokens, best);
      search_outputs(own, tokens, best);
      // A match that reaches the end of the sequence is a repetition, so it is continued.
      const int count = best.repeats ? max_depth : std::min(max_depth, int(best.following.size()));
      for (int at = 0; at < count; ++at) {
        const float length = float(best.length + at);
        drafts.add(best.following[at % best.following.size()], at - 1, length / (length + kHalfProbMatch));
      }
    }
    drafts.end_draft();
  }

  void release(int64_t id) {
    const auto found = sessions_.find(id);
    if (found == sessions_.end()) return;
    remember(found->second);
    sessions_.erase(found);
  }

 private:
  static constexpr int kMaxMatch = 64;
  // Only the latest occurrences are compared, so that repetitive text costs no more than any other.
  static constexpr int kMaxOccurrences = 16, kMaxProbes = 4 * kMaxOccurrences;
  // A match of this length is taken to continue half of the time, until the verifier has calibrated it.
  static constexpr float kHalfProbMatch = 3;
  static constexpr int kHistoryTokens = 100'000, kHistoryBuckets = 1 << 17;
  // About a tenth of a millisecond. Each sequence may also index what one step can add to it.
  static constexpr int kIndexedPerStep = 16'384, kAlwaysIndexed = 128;

  struct Match {
    void consider(Words tokens, Words source, int position, int least, int& occurrences) {
      const int limit = std::min({kMaxMatch, position, int(tokens.size())});
      int found = 0;
      while (found < limit && tokens[tokens.size() - 1 - found] == source[position - 1 - found]) ++found;
      if (found < least) return;
      ++occurrences;
      if (found > length) length = found, following = source.subspan(position), repeats = source.data() == tokens.data();
    }

    int length = 0;
    Words following;
    bool repeats = false;
  };

  static uint64_t hash(uint64_t seed, Words tokens) {
    for (const int token : tokens) seed = (seed + uint32_t(token) + 1) * 0x9E3779B97F4A7C15, seed ^= seed >> 32;
    return seed;
  }

  // Chains of the positions that follow pairs with the same hash, the latest first. 0 ends a chain.
  struct Session {
    int& latest(Words pair) { return buckets[hash(0, pair) & (buckets.size() - 1)]; }

    void index(int& tokens_left) {
      const Words tokens = sequence->tokens();
      const int first = int(earlier.size()), end = std::min(int(tokens.size()), first + kAlwaysIndexed + tokens_left);
      for (int at = first; at < end; ++at) earlier.push_back(std::exchange(latest(tokens.subspan(at - 2, 2)), at));
      tokens_left -= std::max(0, end - first - kAlwaysIndexed);
    }

    std::shared_ptr<Sequence> sequence;
    uint64_t scope_hash;
    Integers buckets, earlier{0, 0};
  };

  struct Output {
    std::string scope;
    Integers tokens;
  };

  // A position in an output, which is named by how many came before it.
  struct Place {
    int64_t output = -1;
    int position = 0;
  };

  Session& session(int64_t id, const std::shared_ptr<Sequence>& sequence) {
    Session& found = sessions_[id];
    if (found.sequence != sequence) {
      const size_t buckets = std::bit_ceil(size_t(sequence->length()) + 2048);
      found = {sequence, std::hash<std::string>()(sequence->scope), Integers(buckets)};
    }
    return found;
  }

  static void search_own(Session& own, Words tokens, Match& best) {
    int occurrences = 0, at = own.latest(tokens.last(2));
    for (int probes = 0; at && probes < kMaxProbes && occurrences < kMaxOccurrences; ++probes, at = own.earlier[at]) {
      best.consider(tokens, tokens, at, 2, occurrences);
    }
  }

  void search_outputs(const Session& own, Words tokens, Match& best) {
    int occurrences = 0;
    Place at = latest(own, tokens.last(3));
    for (int probes = 0; at.output >= forgotten_ && probes < kMaxProbes && occurrences < kMaxOccurrences; ++probes) {
      const auto& [output, earlier] = outputs_[at.output - forgotten_];
      if (output.scope == own.sequence->scope) best.consider(tokens, output.tokens, at.position, 3, occurrences);
      at = earlier[at.position];
    }
  }

  Place& latest(const Session& own, Words triple) { return buckets_[hash(own.scope_hash, triple) % kHistoryBuckets]; }

  void remember(const Session& own) {
    const Words tokens = own.sequence->tokens().subspan(std::min(own.sequence->prompt_length, own.sequence->length()));
    if (tokens.size() <= 3 || tokens.size() > kHistoryTokens) return;
    const int64_t number = forgotten_ + int64_t(outputs_.size());
    std::vector<Place> earlier(tokens.size());
    for (int at = 3; at < int(tokens.size()); ++at) {
      earlier[at] = std::exchange(latest(own, tokens.subspan(at - 3, 3)), {number, at});
    }
    outputs_.emplace_back(Output{own.sequence->scope, Integers(tokens.begin(), tokens.end())}, std::move(earlier));
    for (remembered_ += int(tokens.size()); remembered_ > kHistoryTokens; ++forgotten_) {
      remembered_ -= int(outputs_.front().first.tokens.size());
      outputs_.pop_front();
    }
  }

  std::unordered_map<int64_t, Session> sessions_;
  int tokens_left_ = kIndexedPerStep;
  // Recent outputs, the oldest first, in chains like a session's, by scope and triple.
  std::deque<std::pair<Output, std::vector<Place>>> outputs_;
  std::vector<Place> buckets_ = std::vector<Place>(kHistoryBuckets);
  int64_t forgotten_ = 0;
  int remembered_ = 0;
};

}  // namespace foredraft
