#pragma once

#include "graph/graph.h"

namespace spmd {

// The consecutive nodes [first, end) whose names share a prefix that ends in a number, such as
// "model.layers.3".
struct Block {
  std::string name;
  int first, end;
};

std::vector<Block> FindBlocks(const Graph& graph);

// For each node, the index of its block among `blocks`, or -1.
std::vector<int> BlockOfEachNode(const Graph& graph, const std::vector<Block>& blocks);

}  // namespace spmd
