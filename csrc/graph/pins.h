#pragma once

#include <optional>

#include "graph/graph.h"

namespace spmd {

// A layout for the tensors that a key names: exactly, or else as a glob.
struct Pin {
  std::string key;
  Layout layout;
};

// The names that a key matches. Fails, with the near names, if there are none.
std::vector<const Name*> Matches(const Graph& graph, const std::string& key);

// The pinned layout of each value, if it has one.
using Pinned = std::vector<std::optional<Layout>>;

// An exact name beats a glob. Keys of equal standing that disagree, a key that matches nothing and
// a layout that does not fit are errors. A pin on a retired name is only a hint: it goes to the
// stand-in if it fits, and if no other pin names that.
Pinned ResolvePins(const Graph& graph, const Mesh& mesh, const std::vector<Pin>& pins);

}  // namespace spmd
