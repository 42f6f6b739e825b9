#include "program/program.h"

#include "layout/reshard.h"

namespace spmd {
namespace {

SlotIds WithoutGaps(const SlotIds& slots) {
  SlotIds present;
  for (int slot : slots) {
    if (slot != kNone) present.push_back(slot);
  }
  return present;
}

}  // namespace

std::string_view NameOf(Opcode opcode) {
  constexpr std::string_view kNames[] = {"compute", "backward", "reshard", "start",
                                         "wait",    "return",   "free"};
  return kNames[static_cast<int>(opcode)];
}

SlotIds Instruction::Uses() const {
  if (opcode == Opcode::kWait) return {};
  SlotIds used = WithoutGaps(reads);
  used.append(regathered);
  return used;
}

SlotIds Instruction::Definitions() const {
  return opcode == Opcode::kStart ? SlotIds() : WithoutGaps(writes);
}

std::vector<bool> Program::ReachedFrom(std::span<const int> outputs) const {
  std::vector<bool> is_reached(slots.size());
  for (int output : outputs) is_reached[seeds.at(output)] = true;
  for (const Instruction& instruction : backward) {
    if (instruction.opcode == Opcode::kBackward) {
      if (std::ranges::none_of(instruction.Uses(), [&](int slot) { return is_reached[slot]; })) {
        continue;
      }
      for (int slot : instruction.Definitions()) is_reached[slot] = true;
    } else if (instruction.opcode == Opcode::kReshard || instruction.opcode == Opcode::kWait) {
      for (int i = 0; i < instruction.reads.size(); ++i) {
        if (is_reached[instruction.reads[i]]) is_reached[instruction.writes[i]] = true;
      }
    }
  }
  return is_reached;
}

std::vector<ReshardStep> StepsBetween(const Plan& plan, const Program& program, int from, int to) {
  const Slot &source = program.slots[from], &target = program.slots[to];
  return ReshardSteps(plan.graph->values()[source.value].type, source.layout, target.layout,
                      *plan.mesh);
}

}  // namespace spmd
