// A request's part of the persistent batch. foredraft_verifier's Request extends it.
#pragma once

#include "block_tables.h"

namespace foredraft {

struct RequestState {
  int pending() const { return sequence->length() - computed; }
  int stored() const { return computed - evicted; }
  int room() const { return max_tokens - (sequence->length() - sequence->prompt_length); }
  bool is_scoring() const { return prompt_logprobs >= 0 && scored < sequence->prompt_length - 1; }
  // For its committed tokens, up to the next compaction.
  int slots_wanted(int slot_limit) const { return std::min(sequence->length() - evicted, slot_limit); }

  std::shared_ptr<Sequence> sequence;
  int max_tokens;
  // Negative for none.
  int logprobs, prompt_logprobs;
  BlockTables tables;
  // The tokens before which a recurrent state may be saved while it decodes.
  Integers anchors;
  int computed = 0, evicted = 0, scored = 0, adapter = 0;
  // The tokens by which it is ahead of the slowest pace that speculation may hold it to.
  double lead = 2;
  // Its place in the latest step that it took part in.
  size_t place = 0;
};

// Returns the requests that must take blocks, give some back or be compacted before a step, and those with
// several pending tokens.
inline std::pair<py::list, py::list> survey(const py::list& requests, int slot_limit) {
  py::list short_of_room, prefilling;
  for (const py::handle handle : requests) {
    const auto& request = handle.cast<const RequestState&>();
    const bool lacks_blocks = blocks_for(request.slots_wanted(slot_limit)) > request.tables.places();
    if (request.stored() == slot_limit || lacks_blocks || request.tables.holds_passed_blocks(request.stored())) {
      short_of_room.append(handle);
    }
    if (request.pending() > 1) prefilling.append(handle);
  }
  return {short_of_room, prefilling};
}

}  // namespace foredraft
