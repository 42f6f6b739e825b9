#pragma once

#include "solver/problem.h"

namespace spmd {

struct LinearOptimum {
  Table x;
  Table duals;  // One for each row.
};

// Maximises x[0] subject to x >= 0 and, for each row, row[:-1] . x <= row[-1]. The program must be
// small and bounded, and no right-hand side may be negative.
LinearOptimum MaximizeFirst(std::vector<Table> rows);

}  // namespace spmd
