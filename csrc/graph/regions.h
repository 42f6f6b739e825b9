// The regions that follow from the nodes' scopes.
#pragma once

#include "graph/graph.h"

namespace spmd {

// A second call of "layers.3" is named "layers.3#1".
std::vector<Region> FindLayers(std::span<const Node> nodes);

// Names each region after the layer or module that it is, or else after the one that it lies in, as
// in "layers.3.checkpoint".
void NameRegions(std::span<const Node> nodes, std::span<const Region> layers,
                 std::span<Region> regions);

// For each node, the index of its region among `regions`, or kNone.
std::vector<int> RegionOfEachNode(const Graph& graph, std::span<const Region> regions);

}  // namespace spmd
