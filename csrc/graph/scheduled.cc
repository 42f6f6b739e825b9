#include "graph/scheduled.h"

#include <ranges>

#include "layout/reshard.h"
#include "layout/text.h"

namespace spmd {
namespace {

// Why a differentiated op does not take an input as it is given, if gradients are why.
std::string WhyGradientsMove(const ShardedOp& sharded, int input, const Layout& given) {
  const Signature& sig = sharded.op->sig;
  const Mesh& mesh = *sharded.mesh;
  Strategy alone;
  Adopt(sig, alone, sig.inputs[input], given, mesh, mesh.axes());
  TryCarry(sig, alone, input, given, mesh);
  const AxisSet axes = AxesThatBlockGradients(sig, alone, mesh);
  if (axes.empty()) return "";
  return Cat(sharded.op->InputName(input), " is ", FormatLayout(given, &mesh),
             ", and no gradient passes through a pending ", OutputLayout(sig, 0, alone).op,
             " over ", FormatAxes(axes, mesh));
}

void AppendForward(std::vector<Collective>& out, const ScheduledPlan& scheduled,
                   const Program::Instruction& instruction) {
  const Plan& plan = scheduled.plan;
  const Program& program = scheduled.forward;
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
    const std::string why = scheduled.flow.is_differentiated(move->node)
                                ? WhyGradientsMove(sharded, move->input, from)
                                : "";
    if (why.empty()) return sharded.AppendMoves(out, move->input, from, node);
    return AppendCollectives(out, ReshardSteps(value.type, from, to, *plan.mesh), value.type,
                             *plan.mesh, why, node);
  }
  AppendCollectives(out, ReshardSteps(value.type, from, to, *plan.mesh), value.type, *plan.mesh,
                    move->input >= 0
                        ? Cat(value.name, " is stored as ", start, " and used as ", end)
                        : Cat(value.name, " is made as ", start, " and passed on as ", end),
                    node);
}

}  // namespace

ScheduledPlan::ScheduledPlan(const Plan& given)
    : ScheduledPlan(given, Dataflow(*given.graph, given.training.has_value())) {}

ScheduledPlan::ScheduledPlan(Plan given, Dataflow known_flow)
    : plan(std::move(given)), flow(std::move(known_flow)), forward(Schedule(plan)) {
  if (plan.training) backward = Differentiate(plan, flow, forward);
}

std::vector<Collective> ScheduledPlan::Collectives() const {
  const Graph& graph = *plan.graph;
  const Mesh* mesh = plan.mesh.get();
  std::vector<Collective> all;
  for (const auto& instruction : forward.instructions) {
    AppendForward(all, *this, instruction);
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
        AppendForward(all, *this, forward.instructions[index]);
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
