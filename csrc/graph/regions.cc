#include "graph/regions.h"

namespace spmd {
namespace {

// "model.layers.3" for "model.layers.3.mlp", and nothing for a path with no number in it.
std::string_view LayerOf(std::string_view scope) {
  for (size_t start = 0; start < scope.size();) {
    const size_t end = std::min(scope.find('.', start), scope.size());
    if (end > start && scope.find_first_not_of("0123456789", start) >= end) {
      return scope.substr(0, end);
    }
    start = end + 1;
  }
  return {};
}

bool IsWithin(std::string_view scope, std::string_view outer) {
  return outer.empty() ||
         (scope.starts_with(outer) && (scope.size() == outer.size() || scope[outer.size()] == '.'));
}

std::string_view CommonScope(std::span<const Node> nodes) {
  std::string_view common = nodes[0].scope;
  for (const Node& node : nodes) {
    while (!IsWithin(node.scope, common)) {
      const size_t dot = common.rfind('.');
      common = common.substr(0, dot == common.npos ? 0 : dot);
    }
  }
  return common;
}

class CallNumbers {
 public:
  std::string NameFor(const std::string& path) {
    const int call = calls_[path]++;
    return call ? Cat(path, "#", call) : path;
  }

 private:
  std::unordered_map<std::string, int> calls_;
};

}  // namespace

std::vector<Region> FindLayers(std::span<const Node> nodes) {
  std::vector<Region> layers;
  CallNumbers numbers;
  std::string_view previous;
  for (int id = 0; id < std::ssize(nodes); ++id) {
    const std::string_view layer = LayerOf(nodes[id].scope);
    if (!layer.empty()) {
      if (layer != previous) layers.push_back({numbers.NameFor(std::string(layer)), id, id});
      layers.back().end = id + 1;
    }
    previous = layer;
  }
  return layers;
}

void NameRegions(std::span<const Node> nodes, std::span<const Region> layers,
                 std::span<Region> regions) {
  CallNumbers numbers;
  for (Region& region : regions) {
    const auto layer = std::ranges::lower_bound(layers, region.first, {}, &Region::first);
    if (layer != layers.end() && layer->first == region.first && layer->end == region.end) {
      region.name = layer->name;
      continue;
    }
    const std::string scope(CommonScope(nodes.subspan(region.first, region.end - region.first)));
    const auto is_in_scope = [&](int id) {
      return id >= 0 && id < std::ssize(nodes) && IsWithin(nodes[id].scope, scope);
    };
    const bool is_module = !scope.empty() && !is_in_scope(region.first - 1) &&
                           !is_in_scope(region.end) && LayerOf(scope) != scope;
    region.name =
        numbers.NameFor(is_module ? scope : Cat(scope, scope.empty() ? "" : ".", "checkpoint"));
  }
}

std::vector<int> RegionOfEachNode(const Graph& graph, std::span<const Region> regions) {
  std::vector<int> indices(graph.nodes().size(), kNone);
  for (int i = 0; i < std::ssize(regions); ++i) {
    std::fill(indices.begin() + regions[i].first, indices.begin() + regions[i].end, i);
  }
  return indices;
}

}  // namespace spmd
