// The paths that `Executable.commit_states` takes.
#pragma once

#include "formats.h"

namespace foredraft {

// Returns each tree's path. `trees` have their nodes' parents.
inline std::vector<Words> read_paths(Words words, const std::vector<Words>& trees) {
  std::vector<Words> paths;
  int64_t at = 0;
  for (const Words parents : trees) {
    const Words path = paths.emplace_back(cut(words, at + 1, cut(words, at, 1)[0]));
    at += 1 + path.size();
    int before = -1;
    for (const int node : path) {
      require(0 <= node && node < int(parents.size()) && parents[node] == before, "a path leaves its tree");
      before = node;
    }
  }
  require(at == int64_t(words.size()), "there are more paths than trees to commit");
  return paths;
}

}  // namespace foredraft
