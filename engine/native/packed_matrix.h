// A weight matrix as the kernels read it. It does not own its parts.
#pragma once

#include <span>

#include "kernels/kernels.h"

namespace foredraft {

class PackedMatrix {
 public:
  const uint32_t* panel(int index) const { return words_.data() + index * panel_words; }
  // Fills in what a task knows of the weights.
  MatmulTask task(int first_panel, int end_panel) const;

  // A record holds all the parts in a row, each from the start of a cache line.
  size_t record_bytes() const;
  void write_record(char* record) const;
  // This matrix as it lies in a record. It reads none of its own parts, which need no longer exist.
  PackedMatrix in_record(char* record) const;

  Format format;
  int outputs, inputs, depth, panels;
  // See MatmulTask.
  int group, groups, span;
  size_t panel_words;
  Activation activation = Activation::silu;

 protected:
  std::span<uint32_t> words_, zeros_, exponents_;
  std::span<float> scales_, bias_;
  std::span<size_t> first_strays_;
  std::span<Stray> strays_;

 private:
  template <typename Self, typename Work>
  static size_t for_each_part(Self& self, const Work& work);
};

// Splits a matrix's panels evenly over a whole number of tasks for each thread.
struct PanelSplit {
  PanelSplit(const PackedMatrix& matrix, int threads);
  int first_panel(int task) const { return share_start(panels, tasks, task); }
  int first_panel_of(int thread, int threads) const { return first_panel(share_start(tasks, threads, thread)); }

  int panels, tasks;
};

}  // namespace foredraft
