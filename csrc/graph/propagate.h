#pragma once

#include "graph/pins.h"
#include "graph/plan.h"

namespace spmd {

// Fills in the layout of every value that no pin names. Pins never change.
Plan Propagate(std::shared_ptr<const Graph> graph, MeshPtr mesh, Pinned pins);

}  // namespace spmd
