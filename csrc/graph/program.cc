#include "graph/program.h"

#include "layout/reshard.h"
#include "layout/text.h"

namespace spmd {

Program Schedule(const Plan& plan) {
  const Graph& graph = *plan.graph;
  Program program = {{}, plan.layouts};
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
    program.instructions.push_back(Program::Move{node, input, value, source, copies[value].back()});
    return copies[value].back();
  };

  for (int id = 0; id < std::ssize(graph.nodes()); ++id) {
    const Node& node = graph.nodes()[id];
    Program::Run run = {id, {}, node.outputs};
    for (int i = 0; i < node.inputs.size(); ++i) {
      run.input_slots.push_back(
          slot_for(id, i, node.inputs[i], InputLayout(node.op->sig, i, plan.strategies[id])));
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

std::vector<Collective> ListCollectives(const Plan& plan, const Program& program) {
  const std::vector<Node>& nodes = plan.graph->nodes();
  std::vector<Collective> collectives;
  for (const auto& instruction : program.instructions) {
    if (const auto* run = std::get_if<Program::Run>(&instruction)) {
      plan.sharded_op(run->node).AppendStatistics(collectives, nodes[run->node].name);
      continue;
    }
    const Program::Move& move = std::get<Program::Move>(instruction);
    const Layout &from = program.slot_layouts[move.from_slot],
                 &to = program.slot_layouts[move.to_slot];
    if (move.input >= 0) {
      plan.sharded_op(move.node).AppendMoves(collectives, move.input, from, nodes[move.node].name);
      continue;
    }
    const Value& value = plan.graph->values()[move.value];
    AppendCollectives(collectives, ReshardSteps(value.type, from, to, *plan.mesh), value.type,
                      *plan.mesh,
                      Cat(value.name, " is made as ", FormatLayout(from, plan.mesh.get()),
                          " and pinned to ", FormatLayout(to, plan.mesh.get())),
                      nodes[move.node].name);
  }
  return collectives;
}

}  // namespace spmd
