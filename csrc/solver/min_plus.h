#pragma once

#include <cstddef>

namespace spmd {

// The columns of a row that are read. Those outside it are impossible.
struct ColumnRange {
  int first, end;
  friend bool operator==(const ColumnRange&, const ColumnRange&) = default;
};

// out[j] = the least of a[k] + b[k][j] over k, capped at kImpossible. `b` is [inner, columns].
void MinPlusRow(const double* a, const double* b, const ColumnRange* ranges, int inner, int columns,
                double* out);

}  // namespace spmd
