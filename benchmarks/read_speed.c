// Prints the machine's memory read speed in GB/s: 2 GiB in huge pages, on every core, with the best of
// several stream counts and prefetch distances.
// Build: cc -O2 -march=native -fopenmp read_speed.c
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef struct {
  uint64_t words[8];
} Line;
static const size_t kBytes = (size_t)2 << 30, kHugePage = 2 << 20;
static const int kPasses = 30;
static volatile uint64_t sink;

static double seconds_to_read(const Line* lines, int pattern) {
  const int streams = 1 << pattern / 2, lines_ahead = pattern % 2 * 64;
  const double started = omp_get_wtime();
#pragma omp parallel
  {
    const size_t each = kBytes / sizeof(Line) / omp_get_num_threads() / streams;
    const Line* own = lines + each * streams * omp_get_thread_num();
    uint64_t sum = 0;
    for (size_t at = 0; at < each; ++at) {
      for (int stream = 0; stream < streams; ++stream) {
        if (lines_ahead) __builtin_prefetch(own + stream * each + at + lines_ahead, 0, 2);
        // One word brings its whole line in, on any instruction set.
        sum += own[stream * each + at].words[0];
      }
    }
    sink += sum;
  }
  return omp_get_wtime() - started;
}

int main(void) {
  Line* lines = aligned_alloc(kHugePage, kBytes);
  if (!lines) return 1;
  madvise(lines, kBytes, MADV_HUGEPAGE);
  memset(lines, 1, kBytes);
  // Patterns take turns, and the winner is timed afresh, so that one lucky moment does not set the figure.
  double seconds[8] = {0};
  for (int pass = 0; pass < 3 * 8; ++pass) seconds[pass % 8] += seconds_to_read(lines, pass % 8);
  int best = 0;
  for (int pattern = 1; pattern < 8; ++pattern) best = seconds[pattern] < seconds[best] ? pattern : best;
  double total = 0;
  for (int pass = 0; pass < kPasses; ++pass) total += seconds_to_read(lines, best);
  printf("%.1f\n", kPasses * kBytes / total / 1e9);
}
