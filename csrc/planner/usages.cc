// The memory side of a Formulation. A usage depends on one variable alone, so a tensor that several
// ops save is shared out among them. The finished plan is checked exactly, by EstimatePlan.
#include <cmath>

#include "base/hash.h"
#include "planner/formulation.h"

namespace spmd {

void Formulation::FindRoots() {
  const int count = static_cast<int>(graph_.values().size());
  savers_.resize(count);
  int64_t most_elements = 0;
  for (int value = 0; value < count; ++value) {
    roots_.push_back(value);
    const int64_t elements = NumElements(graph_.values()[value].type.shape);
    if (IsParameter(value) && flow_.has_gradient(value) && elements > most_elements) {
      largest_parameter_ = value;
      most_elements = elements;
    }
    last_uses_.push_back(flow_.uses(value).empty() ? graph_.values()[value].node
                                                   : flow_.uses(value).back().node);
  }
  for (const auto& [name, value] : graph_.outputs()) {
    last_uses_[value] = static_cast<int>(graph_.nodes().size());
  }
  for (int id = 0; id < std::ssize(graph_.nodes()); ++id) {
    const Node& node = graph_.nodes()[id];
    for (int i = 0; i < node.inputs.size(); ++i) {
      savers_[roots_[node.inputs[i]]] += flow_.saves_input(id, i);
    }
    for (int value : node.outputs) {
      if (flow_.is_view(id) && (IsParameter(roots_[node.inputs[0]]) ||
                                NumElements(graph_.values()[value].type.shape) >=
                                    NumElements(graph_.values()[node.inputs[0]].type.shape))) {
        roots_[value] = roots_[node.inputs[0]];
        last_uses_[roots_[value]] = std::max(last_uses_[roots_[value]], last_uses_[value]);
      }
      savers_[roots_[value]] += flow_.saves_output(id);
    }
  }
}

Table Formulation::NodeUsage(const Variable& variable, int moment) {
  const int id = variable.subject;
  if (id > moment) return {};
  const Node& node = graph_.nodes()[id];
  const bool is_running = id == moment && !flow_.is_view(id);
  // How many times each operand counts: if the block is not recomputed, and if it is.
  SmallVector<std::array<double, 2>, 6> weights;
  const auto share = [&](int value) {
    const int root = roots_[value];
    if (graph_.values()[root].kind != ValueKind::kResult ||
        setting_.candidates.is_bookkeeping(root)) {
      return 0.0;
    }
    const auto elements = [&](int of) {
      return static_cast<double>(std::max<int64_t>(NumElements(graph_.values()[of].type.shape), 1));
    };
    return elements(root) / elements(value);
  };
  for (int i = 0; i < node.inputs.size(); ++i) {
    const int value = node.inputs[i], maker = graph_.values()[value].node;
    if (node.op->sig.inputs[i].is_unread()) {
      weights.push_back({1.0 * (is_running && flow_.gives_gradient(id, i)), 0});
      continue;
    }
    double held = flow_.saves_input(id, i) ? share(value) / savers_[roots_[value]] : 0;
    double checkpoint = 0;
    if (is_running) {
      held += setting_.training ? flow_.gives_gradient(id, i)
                                : share(value) * (last_uses_[roots_[value]] == id);
    }
    if (variable.block >= 0 && maker >= 0 && block_of_[maker] != variable.block) {
      checkpoint = share(value) / static_cast<double>(flow_.uses(value).size());
    }
    weights.push_back({held, checkpoint});
  }
  for (int value : node.outputs) {
    double held = flow_.saves_output(id) ? 1.0 / savers_[roots_[value]] : 0;
    held += setting_.training ? is_running && flow_.has_gradient(value)
                              : is_running || (!flow_.is_view(id) && last_uses_[value] > moment);
    weights.push_back({held, 0});
  }
  weights.push_back(
      {flow_.is_differentiated(id) * (1.0 + (is_running && node.op->sig.cost.needs_scratch)), 0});
  // The block that is at work has been recomputed by then.
  if (variable.block >= 0 && block_of_[moment] == variable.block) {
    for (auto& [kept, recomputed] : weights) recomputed = kept;
  }

  const CandidateList& list = setting_.candidates.of_node(id);
  Hasher key;
  key.Add(Digest(list.get(), variable.modes));
  for (const auto& pair : weights) key.Add(pair);
  const auto [known, is_new] = node_usages_.try_emplace(key.digest());
  const Signature& sig = node.op->sig;
  for (int mode = 0; mode < variable.modes && is_new; ++mode) {
    for (const auto& [strategy, pending] : *list) {
      double bytes = weights.back()[mode] * setting_.costs.SavedCopyBytes(sig, strategy);
      for (int i = 0; i < sig.inputs.size(); ++i) {
        bytes += weights[i][mode] *
                 setting_.costs.Bytes(sig.inputs[i].type, InputLayout(sig, i, strategy));
      }
      for (int i = 0; i < sig.outputs.size(); ++i) {
        bytes += weights[sig.inputs.size() + i][mode] *
                 setting_.costs.Bytes(sig.outputs[i].type, OutputLayout(sig, i, strategy));
      }
      known->second.push_back(std::floor(bytes));
    }
  }
  return known->second;
}

Table Formulation::TensorUsage(const Variable& variable, int moment) {
  const int value = variable.subject;
  if (variable.role == kHub || graph_.values()[value].kind == ValueKind::kResult) return {};
  const LayoutTable& table = setting_.layouts.of(value);
  const int first_use = flow_.uses(value)[0].node;
  Table usage;
  for (int mode = 0; mode < variable.modes; ++mode) {
    for (const Port& port : variable.ports->ports) {
      const double bytes = table.Bytes(port.layout);
      if (variable.role == kGathering) {
        usage.push_back(bytes * (mode != kInPlace && first_use <= moment &&
                                 (mode == kKept || last_uses_[value] == moment)));
      } else if (flow_.has_gradient(value)) {
        const double state =
            IsParameter(value)
                ? setting_.costs.OptimizerBytes(graph_.values()[value].type, table[port.layout])
                : 0;
        const bool is_updating = moment == Moment::kUpdate && value == largest_parameter_;
        const double update = is_updating ? setting_.costs.UpdateBytes(graph_.values()[value].type,
                                                                       table[port.layout])
                                          : 0;
        usage.push_back(bytes + state + bytes * (first_use > moment) + update);
      } else {
        usage.push_back(bytes);
      }
    }
  }
  return usage;
}

void Formulation::SetMoments(std::span<const Moment> moments) {
  problem_.ClearUsages();
  for (int time = 0; time < std::ssize(moments); ++time) {
    for (int index = 0; index < std::ssize(variables_); ++index) {
      const Variable& variable = variables_[index];
      Table usage = variable.role == kNode ? NodeUsage(variable, moments[time].node)
                                           : TensorUsage(variable, moments[time].node);
      if (std::ranges::any_of(usage, std::identity())) {
        problem_.AddUsage(index, time, time + 1, problem_.AddTable(std::move(usage)));
      }
    }
    problem_.AddUsage(reserve_variable_, time, time + 1,
                      problem_.AddTable({std::ceil(moments[time].reserve)}));
  }
}

}  // namespace spmd
