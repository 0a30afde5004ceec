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

// Copies between slots of the KV cache, which close up the nodes that are kept of a tree.
struct SlotMoves {
  Integers sources, targets, window_sources, window_targets;
};

struct BlockTables {
  // The places that the full group has blocks for. A model without one lacks none.
  int full_places() const { return has_full ? int(read_blocks(full).size()) : INT32_MAX; }
  // The places up to which every group has blocks.
  int places() const { return parts ? std::min(full_places(), int(read_blocks(window).size()) / parts) : full_places(); }
  // The first place that the window's rows from slot `start` on can read.
  int window_start(int start) const { return std::max(0, start / kBlockSize - span); }

  bool holds_passed_blocks(int start) const {
    return parts && window_start(start) && cut(read_blocks(window), window_start(start) * parts - 1, 1)[0] >= 0;
  }

  Segment with_blocks(Segment one) const {
    one.pages = read_blocks(full);
    if (!parts) return one;
    one.window_start = window_start(one.start);
    const int count = blocks_for(one.start + one.nodes()) - one.window_start;
    one.window_pages = cut(read_blocks(window), one.window_start * parts, count * parts);
    return one;
  }

  // Moves the given nodes of a tree that begins at slot `start` to its first slots.
  void keep(int start, const Integers& nodes, SlotMoves& moves) const {
    for (int at = 0; at < int(nodes.size()); ++at) {
      if (nodes[at] == at) continue;
      const int source = start + nodes[at], target = start + at;
      require(blocks_for(source + 1) <= places(), "a stored node has no block");
      if (has_full) {
        const Words blocks = read_blocks(full);
        moves.sources.push_back(cache_slot(blocks, source)), moves.targets.push_back(cache_slot(blocks, target));
      }
      for (int part = 0; part < parts; ++part) {
        moves.window_sources.push_back(window_slot(source, part));
        moves.window_targets.push_back(window_slot(target, part));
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
};

}  // namespace foredraft
