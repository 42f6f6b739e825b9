#pragma once

#include "graph/pins.h"
#include "graph/plan.h"

namespace spmd {

// Fills in the layout of every value that no pin names. Pins never change. Gradients can pass
// wherever `flow` has them, and the regions that the model asks to recompute are recomputed.
// The nodes in `chosen` take those strategies.
Plan Propagate(GraphPtr graph, std::shared_ptr<const Dataflow> flow, MeshPtr mesh, Pinned pins,
               const std::map<int, Strategy>& chosen = {});

}  // namespace spmd
