#pragma once

#include <variant>

#include "graph/buckets.h"

namespace spmd {

// A plan in the order that it runs. Instructions read and write slots, each of which holds one
// value in one layout. Slot i, for a value's id i, holds it in the plan's layout.
struct Program {
  // Reshards a value for an input of a node or, where `input` is -1, for a pin on its output.
  struct Move {
    int node, input, value;
    int from_slot, to_slot;
    int bucket = kNoBucket;
  };
  struct Run {
    int node;
    ValueIds input_slots, output_slots;
  };

  using Instruction = std::variant<Move, Run>;

  std::vector<Instruction> instructions;
  std::vector<Layout> slot_layouts;
};

// A value is resharded to each layout once, from the copy that is cheapest to start from.
Program Schedule(const Plan& plan);

int NodeOf(const Program::Instruction& instruction);
ValueIds Reads(const Program::Instruction& instruction);
ValueIds Writes(const Program::Instruction& instruction);

}  // namespace spmd
