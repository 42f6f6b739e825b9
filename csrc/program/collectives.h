#pragma once

#include "graph/plan.h"

namespace spmd {

// Each tensor's collectives with their reasons, before bucketing, in the order that they are
// needed.
std::vector<Collective> ListCollectives(const Plan& plan);

}  // namespace spmd
