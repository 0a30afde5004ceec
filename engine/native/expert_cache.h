// Keeps a share of a model's experts in one pool of equal slots, and loads the others from a file.
//
// Least recently used is the wrong expert to evict: layers come round in turn, so it is the one needed next, and a
// pool smaller than a step's experts never hits. We evict the expert whose next use is expected last, from how
// far off its layer is and how often it was used lately.
#pragma once

#include <condition_variable>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "buffer.h"
#include "expert_file.h"

namespace foredraft {

// Mirrors foredraft_engine.backends.interface.ExpertCounts.
struct ExpertCounts {
  int64_t hits = 0, misses = 0, prefetched = 0, bytes_moved = 0;
};

class ExpertCache {
 public:
  // One is computed while the other loads.
  static constexpr int kLeastSlots = 2;

  struct Settings {
    double share;
    double bytes_per_second;  // Of the file, or 0 for no limit.
    double deadline_seconds;  // For the next expert to arrive.
  };
  // Some experts of one layer, the most wanted first.
  struct Wanted {
    int layer = 0;
    std::span<const int> experts = {};
  };
  struct Resident {
    int expert;
    char* record;
  };

  static std::shared_ptr<ExpertCache> create(int descriptor, Settings settings);

  // While loading. Layers are added in the order in which they run.
  int add_layer();
  // Calls write(record) for the layer's next expert.
  template <typename Write>
  void add(int layer, size_t bytes, const Write& write) {
    bytes = (bytes + ExpertFile::kAlignment - 1) / ExpertFile::kAlignment * ExpertFile::kAlignment;
    staging_.reserve(bytes);
    write(staging_.data());
    add_staged(layer, bytes);
  }

  // One thread at a time calls these three.
  // Starts loading what a layer needs, and then what is guessed. Earlier wishes lapse.
  void begin(Wanted needed, Wanted guessed);
  // Returns a needed expert that was not taken yet. Without `wait`, only one that has arrived.
  std::optional<Resident> take(bool wait);
  // Gives back those taken.
  void release();

  // Any thread may call it.
  ExpertCounts counts() const;

 private:
  using Clock = std::chrono::steady_clock;
  enum class Want { none, guessed, needed };

  struct Entry {
    int layer, expert;
    size_t offset, bytes;
    char* slot = nullptr;
    size_t issued = 0;  // The bytes that were read, or are being read.
    int reads = 0;      // Under way.
    std::string failure = {};
    bool may_retry = false;  // Once in a step, since the read that failed may be a guess's or an earlier step's.
    Want want = Want::none;
    bool fetched_ahead = false;  // And not used since.
    float frequency = 0;         // The share of recent steps that used it.

    bool ready() const { return issued == bytes && reads == 0 && failure.empty(); }
    bool settled() const { return ready() || (!failure.empty() && !may_retry); }
    void retry_if_failed() {
      if (!failure.empty() && may_retry && !reads) failure.clear(), issued = 0, may_retry = false;
    }
  };
  // Recent averages that say whether guessing pays.
  struct Outlook {
    double right = 1;         // The chance that the first guess to be loaded is used.
    double idle_seconds = 0;  // From a layer's last load to the next layer's routing.
    double byte_seconds = 0;
  };

  ExpertCache(int descriptor, Settings settings) : settings_(settings), file_(descriptor, settings.bytes_per_second) {}
  void add_staged(int layer, size_t bytes);
  void start();
  void close();
  void learn();
  bool guessing_pays() const;
  double layers_until_used(const Entry& entry) const;
  bool find_slot(Entry& entry);
  void evict(Entry& entry);
  Entry* next_to_read();
  void read_piece(Entry& entry, std::unique_lock<std::mutex>& lock);
  void serve();

  const Settings settings_;
  ExpertFile file_;
  std::weak_ptr<ExpertCache> self_;
  Buffer<char> staging_, pool_;
  std::vector<std::vector<Entry>> layers_;

  mutable std::mutex mutex_;
  std::condition_variable work_, arrival_;
  bool closed_ = false;
  int layer_ = 0;
  std::vector<char*> free_slots_;
  std::vector<Entry*> resident_;  // Those with a slot, loaded or not.
  std::vector<Entry*> untaken_, taken_, guessed_;
  int missing_ = 0;  // Of the needed ones.
  int guess_reads_ = 0;
  Entry* first_guess_ = nullptr;
  size_t missing_bytes_ = 0;
  Clock::time_point began_, drained_;
  Outlook outlook_;
  ExpertCounts counts_;
};

}  // namespace foredraft
