#pragma once

#include <map>

#include "graph/blocks.h"

namespace spmd {

// What a plan says of its backward pass, beyond what follows from the forward one.
struct Training {
  std::vector<Block> recomputed;  // Their activations are made again, not kept.
  std::vector<int> kept;          // Parameters that stay gathered from forward to backward.
  // By node: the idle axes along which its gradients stay partial. For a node that is not listed,
  // they do if that leaves no more to reduce.
  std::map<int, AxisSet> pending;
  // By value: the layout in which the terms of its gradient are added up on their way back.
  std::map<int, Layout> meetings;
};

// A layout for every value of a graph and a strategy for every node. All else follows from these.
struct Plan {
  std::shared_ptr<const Graph> graph;
  MeshPtr mesh;
  std::vector<Layout> layouts;
  std::vector<Strategy> strategies;
  std::optional<Training> training;

  Spec spec(int value) const { return {graph->values()[value].type, layouts[value], mesh}; }
  ShardedOp sharded_op(int node) const { return {graph->nodes()[node].op, mesh, strategies[node]}; }
};

}  // namespace spmd
