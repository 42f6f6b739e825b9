// The backward pass of a plan, derived from the signatures.
//
// A gradient is laid out as its value is where that is cut, and is replicated where that is
// partial. Where the value is replicated, the gradient is partial if the ranks did different work
// with it, and replicated if they did the same. A gradient is just another tensor, so no move of
// the forward pass is undone: each gradient goes straight to the layout that is needed next.
#pragma once

#include "graph/dataflow.h"
#include "graph/program.h"

namespace spmd {

// Gradient slots hold one value's gradient in one layout. Writing to one adds to it.
struct BackwardProgram {
  static constexpr int kNone = -1;

  // Empties a slot into another.
  struct Move {
    int node, value;
    int from_slot, to_slot;
    int bucket = kNoBucket;
  };
  // Gathers a parameter into a forward slot again.
  struct Regather {
    int node, value, slot;
    int bucket;
  };
  // Repeats these forward instructions, to make a block's activations again.
  struct Replay {
    std::vector<int> instructions;
  };
  struct Run {
    int node;
    ValueIds input_slots, output_slots;  // kNone where there is no gradient.
  };

  std::vector<std::variant<Move, Regather, Replay, Run>> instructions;
  std::vector<Layout> slot_layouts;  // Slot 0 is the loss's gradient, where backward starts.
  std::map<int, int> gradients;      // The slot of each source that gets one.
  // For each forward slot that is regathered, or is a view of one that is: that slot.
  std::map<int, int> dropped;
};

BackwardProgram Differentiate(const Plan& plan, const Dataflow& flow, const Program& forward);

}  // namespace spmd
