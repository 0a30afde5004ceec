// A sequence's blocks in each cache group, read in place from foredraft_kv's BlockTable.
#pragma once

#include "sequence.h"

namespace foredraft {

// The words of an `array("i")`. They are valid until Python runs again.
inline Words read_blocks(const py::object& array) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_SIMPLE)) throw py::error_already_set();
  const Words blocks(static_cast<const int32_t*>(buffer.buf), buffer.len / sizeof(int32_t));
  PyBuffer_Release(&buffer);
  return blocks;
}

// What makes the kept nodes of a step's trees part of their sequences.
struct Commit {
  bool is_empty() const { return sources.empty() && window_sources.empty() && state_paths.empty(); }

  // Copies between slots, in each group. No slot is a source after it has been a target.
  Integers sources, targets, window_sources, window_targets;
  // As `Executable.commit_states` takes them.
  Integers state_paths;
};

struct BlockTables {
  // The places that the full group has blocks for. A model without one lacks none.
  int full_places() const { return has_full ? int(read_blocks(full).size()) : INT32_MAX; }
  // The places up to which every group has blocks.
  int places() const {
    if (state_parts && int(read_blocks(states).size()) < 2 * state_parts) return 0;
    return parts ? std::min(full_places(), int(read_blocks(window).size()) / parts) : full_places();
  }
  // The first place that the window's rows from slot `start` on can read.
  int window_start(int start) const { return std::max(0, start / kBlockSize - span); }

  bool holds_passed_blocks(int start) const {
    return parts && window_start(start) && cut(read_blocks(window), window_start(start) * parts - 1, 1)[0] >= 0;
  }

  // Whether a step reads or writes a state besides the sequence's own.
  bool holds_other_states() const {
    const Words words = read_blocks(states);
    return int(words.size()) != 2 * state_parts || words[0] != words[state_parts];
  }

  Segment with_blocks(Segment one) const {
    one.pages = read_blocks(full);
    if (state_parts) one.states = read_blocks(states);
    if (!parts) return one;
    one.window_start = window_start(one.start);
    const int count = blocks_for(one.start + one.nodes()) - one.window_start;
    one.window_pages = cut(read_blocks(window), one.window_start * parts, count * parts);
    return one;
  }

  // Moves the given nodes of a tree that begins at slot `start` to its first slots.
  void keep(int start, const Integers& nodes, Commit& commit) const {
    for (int at = 0; at < int(nodes.size()); ++at) {
      if (nodes[at] == at) continue;
      const int source = start + nodes[at], target = start + at;
      require(blocks_for(source + 1) <= places(), "a stored node has no block");
      if (has_full) {
        const Words blocks = read_blocks(full);
        commit.sources.push_back(cache_slot(blocks, source)), commit.targets.push_back(cache_slot(blocks, target));
      }
      for (int part = 0; part < parts; ++part) {
        commit.window_sources.push_back(window_slot(source, part));
        commit.window_targets.push_back(window_slot(target, part));
      }
    }
  }

  int window_slot(int at, int part) const {
    return read_blocks(window)[at / kBlockSize * parts + part] * kBlockSize + at % kBlockSize;
  }

  py::object full = py::bytes();
  bool has_full = true;
  // `[place, part]` from the sequence's start, with -1 for those given back. No parts means no window group.
  py::object window = py::bytes();
  int span = 0, parts = 0;
  // `Segment.states` for the next step, once there is a target. No parts means no recurrent layers.
  py::object states = py::bytes();
  int state_parts = 0;
};

}  // namespace foredraft
