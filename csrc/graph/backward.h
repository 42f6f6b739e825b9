// The backward pass of a plan, derived from the signatures.
//
// A gradient is laid out as its value is where that is cut, and is replicated where that is
// partial. Where the value is replicated, the gradient is partial if the ranks did different work
// with it, and replicated if they did the same. A gradient is just another tensor, so no move of
// the forward pass is undone: each gradient goes straight to the layout that is needed next.
#pragma once

#include <map>

#include "graph/program.h"

namespace spmd {

// Gradient slots hold one value's gradient in one layout. Writing to one adds to it.
struct BackwardProgram {
  static constexpr int kNone = -1;

  // Empties a slot into another. `is_last` marks a move into a source's finished gradient.
  struct Move {
    int node, value;
    int from_slot, to_slot;
    bool is_last;
  };
  // Repeats the forward move that gathered a parameter, which was not kept.
  struct Regather {
    int node;
    Program::Move move;
  };
  struct Run {
    int node;
    ValueIds input_slots, output_slots;  // kNone where there is no gradient.
  };

  std::vector<std::variant<Move, Regather, Run>> instructions;
  std::vector<Layout> slot_layouts;  // Slot 0 is the loss's gradient, where backward starts.
  std::map<int, int> gradients;      // The slot of each source that gets one.
  std::vector<int> dropped_slots;    // Forward slots that hold a gathered parameter.
  int loss = kNone;
};

// Starts from the output named "loss", or the only output.
BackwardProgram Differentiate(const Plan& plan, const Program& forward);

std::vector<Collective> ListCollectives(const Plan& plan, const Program& forward,
                                        const BackwardProgram& backward);

}  // namespace spmd
