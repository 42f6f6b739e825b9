#include "planner/decode.h"

#include "graph/propagate.h"

namespace spmd {
namespace {

void DecodeNode(const Setting& setting, int id, Choice choice, Plan& plan) {
  const Node& node = plan.graph->nodes()[id];
  const auto& [strategy, deferred_axes] = (*setting.candidates.of_node(id))[choice.option];
  plan.strategies[id] = strategy;
  for (int i = 0; i < node.outputs.size(); ++i) {
    plan.layouts[node.outputs[i]] = OutputLayout(node.op->sig, i, strategy);
  }
  const AxisSet unused = plan.mesh->axes() - plan.mesh->unit_axes() - strategy.factors.used_axes();
  if (plan.flow->is_differentiated(id) && !unused.empty()) {
    plan.training.deferred_axes[id] = deferred_axes;
  }
  // A scan reduces each entry's gradient in its own iteration, and not all of them at the end.
  if (!setting.candidates.is_for_xla() || !Unstacks(*plan.graph, node)) return;
  for (int value : node.outputs) {
    if (!plan.flow->has_gradient(value)) continue;
    plan.training.accumulation_layouts[value] =
        GradientLayout(plan.layouts[value], strategy.factors.used_axes());
  }
}

void DecodeTensor(const Variable& variable, Choice choice, Plan& plan) {
  const int value = variable.subject;
  const LayoutTable& table = *variable.ports->table;
  const Port& port = variable.ports->of_option[choice.option];
  if (variable.role == Variable::kSource || !plan.graph->values()[value].is_source()) {
    plan.layouts[value] = table[port.layout];
  }
  if (choice.mode == Mode::kKeptGathered) plan.training.kept_gathered.push_back(value);
  const bool is_shared =
      variable.role == Variable::kHub ||
      (variable.role == Variable::kGathering && plan.flow->uses(value).size() > 1);
  if (is_shared && port.gradient != kNone) {
    plan.training.accumulation_layouts[value] = table[port.gradient];
  }
}

// The layers that the solver chose, and those of the model's own regions that lie outside them.
std::vector<Region> RecomputedRegions(const Formulation& formulation, const std::set<int>& chosen) {
  std::vector<Region> regions;
  for (int layer : chosen) regions.push_back(formulation.layers()[layer]);
  for (const Region& own : formulation.setting().graph->recomputed()) {
    const auto contains_it = [&](int layer) { return formulation.layers()[layer].Contains(own); };
    if (std::ranges::none_of(chosen, contains_it)) regions.push_back(own);
  }
  std::ranges::sort(regions, {}, &Region::first);
  return regions;
}

// Propagation knows no stack. What it chose and the stack lacks gives way to replication.
void KeepRunnable(const Setting& setting, int id, Plan& plan) {
  const Node& node = plan.graph->nodes()[id];
  if (!setting.candidates.CanRun(node.op->sig, plan.strategies[id])) plan.strategies[id] = {};
  for (int value : node.outputs) {
    const Shape& shape = plan.graph->values()[value].type.shape;
    if (!setting.candidates.CanRun(shape, plan.layouts[value])) {
      plan.layouts[value] = Layout::Replicated(shape.size());
    }
  }
}

// Each bookkeeping value is made in the cuts that all its users share, so they need only slice it.
void LayOutBookkeeping(const Setting& setting, Plan& plan) {
  const Graph& graph = *plan.graph;
  const Candidates& candidates = setting.candidates;
  const auto common_layout = [&](int value, bool counts_bookkeeping) {
    std::optional<Layout> common;
    for (const auto& [node, input] : plan.flow->uses(value)) {
      if (!counts_bookkeeping && !candidates.of_node(node)) continue;
      const Layout needed = InputLayout(graph.nodes()[node].op->sig, input, plan.strategies[node]);
      if (!common) common = needed;
      common->Uncut(common->partial | DifferingAxes(*common, needed), *plan.mesh);
    }
    return common;
  };
  Pinned pins = setting.pins;
  for (int value = 0; value < std::ssize(pins); ++value) {
    if (!candidates.is_bookkeeping(value)) {
      pins[value] = plan.layouts[value];
    } else if (!pins[value] && !graph.values()[value].is_source()) {
      pins[value] = common_layout(value, false);
    }
  }
  Chosen chosen(graph.nodes().size());
  for (int id = 0; id < std::ssize(graph.nodes()); ++id) {
    if (candidates.of_node(id)) chosen[id] = plan.strategies[id];
  }
  const Plan spread = Propagate(plan.graph, plan.flow, plan.mesh, pins, chosen);
  for (int id = 0; id < std::ssize(graph.nodes()); ++id) {
    if (candidates.of_node(id)) continue;
    plan.strategies[id] = spread.strategies[id];
    for (int value : graph.nodes()[id].outputs) plan.layouts[value] = spread.layouts[value];
    KeepRunnable(setting, id, plan);
  }
  for (int value = 0; value < std::ssize(pins); ++value) {
    if (pins[value] || !graph.values()[value].is_source()) continue;
    plan.layouts[value] = common_layout(value, true).value_or(plan.layouts[value]);
  }
}

}  // namespace

Plan Decode(const Formulation& formulation, const Assignment& numbers) {
  const Setting& setting = formulation.setting();
  Plan plan = {setting.graph, setting.flow, setting.mesh};
  plan.strategies.resize(plan.graph->nodes().size());
  for (size_t value = 0; value < plan.graph->values().size(); ++value) {
    plan.layouts.push_back(
        setting.pins[value].value_or(Layout::Replicated(plan.graph->values()[value].type.rank())));
  }
  std::set<int> recomputed_layers;
  for (size_t index = 0; index < formulation.variables().size(); ++index) {
    const Variable& variable = formulation.variables()[index];
    const Choice choice = variable.choices[numbers[index]];
    if (variable.role == Variable::kNode) {
      DecodeNode(setting, variable.subject, choice, plan);
      if (choice.mode == Mode::kRecomputed) recomputed_layers.insert(variable.layer);
    } else {
      DecodeTensor(variable, choice, plan);
    }
  }
  if (plan.flow->is_training()) {
    plan.training.recomputed = RecomputedRegions(formulation, recomputed_layers);
  }
  LayOutBookkeeping(setting, plan);
  return plan;
}

}  // namespace spmd
