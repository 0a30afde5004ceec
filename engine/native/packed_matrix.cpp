#include "packed_matrix.h"

#include <algorithm>

namespace foredraft {

MatmulTask PackedMatrix::task(int first_panel, int end_panel) const {
  const auto from = [&](auto part, size_t each_panel) {
    return part.empty() ? nullptr : part.data() + first_panel * each_panel;
  };
  return {
      .format = format,
      .activation = activation,
      .weights = panel(first_panel),
      .scales = from(scales_, groups * kPanel),
      .zeros = from(zeros_, zero_words(groups) * kPanel),
      .exponents = from(exponents_, exponent_words(groups) * kPanel),
      .bias = from(bias_, kPanel),
      .group = group,
      .groups = groups,
      .span = span,
      .strays = strays_.data(),
      .first_strays = from(first_strays_, 1),
      .panels = end_panel - first_panel,
      .depth = depth,
  };
}

// Calls work(part, its offset in a record), and returns the record's size.
template <typename Self, typename Work>
size_t PackedMatrix::for_each_part(Self& self, const Work& work) {
  constexpr size_t kLine = 64;
  size_t offset = 0;
  const auto visit = [&](auto&... parts) {
    ((work(parts, offset), offset += (parts.size_bytes() + kLine - 1) / kLine * kLine), ...);
  };
  visit(self.words_, self.scales_, self.zeros_, self.exponents_, self.bias_, self.first_strays_, self.strays_);
  return offset;
}

size_t PackedMatrix::record_bytes() const {
  return for_each_part(*this, [](auto, size_t) {});
}

void PackedMatrix::write_record(char* record) const {
  for_each_part(*this, [&](auto part, size_t offset) {
    std::copy_n(reinterpret_cast<const char*>(part.data()), part.size_bytes(), record + offset);
  });
}

PackedMatrix PackedMatrix::in_record(char* record) const {
  PackedMatrix moved = *this;
  for_each_part(moved, [&]<typename Item>(std::span<Item>& part, size_t offset) {
    part = {reinterpret_cast<Item*>(record + offset), part.size()};
  });
  return moved;
}

PanelSplit::PanelSplit(const PackedMatrix& matrix, int threads)
    : panels(matrix.panels),
      tasks(std::min(panels, round_up(count_tiles(panels, task_panels(matrix.format)), threads))) {}

}  // namespace foredraft
