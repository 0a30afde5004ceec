#include "expert_cache.h"

#include <algorithm>
#include <cmath>
#include <system_error>
#include <thread>

#include "formats.h"

namespace foredraft {
namespace {

// Several reads under way hide a disk's latency.
constexpr int kLoaders = 4;
constexpr size_t kPieceBytes = 1 << 20;
// A wrong guess delays the experts that are needed by its reads under way, so those are few and small.
constexpr int kGuessReads = 2;
constexpr size_t kGuessPieceBytes = 256 << 10;

template <typename Number>
void follow(Number& average, double sample) {
  constexpr double kRecentSamples = 16;
  average += Number((sample - average) / kRecentSamples);
}

double seconds(auto duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace

// Loaders share in the cache and are never joined, so that a disk that hangs cannot hang its closing.
std::shared_ptr<ExpertCache> ExpertCache::create(int descriptor, Settings settings) {
  require(0 <= settings.share && settings.share <= 1, "the share of experts must be between 0 and 1");
  const std::shared_ptr<ExpertCache> owner(new ExpertCache(descriptor, settings));
  owner->self_ = owner;
  return {owner.get(), [owner](ExpertCache* cache) { cache->close(); }};
}

void ExpertCache::close() {
  std::lock_guard lock(mutex_);
  closed_ = true;
  work_.notify_all();
}

int ExpertCache::add_layer() {
  require(!pool_.size(), "the expert cache is in use already");
  layers_.emplace_back();
  return int(layers_.size()) - 1;
}

void ExpertCache::add_staged(int layer, size_t bytes) {
  require(!pool_.size(), "the expert cache is in use already");
  layers_[layer].push_back({layer, int(layers_[layer].size()), file_.append(staging_.data(), bytes), bytes});
}

void ExpertCache::start() {
  size_t experts = 0, slot_bytes = 0;
  for (const auto& layer : layers_) {
    for (const Entry& entry : layer) ++experts, slot_bytes = std::max(slot_bytes, entry.bytes);
  }
  const size_t slots = std::max<size_t>(kLeastSlots, std::lround(settings_.share * experts));
  staging_ = {}, pool_ = Buffer<char>(slots * slot_bytes);
  for (size_t slot = slots; slot > 0; --slot) free_slots_.push_back(pool_.data() + (slot - 1) * slot_bytes);
  resident_.reserve(slots);
  for (int loader = 0; loader < kLoaders; ++loader) std::thread([self = self_.lock()] { self->serve(); }).detach();
}

void ExpertCache::learn() {
  for (Entry& entry : layers_[layer_]) follow(entry.frequency, entry.want == Want::needed);
  if (!first_guess_) return;
  follow(outlook_.right, first_guess_->want == Want::needed);
  follow(outlook_.idle_seconds, seconds(began_ - drained_));
}

// A right guess gains the time for which the file would have been idle.
bool ExpertCache::guessing_pays() const {
  const double delay = kGuessReads * kGuessPieceBytes * outlook_.byte_seconds;
  return outlook_.right * outlook_.idle_seconds >= (1 - outlook_.right) * delay;
}

void ExpertCache::begin(Wanted needed, Wanted guessed) {
  std::lock_guard lock(mutex_);
  if (!pool_.size()) start();
  for (auto* entries : {&untaken_, &taken_, &guessed_}) {
    for (Entry* entry : *entries) entry->want = Want::none;
    entries->clear();
  }
  layer_ = needed.layer, began_ = Clock::now(), missing_ = 0, missing_bytes_ = 0;
  for (const int expert : needed.experts) {
    Entry& entry = *untaken_.emplace_back(&layers_[layer_][expert]);
    entry.want = Want::needed, entry.may_retry = true;
    entry.retry_if_failed();
    ++(entry.ready() ? counts_.hits : counts_.misses);
    counts_.prefetched += std::exchange(entry.fetched_ahead, false) && entry.ready();
    missing_ += !entry.ready(), missing_bytes_ += entry.bytes - entry.issued;
  }
  learn();
  // What is partly loaded holds a slot already, so it must not wait behind one that finds none.
  std::ranges::stable_partition(untaken_, [](const Entry* entry) { return entry->slot; });

  drained_ = began_, first_guess_ = nullptr;
  for (const int expert : guessed.experts) {
    Entry& entry = layers_[guessed.layer][expert];
    if (entry.want != Want::none) continue;
    entry.want = Want::guessed, guessed_.push_back(&entry);
    if (!first_guess_ && !entry.ready()) first_guess_ = &entry;
  }
  if (missing_ || first_guess_) work_.notify_one();
}

std::optional<ExpertCache::Resident> ExpertCache::take(bool wait) {
  std::unique_lock lock(mutex_);
  auto found = untaken_.end();
  const auto arrived = [&] {
    found = std::ranges::find_if(untaken_, [](const Entry* entry) { return entry->settled(); });
    return found != untaken_.end();
  };
  if (!wait && !arrived()) return std::nullopt;
  if (!arrival_.wait_for(lock, std::chrono::duration<double>(settings_.deadline_seconds), arrived)) {
    throw std::runtime_error("cannot read the expert cache's file: no expert arrived in time");
  }
  Entry* entry = *found;
  if (!entry->ready()) throw std::runtime_error("cannot read the expert cache's file: " + entry->failure);
  untaken_.erase(found), taken_.push_back(entry);
  return Resident{entry->expert, entry->slot};
}

void ExpertCache::release() {
  std::lock_guard lock(mutex_);
  for (Entry* entry : taken_) entry->want = Want::none;
  taken_.clear();
  if (std::ranges::any_of(missing_ ? untaken_ : guessed_, [](const Entry* entry) { return !entry->slot; })) {
    work_.notify_one();
  }
}

ExpertCounts ExpertCache::counts() const {
  std::lock_guard lock(mutex_);
  return counts_;
}

double ExpertCache::layers_until_used(const Entry& entry) const {
  // What is left of a wrong guess goes first.
  if (!entry.ready() && entry.want == Want::none) return INFINITY;
  if (entry.want == Want::guessed) return -1;
  const int layers = int(layers_.size()), distance = (entry.layer - layer_ - 1 + layers) % layers;
  return distance + layers * (1 / std::max(double(entry.frequency), 1e-6) - 1);
}

void ExpertCache::evict(Entry& entry) {
  free_slots_.push_back(entry.slot);
  std::erase(resident_, &entry);
  entry.slot = nullptr, entry.issued = 0, entry.fetched_ahead = false;
  entry.failure.clear();
}

bool ExpertCache::find_slot(Entry& entry) {
  if (entry.slot) return true;
  if (free_slots_.empty()) {
    Entry* victim = nullptr;
    double latest = -INFINITY;
    for (Entry* other : resident_) {
      if (other->want >= entry.want || other->reads) continue;
      if (const double until = layers_until_used(*other); until > latest) victim = other, latest = until;
    }
    if (!victim) return false;
    evict(*victim);
  }
  entry.slot = free_slots_.back();
  free_slots_.pop_back(), resident_.push_back(&entry);
  return true;
}

// Guesses get only the time in which nothing is missing.
ExpertCache::Entry* ExpertCache::next_to_read() {
  if (!missing_ && (guess_reads_ == kGuessReads || !guessing_pays())) return nullptr;
  for (Entry* entry : missing_ ? untaken_ : guessed_) {
    if (entry->issued < entry->bytes && entry->failure.empty()) return find_slot(*entry) ? entry : nullptr;
  }
  return nullptr;
}

void ExpertCache::read_piece(Entry& entry, std::unique_lock<std::mutex>& lock) {
  const bool guess = entry.want == Want::guessed;
  const size_t first = entry.issued, left = entry.bytes - first, most = guess ? kGuessPieceBytes : kPieceBytes;
  // A last few pages are not worth a read of their own.
  const size_t bytes = left < most + most / 4 ? left : most;
  entry.issued += bytes, ++entry.reads, guess_reads_ += guess;
  entry.fetched_ahead = guess;
  if (next_to_read()) work_.notify_one();

  lock.unlock();
  std::string failure;
  try {
    file_.read(entry.offset + first, bytes, entry.slot + first);
  } catch (const std::system_error& error) {
    failure = error.what();
  }
  lock.lock();

  --entry.reads, guess_reads_ -= guess;
  if (failure.empty()) {
    counts_.bytes_moved += bytes;
  } else {
    entry.failure = failure;
  }
  entry.retry_if_failed();
  if (entry.want != Want::needed || !entry.settled()) return;
  if (entry.ready() && --missing_ == 0) {
    drained_ = Clock::now();
    if (missing_bytes_ >= kGuessPieceBytes) follow(outlook_.byte_seconds, seconds(drained_ - began_) / missing_bytes_);
  }
  arrival_.notify_one();
}

void ExpertCache::serve() {
  std::unique_lock lock(mutex_);
  while (!closed_) {
    if (Entry* entry = next_to_read()) {
      read_piece(*entry, lock);
    } else {
      work_.wait(lock);
    }
  }
}

}  // namespace foredraft
