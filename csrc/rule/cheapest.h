#pragma once

#include <span>

#include "rule/strategy.h"

namespace spmd {

// The layout that an output is known to be needed in, along some axes.
struct LayoutConstraint {
  Layout layout;
  AxisSet axes;
};

// What the choice of a strategy has to respect.
struct Constraints {
  std::span<const Layout* const> inputs;
  std::span<const LayoutConstraint> outputs = {};  // One for each output, or none.
  // The axes that may take a cut which no operand has, and whether that cut may be uneven.
  AxisSet free_axes = AxisSet::First(kMaxMeshAxes);
  bool may_cut_unevenly = true;
  bool is_differentiated = false;  // So gradients must pass through the strategy.
  // The axes over which weights are cut only to be stored, and the inputs that are such weights.
  AxisSet storage_axes = {};
  SmallVector<int, 2> stored_inputs = {};
};

// If the inputs' layouts are legal as they are, they stay, unless that would block gradients or let
// a weight's storage cut spread to activations. Otherwise the result is the strategy that sends the
// fewest bytes, where a pending reduction counts as an all-reduce and no cut is added that leaves
// ranks idle. If no output is constrained, it takes over the cuts of the unread inputs.
Strategy Cheapest(const Signature& sig, const Mesh& mesh, const Constraints& constraints);

// A strategy made of the operands' own cuts. The largest operand chooses first, one that leaves
// ranks idle last, and an unread one not at all. It needs no search, and is the cheapest one unless
// they conflict. `outputs` may be empty.
Strategy Merge(const Signature& sig, const Mesh& mesh, std::span<const Layout* const> inputs,
               std::span<const Layout* const> outputs);

// Takes over the cuts of unread inputs where they cost nothing, as `zeros_like` does.
void FollowUnread(const Signature& sig, const Mesh& mesh, std::span<const Layout* const> inputs,
                  Strategy& strategy);

}  // namespace spmd
