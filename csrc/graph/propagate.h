#pragma once

#include "graph/dataflow.h"
#include "graph/pins.h"
#include "graph/plan.h"

namespace spmd {

// Fills in the layout of every value that no pin names. Pins never change. Gradients can pass
// wherever `flow` has them.
Plan Propagate(std::shared_ptr<const Graph> graph, const Dataflow& flow, MeshPtr mesh, Pinned pins);

}  // namespace spmd
