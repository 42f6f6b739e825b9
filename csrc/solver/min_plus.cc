// The solver's inner loop, in a file of its own so that it alone is compiled for vectors.
#include "solver/min_plus.h"

#include <algorithm>

#include "solver/problem.h"

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define SPMD_VECTORIZED [[gnu::target_clones("avx2", "default")]]
#else
#define SPMD_VECTORIZED
#endif

namespace spmd {

SPMD_VECTORIZED void MinPlusRow(const double* a, const double* __restrict b,
                                const ColumnRange* ranges, int inner, int columns,
                                double* __restrict out) {
  std::fill_n(out, columns, kImpossible);
  for (int k = 0; k < inner; ++k) {
    if (a[k] >= kImpossible) continue;
    // Two rows at a time halve the reads and writes of `out`.
    const bool is_pair = k + 1 < inner && a[k + 1] < kImpossible && ranges[k + 1] == ranges[k];
    const int other = k + is_pair;
    const double x = a[k], y = a[other];
    const double *first = b + size_t(k) * columns, *second = b + size_t(other) * columns;
    for (int j = ranges[k].first, end = ranges[k].end; j < end; ++j) {
      const double p = x + first[j], q = y + second[j], least = p < q ? p : q;
      out[j] = least < out[j] ? least : out[j];
    }
    k = other;
  }
}

}  // namespace spmd
