#include <set>

#include "graph/regions.h"
#include "program/passes.h"

namespace spmd {
namespace {

// Copies of the instructions in `region` that its differentiated nodes need. The copies take over
// the recording. A parameter that is kept gathered is not gathered again.
Instructions TakeRecording(const Plan& plan, const Program& program,
                           std::span<Instruction> region) {
  Instructions repeated;
  std::set<int> needed;
  for (auto original = region.rbegin(); original != region.rend(); ++original) {
    const bool is_read =
        std::ranges::any_of(original->writes, [&](int slot) { return needed.contains(slot); });
    const bool is_kept =
        original->opcode == Opcode::kReshard &&
        std::ranges::count(plan.training.kept_gathered, program.slots[original->reads[0]].value);
    if (!original->is_recorded && (!is_read || is_kept)) continue;
    needed.insert(original->reads.begin(), original->reads.end());
    repeated.push_back(*original);
    repeated.back().is_recomputation = true;
    original->is_recorded = false;
    original->saves.clear();
  }
  std::ranges::reverse(repeated);
  return repeated;
}

}  // namespace

void Recompute(const Plan& plan, Program& program) {
  const std::vector<Region>& regions = plan.training.recomputed;
  if (regions.empty()) return;
  const std::vector<int> region_of = RegionOfEachNode(*plan.graph, regions);

  // A region's instructions run from its first node's reshards to its last node.
  std::vector<Instruction*> starts(regions.size());
  std::vector<std::span<Instruction>> in_forward(regions.size());
  for (Instruction& instruction : program.forward) {
    const int region = instruction.node() == kNone ? kNone : region_of[instruction.node()];
    if (region == kNone) continue;
    if (!starts[region]) starts[region] = &instruction;
    if (instruction.opcode == Opcode::kCompute) {
      in_forward[region] = {starts[region], &instruction + 1};
    }
  }

  Instructions backward;
  for (Instruction& instruction : program.backward) {
    const int region = region_of[instruction.node()];
    if (region != kNone && plan.flow->is_differentiated(instruction.node())) {
      // Only the region's first instruction in backward finds something left to repeat.
      std::ranges::move(TakeRecording(plan, program, std::exchange(in_forward[region], {})),
                        std::back_inserter(backward));
    }
    backward.push_back(std::move(instruction));
  }
  program.backward = std::move(backward);
}

}  // namespace spmd
