#include "graph/scheduled.h"

#include <ranges>

#include "layout/reshard.h"
#include "layout/text.h"

namespace spmd {
namespace {

void AppendForward(std::vector<Collective>& out, const Plan& plan, const Program& program,
                   const Program::Instruction& instruction) {
  const ShardedOp sharded = plan.sharded_op(NodeOf(instruction));
  const std::string& node = plan.graph->nodes()[NodeOf(instruction)].name;
  const auto* move = std::get_if<Program::Move>(&instruction);
  if (!move) return sharded.AppendStatistics(out, node);
  const Layout &from = program.slot_layouts[move->from_slot],
               &to = program.slot_layouts[move->to_slot];
  const Value& value = plan.graph->values()[move->value];
  const std::string start = FormatLayout(from, plan.mesh.get()),
                    end = FormatLayout(to, plan.mesh.get());
  if (move->input >= 0 && value.kind != ValueKind::kParameter) {
    return sharded.AppendMoves(out, move->input, from, node);
  }
  AppendCollectives(out, ReshardSteps(value.type, from, to, *plan.mesh), value.type, *plan.mesh,
                    move->input >= 0
                        ? Cat(value.name, " is stored as ", start, " and used as ", end)
                        : Cat(value.name, " is made as ", start, " and passed on as ", end),
                    node);
}

}  // namespace

ScheduledPlan::ScheduledPlan(Plan given)
    : plan(std::move(given)),
      flow(*plan.graph, plan.training.has_value()),
      forward(Schedule(plan)) {
  if (plan.training) backward = Differentiate(plan, flow, forward);
}

std::vector<Collective> ScheduledPlan::Collectives() const {
  const Graph& graph = *plan.graph;
  const Mesh* mesh = plan.mesh.get();
  std::vector<Collective> all;
  for (const auto& instruction : forward.instructions) {
    AppendForward(all, plan, forward, instruction);
  }
  const size_t forward_count = all.size();

  const auto add_move = [&](int node, int id, const Layout& from, const Layout& to,
                            const std::string& reason) {
    const TensorType& type = graph.values()[id].type;
    AppendCollectives(all, ReshardSteps(type, from, to, *mesh), type, *mesh, reason,
                      graph.nodes()[node].name);
  };
  for (const auto& instruction : backward.instructions) {
    if (const auto* move = std::get_if<BackwardProgram::Move>(&instruction)) {
      const Layout &from = backward.slot_layouts[move->from_slot],
                   &to = backward.slot_layouts[move->to_slot];
      add_move(move->node, move->value, from, to,
               Cat("the gradient of ", graph.values()[move->value].name, " arrives as ",
                   FormatLayout(from, mesh), " and is needed as ", FormatLayout(to, mesh)));
    } else if (const auto* again = std::get_if<BackwardProgram::Regather>(&instruction)) {
      add_move(again->node, again->value, plan.layouts[again->value],
               forward.slot_layouts[again->slot],
               Cat(graph.values()[again->value].name,
                   " is stored cut, and was not kept whole after forward"));
    } else if (const auto* replay = std::get_if<BackwardProgram::Replay>(&instruction)) {
      const size_t first = all.size();
      for (int index : replay->instructions) {
        AppendForward(all, plan, forward, forward.instructions[index]);
      }
      for (Collective& repeated : all | std::views::drop(first)) {
        repeated.reason.insert(0, "recomputing: ");
      }
    } else if (const auto& run = std::get<BackwardProgram::Run>(instruction);
               run.input_slots[0] != BackwardProgram::kNone) {
      plan.sharded_op(run.node).AppendStatistics(all, graph.nodes()[run.node].name,
                                                 /*is_backward=*/true);
    }
  }
  for (Collective& collective : all | std::views::drop(forward_count)) {
    collective.is_backward = true;
  }
  return all;
}

}  // namespace spmd
