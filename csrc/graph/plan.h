#pragma once

#include "graph/graph.h"

namespace spmd {

// A layout for every value of a graph and a strategy for every node. All else follows from these.
struct Plan {
  std::shared_ptr<const Graph> graph;
  MeshPtr mesh;
  std::vector<Layout> layouts;
  std::vector<Strategy> strategies;

  Spec spec(int value) const { return {graph->values()[value].type, layouts[value], mesh}; }
  ShardedOp sharded_op(int node) const { return {graph->nodes()[node].op, mesh, strategies[node]}; }
};

}  // namespace spmd
