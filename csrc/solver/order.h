// The order in which variables are eliminated.
//
// Fewest neighbours go first, or from three on the least work, and then the lowest pile of earlier
// steps. Equally good steps form a round, and all go before any that they make possible. That
// treats all layers alike; sweeping through them would make each depend on those before it.
#pragma once

#include <random>

#include "solver/problem.h"

namespace spmd {

struct EliminationOrder {
  std::vector<int> variables;
  bool holds_none = true;  // Whether it has all the free variables that have a choice.
};

// Where a step would visit over `most_work` entries, some variables are left out, to be held at
// their choices; `rng`, if given, varies which.
EliminationOrder ChooseOrder(const Problem& problem, std::span<const int> free, double most_work,
                             std::mt19937* rng);

}  // namespace spmd
