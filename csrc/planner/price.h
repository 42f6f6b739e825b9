// The cost model's prices for an op or a collective on its own, outside any plan.
#pragma once

#include "planner/cost.h"
#include "rule/inference.h"

namespace spmd {

// Its compute, the collectives inside it, and the reshards of its inputs.
Seconds Price(const Inference& inference, CostModel& costs);

// One of unknown size is priced as if it were empty.
double Price(const Collective& collective, CostModel& costs);

}  // namespace spmd
