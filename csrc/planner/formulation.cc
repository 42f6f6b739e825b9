#include "planner/formulation.h"

#include <set>

#include "base/hash.h"

namespace spmd {

Formulation::Formulation(const Setting& setting, std::vector<Block> blocks)
    : setting_(setting),
      graph_(*setting.graph),
      flow_(setting.flow),
      blocks_(std::move(blocks)),
      block_of_(BlockOfEachNode(graph_, blocks_)),
      givers_(graph_.values().size()) {
  FindRoots();
  // Variables go in the graph's order, in which the solver mixes assignments.
  for (int id = 0; id < std::ssize(graph_.nodes()); ++id) {
    if (setting.candidates.of_node(id)) AddNode(id);
  }
  reserve_variable_ = problem_.AddVariable({0});
}

void Formulation::RuleOut(int value, const Layout& layout) {
  End end = givers_[value];
  if (end.variable < 0) {
    Fail(Quote(graph_.values()[value].name), " is not one of the planner's choices.");
  }
  if (graph_.values()[value].kind != ValueKind::kResult &&
      variables_[end.variable].role != kSource) {
    // A source comes just before its hub.
    end = {end.variable - 1, variables_[end.variable - 1].ports};
  }
  const Variable& variable = variables_[end.variable];
  const int index = setting_.layouts.of(value).IndexOf(layout);
  for (int choice = 0; choice < variable.modes * variable.count; ++choice) {
    if (end.ports->ports[choice % variable.count].layout == index) {
      problem_.RuleOut(end.variable, choice);
    }
  }
}

bool Formulation::IsParameter(int value) const {
  return graph_.values()[value].kind == ValueKind::kParameter;
}

bool Formulation::IsReadByBackward(int value) const {
  for (ValueIds views = {value}; !views.empty();) {
    const int view = views.back();
    views.pop_back();
    for (const auto& [node, input] : flow_.uses(view)) {
      if (flow_.saves_input(node, input)) return true;
      if (flow_.is_view(node) && input == 0) views.append(graph_.nodes()[node].outputs);
    }
  }
  return false;
}

Formulation::PortsPtr Formulation::MakePorts(const LayoutTable& table, std::vector<Port> ports) {
  uint64_t key = Digest(&table);
  for (const Port& port : ports) key = Digest(key, port.layout, port.gradient);
  return std::make_shared<const Ports>(Ports{std::move(ports), key});
}

int Formulation::AddVariable(Variable variable, const Table& costs) {
  problem_.AddVariable(costs.empty() ? Table(variable.modes * variable.count) : costs);
  variables_.push_back(std::move(variable));
  return problem_.size() - 1;
}

Formulation::PortsPtr Formulation::PortsOf(int id, int operand, bool is_output) {
  const Node& node = graph_.nodes()[id];
  const int value = is_output ? node.outputs[operand] : node.inputs[operand];
  const bool has_gradient =
      is_output ? flow_.has_gradient(value) : flow_.gives_gradient(id, operand);
  const CandidateList& list = setting_.candidates.of_node(id);
  PortsPtr& known = ports_[Digest(list.get(), operand, is_output, has_gradient)];
  if (known) return known;
  LayoutTable& table = setting_.layouts.of(value);
  std::vector<Port> ports;
  for (const auto& [strategy, pending] : *list) {
    const Layout layout = (is_output ? OutputLayout : InputLayout)(node.op->sig, operand, strategy);
    ports.push_back(
        {table.IndexOf(layout), has_gradient ? table.IndexOf(GradientLayout(
                                                   layout, strategy.factors.used_axes() | pending))
                                             : Port::kNone});
  }
  return known = MakePorts(table, std::move(ports));
}

void Formulation::AddNode(int id) {
  const Node& node = graph_.nodes()[id];
  for (int i = 0; i < node.inputs.size(); ++i) {
    if (!flow_.is_use(id, i)) continue;
    const int value = node.inputs[i];
    const bool is_open_bookkeeping =
        setting_.candidates.is_bookkeeping(value) && !setting_.pins[value];
    if (givers_[value].variable < 0 && !is_open_bookkeeping) Share(value, AddSource(value));
  }

  const CandidateList& list = setting_.candidates.of_node(id);
  const int modes = block_of_[id] < 0 ? 1 : 2;
  uint64_t key = Digest(list.get(), modes, flow_.is_view(id));
  for (int i = 0; i < node.inputs.size(); ++i) {
    key = Digest(key, flow_.gives_gradient(id, i), flow_.saves_input(id, i));
  }
  Table& costs = node_costs_[key];
  for (int passes = 1; passes <= modes && costs.size() < modes * list->size(); ++passes) {
    for (const Candidate& candidate : *list) {
      costs.push_back(passes *
                          setting_.costs.Forward(graph_, flow_, id, candidate.strategy).total() +
                      setting_.costs.Backward(graph_, flow_, id, candidate.strategy).total());
    }
  }
  const int variable =
      AddVariable({kNode, id, block_of_[id], modes, static_cast<int>(list->size())}, costs);

  for (int i = 0; i < node.inputs.size(); ++i) {
    const int value = node.inputs[i];
    if (givers_[value].variable < 0 || !flow_.is_use(id, i)) continue;
    const End taker = {variable, PortsOf(id, i, false)};
    if (node.op->sig.inputs[i].is_unread()) {
      Connect(value, givers_[value], taker, kUnread);
      continue;
    }
    // A parameter is gathered on the way to its hub or not at all, so that it can be dropped.
    const bool is_gathering = variables_[givers_[value].variable].role == kGathering;
    const Freedom freedom = is_gathering && flow_.uses(value).size() == 1 ? kUnchanged : kLocal;
    const bool is_weight =
        IsParameter(roots_[value]) && !setting_.candidates.recipe() && !setting_.pins[value];
    Connect(value, givers_[value], taker, is_gathering || is_weight ? freedom : kAny);
  }
  for (int i = 0; i < node.outputs.size(); ++i) {
    Share(node.outputs[i], {variable, PortsOf(id, i, true)});
  }
}

Formulation::End Formulation::AddSource(int value) {
  LayoutTable& table = setting_.layouts.of(value);
  uint64_t key = Digest(IsParameter(value), flow_.has_gradient(value),
                        setting_.pins[value] ? table.IndexOf(*setting_.pins[value]) : -1);
  std::vector<PortsPtr> users;
  for (const auto& [node, input] : flow_.uses(value)) {
    if (setting_.candidates.of_node(node)) {
      key = Digest(key, users.emplace_back(PortsOf(node, input, false))->key);
    }
  }
  PortsPtr& known = ports_[key];
  if (!known) {
    std::set<int> indices;
    std::vector<Layout> needed;
    for (const PortsPtr& user : users) {
      for (const Port& port : user->ports) {
        if (indices.insert(port.layout).second) needed.push_back(table[port.layout]);
      }
    }
    std::vector<Port> ports;
    for (const Layout& layout : setting_.candidates.OfSource(value, needed)) {
      ports.push_back({table.IndexOf(layout), flow_.has_gradient(value)
                                                  ? table.IndexOf(GradientLayout(layout))
                                                  : Port::kNone});
    }
    known = MakePorts(table, std::move(ports));
  }
  return {AddVariable({kSource, value, -1, 1, static_cast<int>(known->ports.size()), known}),
          known};
}

void Formulation::Share(int value, const End& giver) {
  const bool is_result = graph_.values()[value].kind == ValueKind::kResult;
  const bool needs_hub =
      flow_.uses(value).size() > 1 || IsParameter(value) || (is_result && setting_.pins[value]);
  givers_[value] =
      needs_hub && !setting_.candidates.is_bookkeeping(value) ? AddHub(value, giver) : giver;
}

Formulation::End Formulation::AddHub(int value, const End& giver) {
  LayoutTable& table = setting_.layouts.of(value);
  const Value& info = graph_.values()[value];
  const int pin = info.kind == ValueKind::kResult && setting_.pins[value]
                      ? table.IndexOf(*setting_.pins[value])
                      : -1;
  std::vector<PortsPtr> neighbors;
  // A parameter that no user reads may stay as it is stored.
  const bool is_read = std::ranges::any_of(flow_.uses(value), [&](const Dataflow::Use& use) {
    return !graph_.nodes()[use.node].op->sig.inputs[use.input].is_unread();
  });
  if (!IsParameter(value) || !is_read) neighbors.push_back(giver.ports);
  int block = -1;
  for (const auto& [node, input] : flow_.uses(value)) {
    neighbors.push_back(PortsOf(node, input, false));
    if (info.node >= 0 && block_of_[node] == block_of_[info.node]) block = block_of_[node];
  }
  uint64_t key = Digest(pin, flow_.has_gradient(value));
  for (const PortsPtr& neighbor : neighbors) key = Digest(key, neighbor->key);

  PortsPtr& known = ports_[key];
  if (!known) {
    std::set<Port> seen;
    std::vector<Port> ports;
    for (const PortsPtr& neighbor : neighbors) {
      for (Port port : neighbor->ports) {
        if (pin >= 0) port.layout = pin;
        if (flow_.has_gradient(value) && port.gradient == Port::kNone) {
          port.gradient = table.IndexOf(GradientLayout(table[port.layout]));
        }
        if (seen.insert(port).second) ports.push_back(port);
      }
    }
    // Every user can slice what is whole.
    Port whole = {table.IndexOf(Layout::Replicated(info.type.rank()))};
    if (flow_.has_gradient(value)) whole.gradient = whole.layout;
    if (pin < 0 && seen.insert(whole).second) ports.push_back(whole);
    known = MakePorts(table, std::move(ports));
  }
  const std::optional<Recipe>& recipe = setting_.candidates.recipe();
  const int modes = !IsParameter(value)                  ? 1 + (block >= 0)
                    : IsReadByBackward(value) && !recipe ? 3
                                                         : 2;
  const End hub = {AddVariable({IsParameter(value) ? kGathering : kHub, value, block, modes,
                                static_cast<int>(known->ports.size()), known}),
                   known};
  Connect(value, giver, hub,
          IsParameter(value) && recipe && !recipe->shards_weights ? kLocal : kAny);
  return hub;
}

void Formulation::Connect(int value, const End& giver, const End& taker, Freedom freedom) {
  const Variable &from = variables_[giver.variable], &to = variables_[taker.variable];
  const bool must_agree = from.block >= 0 && from.block == to.block;
  const bool gathers = to.role == kGathering;
  // Whether the taker's second mode moves the tensor again in backward.
  const bool repeats = gathers ? IsReadByBackward(value) : to.block >= 0 && from.role != kGathering;
  const auto [known, is_new] =
      edge_tables_.try_emplace(Digest(giver.ports->key, taker.ports->key, from.modes, to.modes,
                                      must_agree, gathers, repeats, freedom));
  if (is_new) {
    LayoutTable& table = setting_.layouts.of(value);
    const size_t width = size_t(to.modes) * to.count;
    Table costs(size_t(from.modes) * from.count * width, kImpossible);
    for (int i = 0; i < from.count; ++i) {
      setting_.poll();
      for (int j = 0; j < to.count; ++j) {
        const Port &given = giver.ports->ports[i], &taken = taker.ports->ports[j];
        if (freedom == kUnchanged && given != taken) continue;
        const LayoutTable::Route forward =
            table.Between(given.layout, freedom == kUnread ? given.layout : taken.layout);
        if (freedom == kLocal && !forward.is_local) continue;
        const double backward = taken.gradient == Port::kNone
                                    ? 0
                                    : table.Between(taken.gradient, given.gradient).seconds;
        for (int a = 0; a < from.modes; ++a) {
          for (int b = 0; b < to.modes; ++b) {
            if ((must_agree && a != b) || (gathers && (b == kInPlace) != forward.is_local)) {
              continue;
            }
            costs[(size_t(a) * from.count + i) * width + size_t(b) * to.count + j] =
                (1 + (repeats && b == 1)) * forward.seconds + backward;
          }
        }
      }
    }
    known->second = problem_.AddTable(std::move(costs));
  }
  problem_.AddEdge(giver.variable, taker.variable, known->second);
}

}  // namespace spmd
