// From the solver's choices back to a plan.
#include "graph/propagate.h"
#include "planner/formulation.h"

namespace spmd {

Plan Formulation::Decode(const Assignment& choices) const {
  Plan plan = {setting_.graph, setting_.mesh, {}, std::vector<Strategy>(graph_.nodes().size()), {}};
  for (size_t value = 0; value < graph_.values().size(); ++value) {
    plan.layouts.push_back(
        setting_.pins[value].value_or(Layout::Replicated(graph_.values()[value].type.rank())));
  }
  Training training;
  std::vector<bool> is_recomputed(blocks_.size());
  const AxisSet axes = setting_.mesh->axes() - setting_.mesh->unit_axes();
  for (size_t index = 0; index < variables_.size(); ++index) {
    const Variable& variable = variables_[index];
    const int mode = choices[index] / variable.count, choice = choices[index] % variable.count,
              id = variable.subject;
    if (variable.role == kNode) {
      const Node& node = graph_.nodes()[id];
      const auto& [strategy, pending] = (*setting_.candidates.of_node(id))[choice];
      plan.strategies[id] = strategy;
      for (int i = 0; i < node.outputs.size(); ++i) {
        plan.layouts[node.outputs[i]] = OutputLayout(node.op->sig, i, strategy);
      }
      if (flow_.is_differentiated(id) && !(axes - strategy.factors.used_axes()).empty()) {
        training.pending[id] = pending;
      }
      if (mode == 1) is_recomputed[variable.block] = true;
      continue;
    }
    const LayoutTable& table = setting_.layouts.of(id);
    const Port& port = variable.ports->ports[choice];
    if (variable.role == kSource ||
        (variable.role == kHub && graph_.values()[id].kind == ValueKind::kResult)) {
      plan.layouts[id] = table[port.layout];
    }
    if (variable.role == kGathering && mode == kKept) training.kept.push_back(id);
    const bool is_shared =
        variable.role == kHub || (variable.role == kGathering && flow_.uses(id).size() > 1);
    if (is_shared && port.gradient != Port::kNone) training.meetings[id] = table[port.gradient];
  }
  for (size_t block = 0; block < blocks_.size(); ++block) {
    if (is_recomputed[block]) training.recomputed.push_back(blocks_[block]);
  }
  if (setting_.training) plan.training = std::move(training);
  LayOutBookkeeping(plan);
  return plan;
}

// Each such value is made in the cuts that all its users share, so they need only slice it.
void Formulation::LayOutBookkeeping(Plan& plan) const {
  const Candidates& candidates = setting_.candidates;
  const auto common_layout = [&](int value, bool counts_bookkeeping) {
    std::optional<Layout> common;
    for (const auto& [node, input] : flow_.uses(value)) {
      if (!counts_bookkeeping && !candidates.of_node(node)) continue;
      const Layout needed = InputLayout(graph_.nodes()[node].op->sig, input, plan.strategies[node]);
      if (!common) common = needed;
      common->Uncut(common->partial | DifferingAxes(*common, needed), *plan.mesh);
    }
    return common;
  };
  Pinned pins = setting_.pins;
  for (int value = 0; value < std::ssize(pins); ++value) {
    if (!candidates.is_bookkeeping(value)) {
      pins[value] = plan.layouts[value];
    } else if (!pins[value] && graph_.values()[value].kind == ValueKind::kResult) {
      pins[value] = common_layout(value, false);
    }
  }
  const Plan spread = Propagate(plan.graph, flow_, plan.mesh, pins);
  for (int id = 0; id < std::ssize(graph_.nodes()); ++id) {
    if (candidates.of_node(id)) continue;
    plan.strategies[id] = spread.strategies[id];
    for (int value : graph_.nodes()[id].outputs) plan.layouts[value] = spread.layouts[value];
  }
  for (int value = 0; value < std::ssize(pins); ++value) {
    if (pins[value] || graph_.values()[value].kind == ValueKind::kResult) continue;
    plan.layouts[value] = common_layout(value, true).value_or(plan.layouts[value]);
  }
}

}  // namespace spmd
