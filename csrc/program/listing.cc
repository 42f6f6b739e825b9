#include "program/listing.h"

#include "layout/text.h"

namespace spmd {
namespace {

std::string Slots(const SlotIds& slots) {
  std::vector<std::string> names;
  for (int slot : slots) names.push_back(slot == kNone ? "_" : Cat("%", slot));
  return Join(names);
}

std::string Line(const Plan& plan, const Program& program, const Instruction& instruction) {
  const std::string_view opcode = NameOf(instruction.opcode);
  const std::string padded = Cat(opcode, std::string(10 - opcode.size(), ' '));
  switch (instruction.opcode) {
    case Opcode::kReturn:
    case Opcode::kFree:
      return Cat(padded, Slots(instruction.reads));
    case Opcode::kCompute:
    case Opcode::kBackward:
      return Cat(padded, Slots(instruction.reads), " -> ", Slots(instruction.writes), "  ",
                 plan.graph->nodes()[instruction.node()].name);
    default:
      std::vector<std::string> tensors;
      for (int id : instruction.reads) {
        const Slot& slot = program.slots[id];
        const std::string& name = plan.graph->values()[slot.value].name;
        tensors.push_back(slot.is_gradient ? Cat("grad(", name, ")") : name);
      }
      return Cat(padded, Slots(instruction.reads), " -> ", Slots(instruction.writes), "  ",
                 NameOf(instruction.step), " ", Join(tensors), " over ",
                 FormatAxes(instruction.axes, *plan.mesh));
  }
}

}  // namespace

std::string Listing(const Plan& plan, const Program& program) {
  std::string text;
  const auto add_phase = [&](std::string_view title, const Instructions& phase) {
    text += title;
    for (const Instruction& instruction : phase)
      text += Cat("\n  ", Line(plan, program, instruction));
  };
  add_phase("forward:", program.forward);
  if (!program.backward.empty()) add_phase("\nbackward:", program.backward);
  return text;
}

}  // namespace spmd
