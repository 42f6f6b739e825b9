#include "graph/program.h"

#include "layout/reshard.h"

namespace spmd {

Program Schedule(const Plan& plan) {
  const Graph& graph = *plan.graph;
  Program program;
  program.slot_layouts.reserve(2 * plan.layouts.size());
  program.slot_layouts = plan.layouts;
  program.instructions.reserve(2 * graph.nodes().size());
  Buckets buckets(plan);
  std::vector<ValueIds> copies(graph.values().size());
  const auto new_slot = [&](Layout layout) {
    program.slot_layouts.push_back(std::move(layout));
    return static_cast<int>(program.slot_layouts.size()) - 1;
  };
  const auto slot_for = [&](int node, int input, int value, Layout needed) {
    int source = value;
    const auto traffic = [&](int slot) {
      return ReshardTraffic(graph.values()[value].type, program.slot_layouts[slot], needed,
                            *plan.mesh);
    };
    if (plan.layouts[value] == needed) return value;
    for (int copy : copies[value]) {
      if (program.slot_layouts[copy] == needed) return copy;
      if (traffic(copy) < traffic(source)) source = copy;
    }
    copies[value].push_back(new_slot(std::move(needed)));
    Program::Move move = {node, input, value, source, copies[value].back()};
    if (source == value && graph.values()[value].kind == ValueKind::kParameter) {
      move.bucket = buckets.Add(value, plan.layouts[value], program.slot_layouts.back());
    }
    program.instructions.push_back(move);
    return copies[value].back();
  };

  for (int id = 0; id < std::ssize(graph.nodes()); ++id) {
    const Node& node = graph.nodes()[id];
    Program::Run run = {id, {}, node.outputs};
    for (int i = 0; i < node.inputs.size(); ++i) {
      const int value = node.inputs[i];
      run.input_slots.push_back(slot_for(
          id, i, value, NeededLayout(node.op->sig, i, plan.strategies[id], plan.layouts[value])));
    }
    for (int i = 0; i < node.outputs.size(); ++i) {
      Layout made = OutputLayout(node.op->sig, i, plan.strategies[id]);
      if (made != plan.layouts[node.outputs[i]]) run.output_slots[i] = new_slot(std::move(made));
    }
    program.instructions.push_back(run);
    for (int i = 0; i < node.outputs.size(); ++i) {
      const int value = node.outputs[i];
      if (run.output_slots[i] == value) continue;
      program.instructions.push_back(Program::Move{id, -1, value, run.output_slots[i], value});
    }
  }
  return program;
}

int NodeOf(const Program::Instruction& instruction) {
  return std::visit([](const auto& step) { return step.node; }, instruction);
}

ValueIds Reads(const Program::Instruction& instruction) {
  const auto* run = std::get_if<Program::Run>(&instruction);
  return run ? run->input_slots : ValueIds{std::get<Program::Move>(instruction).from_slot};
}

ValueIds Writes(const Program::Instruction& instruction) {
  const auto* run = std::get_if<Program::Run>(&instruction);
  return run ? run->output_slots : ValueIds{std::get<Program::Move>(instruction).to_slot};
}

}  // namespace spmd
