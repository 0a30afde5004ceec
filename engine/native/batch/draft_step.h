// One step of a draft model, for all its requests: which nodes it expands, and their rows.
#pragma once

#include <numeric>
#include <set>
#include <unordered_map>

#include "block_tables.h"
#include "guess_tree.h"

namespace foredraft {

// A request's part of a draft model's persistent batch. foredraft_drafter's Session extends it. The cache
// holds `computed` committed tokens, then the tree's stored nodes. A model with recurrent state has no use
// for those: a step sends the nodes that it needs again, and its state follows committed tokens alone.
struct SessionState : GuessTree {
  SessionState(std::shared_ptr<Sequence> of, BlockTables blocks, int context)
      : GuessTree(std::move(of)), tables(std::move(blocks)), context_length(context) {}

  // The committed tokens before the root that have no KV yet.
  int uncomputed() const { return length - 1 - computed; }
  int slots() const { return length - 1 + int(stored.size()); }
  // The nodes above this depth fit the model's context.
  int reach() const { return fetching ? 0 : context_length - length + 1; }
  // Room for the draft being verified, its bonus token, and the draft after that.
  int depth_ahead() const { return 2 * max_depth + 1; }

  // The verifier will use only the part below its step's outcome, so unlikely paths matter, and weak leaves do not.
  void write_ahead(const Budget& budget, DraftsWriter& drafts) {
    walk(budget, depth_ahead(), kMinPathProb / 5);
    write(drafts, 0.05);
  }

  BlockTables tables;
  const int context_length;
  int computed = 0;
  // Set while its prefix is fetched from Redis or a peer. Prefill waits for that.
  bool fetching = false;
};

// Moves each root to its sequence's last token. Returns the sessions that filled a block, or hold one too
// many, or none.
inline py::list follow_sequences(const py::list& sessions, Commit& commit) {
  py::list changed;
  for (const py::handle handle : sessions) {
    auto& session = handle.cast<SessionState&>();
    const int places = session.tables.places(), before = session.computed;
    if (session.length < session.sequence->length()) {
      const auto [kept, committed] = session.advance();
      if (!session.tables.state_parts) session.tables.keep(before, kept, commit), session.computed += committed;
    }
    const bool filled = before / kBlockSize < session.computed / kBlockSize;
    if (filled || !places || places > blocks_for(session.slots() + 1)) changed.append(handle);
  }
  return changed;
}

class DraftStep {
 public:
  using Sessions = std::vector<SessionState*>;

  // The nodes that would add to the drafts that a verifier waits for. Their gains are expected tokens.
  void offer_for_draft(const Sessions& sessions, const Budget& budget) {
    const double threshold = walk_trees(sessions, budget);
    for (SessionState* session : sessions) {
      // A hint gives a node children before it is expanded, and one step can expand them all.
      std::vector<bool> offered(session->nodes.size());
      for (const int at : session->walked) {
        const Guess& node = session->nodes[at];
        const double gain = node.prob * budget.hit_rate - threshold;
        if (gain <= 0) break;
        if (at && !offered[node.parent] && !session->nodes[node.parent].is_expanded()) continue;
        if (!session->can_expand(at, std::min(session->max_depth, session->reach()))) continue;
        offered[at] = true;
        offers_.push_back({session, at, node.prob, gain * kGainDiscount * (1 - session->hint_coverage(at))});
      }
    }
  }

  // The nodes that the draft after the verifier's running step may need. Their gains are the chances of that.
  // The step's *outcome* is its first token that is not being verified, which is the next draft's root.
  void offer_ahead(const Sessions& sessions, const Budget& budget) {
    struct Reached {
      int node;
      // The probability of the outcome that leads here is zero for the nodes being verified.
      double prob, outcome;
    };
    std::vector<Reached> reached;
    const double min_prob = std::max(kMinExpandProb, budget.min_accept_probs.empty() ? 1 : budget.min_accept_probs[0]);
    for (SessionState* session : sessions) {
      if (session->stored.size() >= kMaxDraftNodes) continue;
      reached.assign(1, {0, 1, session->nodes[0].verifying ? 0.0 : 1.0});
      for (size_t at = 0; at < reached.size(); ++at) {
        const Reached parent = reached[at];
        if (!session->nodes[parent.node].is_expanded()) {
          if (!session->can_expand(parent.node, std::min(session->depth_ahead(), session->reach()))) continue;
          const double chance = parent.outcome ? parent.outcome : parent.prob;
          offers_.push_back({session, parent.node, chance, chance});
        }
        session->for_child_probs(parent.node, budget, [&](int child, double child_prob) {
          const double prob = parent.prob * child_prob;
          if (prob < (parent.outcome ? min_prob * parent.outcome : kMinOutcomeProb)) return;
          reached.push_back({child, prob, parent.outcome || session->nodes[child].verifying ? parent.outcome : prob});
        });
      }
    }
  }

  void offer_root(SessionState* session) { offers_.push_back({session, 0, 1, 0}); }

  // Returns the gains of the `most` likeliest offers. The sort is stable, so parents stay ahead.
  std::vector<double> rank(size_t most) {
    std::stable_sort(offers_.begin(), offers_.end(), [](const Offer& a, const Offer& b) { return a.prob > b.prob; });
    std::vector<double> gains(std::min(most, offers_.size()));
    for (size_t at = 0; at < gains.size(); ++at) gains[at] = offers_[at].gain;
    return gains;
  }

  // Takes the first offers, after up to `prefill_tokens` of the prefill that they need. Returns the sessions
  // that need more blocks, each with the slot at which its rows end.
  std::vector<std::pair<SessionState*, int>> take(size_t count, int prefill_tokens) {
    std::unordered_map<SessionState*, size_t> places;
    for (const Offer& offer : std::span(offers_).first(std::min(count, offers_.size()))) {
      const auto [place, is_new] = places.emplace(offer.session, parts_.size());
      if (is_new) parts_.push_back({offer.session});
      parts_[place->second].nodes.push_back(offer.node);
    }
    std::stable_sort(parts_.begin(), parts_.end(),
                     [](const Part& a, const Part& b) { return a.session->uncomputed() < b.session->uncomputed(); });
    std::vector<std::pair<SessionState*, int>> short_of_room;
    for (Part& part : parts_) {
      prefill_tokens -= part.prefill = std::min(part.session->uncomputed(), prefill_tokens);
      if (part.prefill < part.session->uncomputed() || part.writes_state()) part.nodes.clear();
      std::erase_if(part.nodes, [&](int node) { return part.session->nodes[node].is_expanded(); });
      if (!part.is_empty() && !part.fits()) short_of_room.emplace_back(part.session, part.end());
    }
    return short_of_room;
  }

  // Leaves out the rows that still lack blocks. Returns the sessions whose rows write a recurrent state as
  // they run, and so must not be interrupted, each with the slot at which its rows end.
  std::vector<std::pair<SessionState*, int>> cut_to_fit() {
    std::vector<std::pair<SessionState*, int>> chains;
    for (Part& part : parts_) {
      part.cut_to_fit();
      if (part.writes_state()) chains.emplace_back(part.session, part.session->computed + part.prefill);
    }
    std::erase_if(parts_, [](const Part& part) { return part.is_empty(); });
    return chains;
  }

  void lay_out(int vocab_size, int guesses, StepWriter& step, SamplingWriter& sampling) {
    Integers tokens, parents;
    for (const Part& part : parts_) {
      const auto& [session, nodes, prefill] = part;
      const int start = std::exchange(session->computed, session->computed + prefill);
      const Words pending = session->sequence->tokens().subspan(start, prefill);
      tokens.assign(pending.begin(), pending.end());
      parents.resize(part.writes_state() ? 0 : prefill);
      std::iota(parents.begin(), parents.end(), -1);
      const bool has_state = session->tables.state_parts;
      // The nodes that precede the new ones in the segment, and then those.
      Integers sent = has_state ? part.stored_ancestors() : session->stored;
      for (const int node : has_state ? Words(sent) : Words()) tokens.push_back(session->nodes[node].token);
      for (const int node : nodes) {
        session->store(node);
        sent.push_back(node), tokens.push_back(session->nodes[node].token);
        sampling.add(*session->sequence, session->length, session->path(node), sampling.count(), -1, guesses, {});
      }
      // A target with a larger, padded vocabulary can produce ids that this model lacks.
      std::replace_if(tokens.begin(), tokens.end(), [&](int token) { return token < 0 || token >= vocab_size; }, 0);
      Integers rows(session->nodes.size());
      for (const int node : sent) {
        rows[node] = int(parents.size());
        parents.push_back(node ? rows[session->nodes[node].parent] : prefill - 1);
      }
      if (has_state && !parents.empty()) {
        confirmed.state_paths.push_back(prefill);
        for (int row = 0; row < prefill; ++row) confirmed.state_paths.push_back(row);
      }
      step.add(session->tables.with_blocks({tokens, parents, {}, start, start, int(nodes.size()), 0}));
      prefilled += prefill;
    }
  }

  // Undoes `lay_out`, for a step that was interrupted.
  void undo() {
    for (const auto& [session, nodes, prefill] : parts_) {
      session->computed -= prefill;
      for (const int node : nodes) session->nodes[node].cache_index = -1, session->stored.pop_back();
    }
  }

  // Returns the sessions that have read committed tokens.
  Sessions accept(const Samples& samples, int guesses) {
    require(!samples.rows || samples.width >= 2 + 2 * guesses, "the samples lack their guesses");
    Sessions read;
    int row = 0;
    for (const auto& [session, nodes, prefill] : parts_) {
      for (const int node : nodes) {
        const float* pairs = samples.row(row++) + 2;
        for (int rank = 0; rank < guesses && pairs[2 * rank + 1] > 0; ++rank) {
          session->add_guess(node, int(pairs[2 * rank]), std::min(1.f, pairs[2 * rank + 1]), rank == 0);
        }
      }
      if (prefill) read.push_back(session);
    }
    return read;
  }

  int prefilled = 0;
  // Advances recurrent states by the committed tokens that the step's trees begin with.
  Commit confirmed;

 private:
  // With recurrent state, a longer prefill is a chain without any nodes.
  static constexpr int kMostPrefillInTree = 32;
  // An unsure model spreads a node's probability over children too weak to verify.
  static constexpr double kGainDiscount = 2.0 / 3;
  // The next draft is assumed to expand the nodes that are at least this likely, given its root.
  static constexpr double kMinExpandProb = 0.2;
  static constexpr double kMinOutcomeProb = 0.01;

  struct Offer {
    SessionState* session;
    int node;
    double prob, gain;
  };

  struct Part {
    bool is_empty() const { return !prefill && nodes.empty(); }
    bool writes_state() const { return session->tables.state_parts && prefill > kMostPrefillInTree; }
    int end() const { return session->computed + prefill + int(session->stored.size() + nodes.size()); }
    // A prefill is begun only if the full group has room for all of it.
    bool can_finish() const { return blocks_for(session->slots()) <= session->tables.full_places(); }
    bool fits() const { return can_finish() && blocks_for(end()) <= session->tables.places(); }

    void cut_to_fit() {
      if (fits()) return;
      nodes.clear();
      const int room = session->tables.places() * kBlockSize - session->computed;
      prefill = can_finish() ? std::clamp(room, 0, prefill) : 0;
    }

    // Those of the new nodes, parents first.
    Integers stored_ancestors() const {
      std::set<int> found;
      for (int node : nodes) {
        while ((node = session->nodes[node].parent) >= 0) {
          if (session->nodes[node].is_expanded() && !found.insert(node).second) break;
        }
      }
      return {found.begin(), found.end()};
    }

    SessionState* session;
    Integers nodes;
    int prefill = 0;
  };

  std::vector<Offer> offers_;
  std::vector<Part> parts_;
};

}  // namespace foredraft
