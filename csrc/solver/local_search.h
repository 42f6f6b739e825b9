// The search for problems that are too wide to minimise whole.
//
// Message passing gives a lower bound and a start. Elimination then improves the assignment with a
// few variables held, different ones each time, while the prices on memory follow its usage.
// Whatever fits is mixed into the best assignment so far.
#pragma once

#include "solver/budget.h"

namespace spmd {

Solution SearchLocally(const Problem& problem, const Budget& budget);

}  // namespace spmd
