#include "graph/blocks.h"

namespace spmd {
namespace {

std::string_view NumberedPrefix(std::string_view name) {
  for (size_t start = 0, dot; (dot = name.find('.', start)) != name.npos; start = dot + 1) {
    if (dot > start && name.find_first_not_of("0123456789", start) == dot) {
      return name.substr(0, dot);
    }
  }
  return {};
}

}  // namespace

std::vector<Block> FindBlocks(const Graph& graph) {
  std::vector<Block> blocks;
  std::unordered_map<std::string_view, int> calls;  // A module may be called several times.
  std::string_view previous;
  for (int id = 0; id < std::ssize(graph.nodes()); ++id) {
    const std::string_view prefix = NumberedPrefix(graph.nodes()[id].name);
    if (!prefix.empty() && prefix != previous) {
      const int call = calls[prefix]++;
      blocks.push_back({call ? Cat(prefix, "#", call) : std::string(prefix), id, id});
    }
    if (!prefix.empty()) blocks.back().end = id + 1;
    previous = prefix;
  }
  return blocks;
}

std::vector<int> BlockOfEachNode(const Graph& graph, const std::vector<Block>& blocks) {
  std::vector<int> indices(graph.nodes().size(), -1);
  for (int i = 0; i < std::ssize(blocks); ++i) {
    std::fill(indices.begin() + blocks[i].first, indices.begin() + blocks[i].end, i);
  }
  return indices;
}

}  // namespace spmd
