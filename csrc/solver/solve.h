#pragma once

#include "solver/budget.h"

namespace spmd {

// The cheapest assignment that fits, as far as the budget goes, and a bound on what any can cost.
Solution Solve(const Problem& problem, const Budget& budget);

}  // namespace spmd
