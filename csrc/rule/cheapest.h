#pragma once

#include <span>

#include "rule/strategy.h"

namespace spmd {

// The layout that an output is known to be needed in, along some axes.
struct Want {
  Layout layout;
  AxisSet axes;
};

struct Situation {
  std::span<const Layout* const> inputs;
  std::span<const Want> outputs = {};  // One for each output, or none.
  // The axes that may take a cut which no operand has, and whether that cut may be uneven.
  AxisSet free_axes = AxisSet::First(kMaxMeshAxes);
  bool may_cut_unevenly = true;
};

// Inputs that are legal as they stand never move. Otherwise the result is the strategy that sends
// the fewest bytes, counting a pending reduction as an all-reduce.
Strategy Cheapest(const Signature& sig, const Mesh& mesh, const Situation& situation);

// A strategy made of the operands' own cuts, the largest operand choosing first. It needs no
// search, and is the cheapest one unless they conflict. `outputs` may be empty.
Strategy Merge(const Signature& sig, const Mesh& mesh, std::span<const Layout* const> inputs,
               std::span<const Layout* const> outputs);

}  // namespace spmd
