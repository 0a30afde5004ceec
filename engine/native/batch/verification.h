// One step of a verifier, for the whole batch: its drafts, its rows, and the tokens that it commits.
#pragma once

#include <numeric>
#include <optional>

#include "request.h"
#include "selection.h"

namespace foredraft {

// Counts of draft tokens are [proposed_by, depth, verified or accepted]. Deeper ones share the last depth.
constexpr int kCountedDepths = 17;

enum Finish { kRunning, kStop, kLength };

// What the next step must know of this one.
struct Acceptance {
  py::list finished;
  // The requests that hold blocks for rejected drafts.
  py::list oversized;
  // Those that have reached an anchor, or whose step used more than their own recurrent state.
  py::list saving;
  Commit commit;
};

// What can wait until the next step has started.
struct Outcome {
  // For each request that gained anything: it, its tokens, how many were drafted and accepted, its Finish,
  // and the samples that hold the log probabilities of its tokens and of its prompt.
  py::list outputs;
  // The requests that filled a block while decoding.
  py::list filled;
  int tokens = 0, decoded_tokens = 0, model_tokens = 0, prompt_tokens = 0;
};

class Verification {
 public:
  // `rows` says how many pending tokens of each request to compute.
  Verification(const py::dict& rows, std::shared_ptr<Calibration> calibration, int vocab_size, int slot_limit)
      : calibration_(std::move(calibration)), vocab_size_(vocab_size), slot_limit_(slot_limit) {
    entries_.reserve(rows.size());
    for (const auto [handle, count] : rows) {
      auto& request = handle.cast<RequestState&>();
      request.place = entries_.size();
      Entry& entry = entries_.emplace_back(py::reinterpret_borrow<py::object>(handle), request, count.cast<int>());
      require(0 < entry.rows && entry.rows <= request.pending(), "only pending tokens can be computed");
      base_rows += entry.rows, decoding += entry.is_decoding;
      base_outputs += entry.to_score + entry.is_last;
      most_rows = std::max(most_rows, entry.rows);
      can_wait &= request.lead >= 0 || rows.size() == 1;
    }
  }

  // Returns those of the requests that can take a draft.
  py::list open_trees(const py::list& requests, int max_depth) {
    py::list opened;
    for (const py::handle handle : requests) {
      Entry* entry = find(handle);
      if (!entry || !entry->is_decoding || entry->request.room() < 2) continue;
      entry->tree.open(*entry->request.sequence, std::min(max_depth, entry->request.room() - 1));
      opened.append(handle);
    }
    return opened;
  }

  // `lengths` are those of the sequences when the drafts were asked for, if that was before this step.
  // Returns how many requests gained nodes.
  int merge(const py::list& requests, const Drafts& drafts, int source, const Integers& lengths) {
    int gained = 0;
    for (size_t at = 0; at < requests.size(); ++at) {
      const Draft draft = drafts[at];
      Entry* entry = draft.size() ? find(requests[at]) : nullptr;
      if (!entry || !entry->tree.is_open()) continue;
      const Words tokens = entry->request.sequence->tokens();
      const Words passed = lengths.empty() ? Words() : cut(tokens, lengths.at(at), int(tokens.size()) - lengths[at]);
      if (!entry->tree.merge(draft, passed, source, vocab_size_)) continue;
      entry->tree.rate(*calibration_);
      ++gained;
    }
    return gained;
  }

  // The tokens of up to `limit` nodes above `floor`, by their parents' paths. None if it can take no draft.
  py::object children_by_path(const py::handle& request, double floor, size_t limit) {
    Entry* entry = find(request);
    if (!entry || !entry->tree.is_open()) return py::none();
    const Integers ranked = entry->tree.ranked(floor);
    std::map<int, Integers> children;
    for (const int at : Words(ranked).first(std::min(limit, ranked.size()))) {
      children[entry->tree.nodes[at].parent].push_back(entry->tree.nodes[at].token);
    }
    py::dict by_path;
    for (const auto& [parent, tokens] : children) by_path[py::tuple(py::cast(entry->tree.path(parent)))] = tokens;
    return by_path;
  }

  void constrain(const py::handle& request, const py::handle& constraint, double floor, int limit) {
    Entry* entry = find(request);
    if (entry && entry->tree.is_open()) entry->tree.constrain(constraint, *calibration_, floor, limit);
  }

  // Remembers each tree's likeliest chain above `floor`, as the draft model's hint.
  void note_hints(double floor) {
    for (Entry& entry : entries_) {
      for (int at = entry.tree.is_open() ? 0 : -1; at >= 0;) {
        const auto& nodes = entry.tree.nodes;
        int best = -1;
        entry.tree.for_children(at, [&](int child, const Candidate& node) {
          if (node.prob > (best < 0 ? floor : nodes[best].prob)) best = child;
        });
        if (best >= 0) entry.hint.emplace_back(nodes[best].token, nodes[best].prob / nodes[at].prob);
        at = best;
      }
    }
  }

  // For each request that has one, the hint's tokens and their probabilities.
  py::dict hints() const {
    py::dict found;
    for (const Entry& entry : entries_) {
      if (entry.hint.empty()) continue;
      py::list tokens, probs;
      for (const auto& [token, prob] : entry.hint) tokens.append(token), probs.append(prob);
      found[entry.handle] = py::make_tuple(tokens, probs);
    }
    return found;
  }

  double unexpanded_prob(const py::list& requests, double floor) {
    double total = 0;
    for (const py::handle handle : requests) {
      if (Entry* entry = find(handle)) total += entry->tree.unexpanded_prob(floor);
    }
    return total;
  }

  // Ranks all nodes once, and chooses those that get rows. Without a `pace`, none is kept.
  // Returns the requests whose drafts need more blocks, each with its slots.
  py::list select(std::span<const double> min_accept_probs, int max_nodes, const std::optional<Pace>& pace) {
    py::list short_of_room;
    if (min_accept_probs.empty()) return short_of_room;
    std::vector<Share> shares;
    for (Entry& entry : entries_) {
      if (!entry.is_decoding) continue;
      Share& share = shares.emplace_back(Share{.lead = entry.request.lead});
      if (entry.tree.nodes.size() < 2) continue;
      entry.draft = entry.tree.ranked(min_accept_probs[0]);
      const int room = std::min(max_nodes, slot_limit_ - entry.request.stored() - 1);
      entry.draft.resize(std::min(int(entry.draft.size()), room));
      for (const int node : entry.draft) share.probs.push_back(entry.tree.nodes[node].prob);
    }
    const int rows = share_rows(shares, min_accept_probs, pace, base_rows);
    if (pace) slowdown_ = pace->slowdown(base_rows, keep_pace(shares, rows, *pace, base_rows));
    auto share = shares.begin();
    for (Entry& entry : entries_) {
      if (!entry.is_decoding) continue;
      entry.draft.resize(share++->count);
      const int slots = entry.request.stored() + 1 + int(entry.draft.size());
      if (!entry.draft.empty() && blocks_for(slots) > entry.request.tables.places()) {
        short_of_room.append(py::make_tuple(entry.handle, slots));
      }
    }
    return short_of_room;
  }

  // A draft is cut to the blocks that its request has. `constraints` holds Constraint.mask by request.
  void lay_out(const py::dict& constraints, StepWriter& step, SamplingWriter& sampling) {
    Integers tokens, parents;
    for (Entry& entry : entries_) {
      RequestState& request = entry.request;
      const Words known = request.sequence->tokens();
      const Words pending = known.subspan(request.computed, entry.rows);
      tokens.assign(pending.begin(), pending.end());
      parents.clear();
      if (!entry.draft.empty()) {
        const int room = std::max(0, request.tables.places() * kBlockSize - request.stored() - 1);
        entry.draft = entry.tree.place(Words(entry.draft).first(std::min(int(entry.draft.size()), room)));
        if (!entry.draft.empty()) parents.push_back(-1);
        for (const int node : entry.draft) {
          tokens.push_back(entry.tree.nodes[node].token);
          parents.push_back(1 + entry.tree.nodes[entry.tree.nodes[node].parent].row);
        }
      }
      entry.first_output = step.outputs();
      const int outputs = entry.to_score + entry.is_last + int(entry.draft.size());
      const Segment rows{tokens, parents, {}, request.stored(), request.computed, outputs, request.adapter};
      step.add(request.tables.with_blocks(rows));
      for (int at = 0; at < entry.to_score; ++at) {
        sampling.add_scored(known[request.scored + 1 + at], sampling.count(), request.prompt_logprobs);
      }
      if (entry.is_last) ask_for_samples(entry, constraints, sampling);
    }
  }

  Acceptance accept(const Samples& samples) {
    Acceptance acceptance;
    for (Entry& entry : entries_) commit(entry, samples, acceptance);
    return acceptance;
  }

  // Call it once, after `accept`. It also learns from the drafts' fate.
  Outcome report(std::span<int64_t> counts) {
    require(counts.size() == kSourceSets * kCountedDepths * 2, "the counts have the wrong shape");
    Outcome outcome;
    for (Entry& entry : entries_) report(entry, counts, outcome);
    return outcome;
  }

  int base_rows = 0, base_outputs = 0, decoding = 0, most_rows = 0;
  // A wait for drafts slows every request, so none may be behind its pace.
  bool can_wait = true;

 private:
  struct Entry {
    Entry(py::object object, RequestState& state, int count)
        : handle(std::move(object)), request(state), rows(count), is_last(count == state.pending()) {
      is_decoding = state.pending() == 1, computed = state.computed, length = state.sequence->length();
      if (state.is_scoring()) {
        to_score = std::max(0, std::min(state.computed + rows, state.sequence->length() - 1) - state.scored);
      }
    }

    py::object handle;
    RequestState& request;
    int rows;
    bool is_last, is_decoding;
    // Before the step.
    int computed, length;
    // The prompt tokens that its rows predict, and that await a score.
    int to_score = 0;
    int first_output = 0;
    CandidateTree tree;
    // The nodes that get rows: by rank, and once they are laid out, by row.
    Integers draft;
    std::vector<std::pair<int, double>> hint;
    // What the step gave it. Of the tokens gained, all but perhaps the last were the draft's rows in `accepted`.
    int gained = 0;
    Integers accepted;
    Finish finish = kRunning;
  };

  Entry* find(const py::handle& handle) {
    if (handle.is_none()) return nullptr;
    const size_t place = handle.cast<const RequestState&>().place;
    return place < entries_.size() && entries_[place].handle.is(handle) ? &entries_[place] : nullptr;
  }

  void ask_for_samples(const Entry& entry, const py::dict& constraints, SamplingWriter& sampling) const {
    Sequence& sequence = *entry.request.sequence;
    const bool constrained = !constraints.empty() && constraints.contains(entry.handle);
    Integers path;
    for (int row = -1; row < int(entry.draft.size()); ++row) {
      if (row >= 0) {
        // Rows are depth first, so the path to the parent is in place.
        const Candidate& node = entry.tree.nodes[entry.draft[row]];
        path.resize(node.depth);
        path.back() = node.token;
      }
      py::object mask;
      if (constrained) mask = mask_after(constraints[entry.handle], path);
      const std::string_view allowed = constrained ? std::string_view(py::bytes(mask)) : std::string_view();
      require(!constrained || !allowed.empty(), "a constrained row has no mask");
      sampling.add(sequence, sequence.length(), path, sampling.count(), entry.request.logprobs, 0, allowed);
    }
  }

  // Commits tokens one at a time, as plain decoding would, for as long as the draft foresaw them.
  void commit(Entry& entry, const Samples& samples, Acceptance& acceptance) {
    RequestState& request = entry.request;
    Sequence& sequence = *request.sequence;
    const bool has_state = request.tables.state_parts;
    bool at_anchor = false;
    if (entry.is_last && !request.room()) entry.finish = kLength;
    for (int at = 0; entry.is_last && !entry.finish;) {
      const int token = int(samples.row(sample_for(entry, entry.gained++))[0]);
      sequence.append(token);
      entry.finish = sequence.ends_with(token) ? kStop : request.room() ? kRunning : kLength;
      // A state cannot be cut back, so it stops before a token at which it may be saved.
      at_anchor = std::find(request.anchors.begin(), request.anchors.end(), token) != request.anchors.end();
      if (has_state && (at_anchor || entry.finish)) break;
      at = entry.draft.empty() ? -1 : entry.tree.find_child(at, token);
      if (at < 0 || entry.tree.nodes[at].row < 0) break;
      entry.accepted.push_back(entry.tree.nodes[at].row);
    }
    request.tables.keep(request.stored() + entry.rows, entry.accepted, acceptance.commit);
    if (has_state && !entry.draft.empty()) {
      Integers& paths = acceptance.commit.state_paths;
      paths.insert(paths.end(), {1 + int(entry.accepted.size()), 0});
      for (const int row : entry.accepted) paths.push_back(1 + row);
    }
    if (has_state && (at_anchor || request.tables.holds_other_states())) acceptance.saving.append(entry.handle);
    request.computed += entry.rows + int(entry.accepted.size()), request.scored += entry.to_score;
    if (entry.is_decoding) request.lead = next_lead(request.lead, entry.gained, slowdown_);
    if (request.tables.places() > blocks_for(request.slots_wanted(slot_limit_))) acceptance.oversized.append(entry.handle);
    if (entry.finish) acceptance.finished.append(entry.handle);
  }

  // The sample that gives the entry's token after so many accepted ones.
  static int sample_for(const Entry& entry, int accepted) {
    return entry.first_output + entry.to_score + (accepted ? 1 + entry.accepted[accepted - 1] : 0);
  }

  void report(Entry& entry, std::span<int64_t> counts, Outcome& outcome) {
    Sequence& sequence = *entry.request.sequence;
    const Words tokens = cut(sequence.tokens(), entry.length, entry.gained);
    const int accepted = int(entry.accepted.size());
    const auto count = [&](int row) {
      const Candidate& node = entry.tree.nodes[entry.draft[row]];
      return &counts[2 * (node.proposed_by * kCountedDepths + std::min(node.depth, kCountedDepths - 1))];
    };
    for (int row = 0; row < int(entry.draft.size()); ++row) ++count(row)[0];
    for (const int row : entry.accepted) ++count(row)[1];
    if (entry.tree.nodes.size() > 1) outcome.model_tokens += entry.tree.learn(tokens, *calibration_);
    outcome.tokens += entry.gained, outcome.decoded_tokens += entry.is_decoding * entry.gained;
    outcome.prompt_tokens += std::clamp(sequence.prompt_length - entry.computed, 0, entry.rows);
    if (entry.is_decoding && entry.computed % kBlockSize + 1 + accepted >= kBlockSize) outcome.filled.append(entry.handle);
    if (!entry.is_last && !entry.to_score) return;
    Integers token_rows, scored_rows(entry.to_score);
    for (int at = 0; entry.request.logprobs >= 0 && at < entry.gained; ++at) token_rows.push_back(sample_for(entry, at));
    std::iota(scored_rows.begin(), scored_rows.end(), entry.first_output);
    const auto listed = [](const Integers& rows) { return rows.empty() ? py::none() : py::cast(rows); };
    outcome.outputs.append(py::make_tuple(entry.handle, Integers(tokens.begin(), tokens.end()), entry.draft.size(),
                                          accepted, int(entry.finish), listed(token_rows), listed(scored_rows)));
  }

  std::shared_ptr<Calibration> calibration_;
  const int vocab_size_, slot_limit_;
  std::vector<Entry> entries_;
  double slowdown_ = 1;
};

}  // namespace foredraft
