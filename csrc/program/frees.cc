#include "program/passes.h"

namespace spmd {

// Walks the program from its end, knowing at each point which slots a later instruction reads.
void InsertFrees(const Plan& plan, Program& program) {
  std::vector<bool> is_live(program.slots.size());
  for (const auto& [source, slot] : program.gradients) is_live[slot] = true;
  for (size_t value = 0; value < plan.graph->values().size(); ++value) {
    is_live[value] = plan.graph->values()[value].is_source();
  }

  for (Instructions* phase : {&program.backward, &program.forward}) {
    std::vector<SlotIds> dead_after(phase->size());
    for (size_t index = phase->size(); index-- > 0;) {
      const Instruction& instruction = (*phase)[index];
      for (int slot : instruction.Definitions()) {
        if (program.slots[slot].is_gradient) continue;  // It is added to, and read later.
        if (!is_live[slot]) dead_after[index].push_back(slot);
        is_live[slot] = false;
      }
      for (int slot : instruction.Uses()) {
        if (!is_live[slot]) dead_after[index].push_back(slot);
        is_live[slot] = true;
      }
    }

    Instructions with_frees;
    with_frees.reserve(2 * phase->size());
    for (size_t index = 0; index < phase->size(); ++index) {
      with_frees.push_back(std::move((*phase)[index]));
      if (dead_after[index].empty()) continue;
      with_frees.push_back({.opcode = Opcode::kFree, .reads = std::move(dead_after[index])});
    }
    *phase = std::move(with_frees);
  }
}

}  // namespace spmd
