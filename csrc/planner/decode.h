#pragma once

#include "planner/formulation.h"

namespace spmd {

// From the solver's choices back to a plan.
Plan Decode(const Formulation& formulation, const Assignment& numbers);

}  // namespace spmd
