// Prints the machine's memory read speed in GB/s: the best of several stream counts and prefetch
// distances, over 2 GiB in huge pages, on every core.
// Build: cc -O2 -march=native -fopenmp read_speed.c
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef uint64_t Line __attribute__((vector_size(64)));
static const size_t kBytes = (size_t)2 << 30, kHugePage = 2 << 20;
static volatile uint64_t sink;

static double seconds_to_read(const Line* lines, int streams, int lines_ahead) {
  const double started = omp_get_wtime();
#pragma omp parallel
  {
    const size_t each = kBytes / sizeof(Line) / omp_get_num_threads() / streams;
    const Line* own = lines + each * streams * omp_get_thread_num();
    Line sum = {0};
    for (size_t at = 0; at < each; ++at) {
      for (int stream = 0; stream < streams; ++stream) {
        if (lines_ahead) __builtin_prefetch(own + stream * each + at + lines_ahead, 0, 2);
        sum += own[stream * each + at];
      }
    }
    for (int lane = 0; lane < 8; ++lane) sink += sum[lane];
  }
  return omp_get_wtime() - started;
}

int main(void) {
  Line* lines = aligned_alloc(kHugePage, kBytes);
  if (!lines) return 1;
  madvise(lines, kBytes, MADV_HUGEPAGE);
  memset(lines, 1, kBytes);
  double best = 0;
  for (int streams = 1; streams <= 8; streams *= 2) {
    for (int lines_ahead = 0; lines_ahead <= 64; lines_ahead += 32) {
      double seconds = 0;
      for (int pass = 0; pass < 3; ++pass) seconds += seconds_to_read(lines, streams, lines_ahead);
      if (3 * kBytes / seconds > best) best = 3 * kBytes / seconds;
    }
  }
  printf("%.1f\n", best / 1e9);
}
