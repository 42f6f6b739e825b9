#include "graph/dataflow.h"

namespace spmd {
namespace {

int FindLoss(const Graph& graph) {
  std::vector<std::string> names;
  for (const auto& [name, value] : graph.outputs()) {
    if (name == "loss" || graph.outputs().size() == 1) return value;
    names.push_back(Quote(name));
  }
  Fail("training starts from the output named \"loss\", or the only output, but the outputs are ",
       Join(names), ". Return a loss; a Hugging Face model does when it is given labels.");
}

// Whether the input is in a linear group that passes `test`.
bool InGroup(const Signature& sig, int input, const auto& test) {
  return std::ranges::any_of(sig.linear_groups, [&](const LinearGroup& group) {
    return group.inputs.contains(input) && test(group);
  });
}

bool MergesDims(const Signature& sig) {
  const OperandInfo& output = sig.outputs[0];
  int last_dim = -1;
  for (const Part& part : output.parts) {
    if (sig.factors[part.factor].size != 1 && std::exchange(last_dim, part.dim) == part.dim) {
      return true;
    }
  }
  return false;
}

}  // namespace

Dataflow::Dataflow(const Graph& graph, bool training)
    : graph_(&graph),
      uses_(graph.values().size()),
      varies_(graph.values().size()),
      has_gradient_(graph.values().size()),
      is_differentiated_(graph.nodes().size()) {
  FindViews();
  if (training) FindGradients();
  for (int id = 0; id < std::ssize(graph.nodes()); ++id) {
    const ValueIds& inputs = graph.nodes()[id].inputs;
    for (int i = 0; i < inputs.size(); ++i) {
      if (is_use(id, i)) uses_[inputs[i]].push_back({id, i});
    }
  }
}

bool Dataflow::is_use(int node, int input) const {
  return !graph_->nodes()[node].op->sig.inputs[input].is_unread() || gives_gradient(node, input);
}

bool Dataflow::Varies(int id, int input) const {
  const Node& node = graph_->nodes()[id];
  const Reading reading = node.op->sig.inputs[input].reading;
  return varies_[node.inputs[input]] &&
         (reading == Reading::kValues || reading == Reading::kGradient);
}

void Dataflow::FindGradients() {
  const int count = static_cast<int>(graph_->nodes().size());
  for (size_t id = 0; id < varies_.size(); ++id) varies_[id] = graph_->values()[id].takes_gradient;
  for (int id = 0; id < count; ++id) {
    const Node& node = graph_->nodes()[id];
    bool varies = false;
    for (int i = 0; i < node.inputs.size(); ++i) varies |= Varies(id, i);
    for (int i = 0; i < node.outputs.size(); ++i) {
      const OperandInfo& output = node.op->sig.outputs[i];
      varies_[node.outputs[i]] = varies && !node.op->sig.stops_gradient && !output.is_placeholder &&
                                 !IsExact(output.type.dtype);
    }
  }
  loss_ = FindLoss(*graph_);
  if (!varies_[loss_]) {
    Fail(
        "the loss depends on nothing that takes a gradient; plan it for inference, without "
        "training.");
  }
  has_gradient_[loss_] = true;
  for (int id = count - 1; id >= 0; --id) {
    const Node& node = graph_->nodes()[id];
    is_differentiated_[id] =
        std::ranges::any_of(node.outputs, [&](int value) { return has_gradient(value); });
    for (int i = 0; i < node.inputs.size(); ++i) {
      if (gives_gradient(id, i)) has_gradient_[node.inputs[i]] = true;
    }
  }
}

void Dataflow::FindViews() {
  std::vector<OpCost::Result> made_as(graph_->values().size(), OpCost::kNew);
  for (const Node& node : graph_->nodes()) {
    OpCost::Result result = node.op->sig.cost.result;
    const OpCost::Result input = node.inputs.empty() ? OpCost::kNew : made_as[node.inputs[0]];
    if (result == OpCost::kReshaped) {
      result =
          input == OpCost::kStridedView && MergesDims(node.op->sig) ? OpCost::kNew : OpCost::kView;
    }
    is_view_.push_back(result == OpCost::kView || result == OpCost::kStridedView);
    if (result == OpCost::kStridedView && input == OpCost::kNewTransposed) result = OpCost::kNew;
    for (int value : node.outputs) made_as[value] = result == OpCost::kView ? input : result;
  }
}

// An op's gradients do not depend on an addend, on the terms of a sum, or on the one input that
// varies if the op is linear in it.
bool Dataflow::saves_input(int id, int input) const {
  const Node& node = graph_->nodes()[id];
  const Signature& sig = node.op->sig;
  if (!is_differentiated_[id] || is_view_[id] || sig.cost.saves == OpCost::kOutput) return false;
  if (sig.inputs[input].is_unread()) return false;
  if (sig.cost.saves == OpCost::kIndices) return IsExact(sig.inputs[input].type.dtype);
  return !sig.inputs[input].is_addend && !InGroup(sig, input, [&](const LinearGroup& group) {
    for (int i = 0; i < node.inputs.size(); ++i) {
      if (Varies(id, i) && !group.inputs.contains(i) && !sig.inputs[i].is_addend) return false;
    }
    return group.ops.contains(ReduceOp::kSum);
  });
}

bool Dataflow::saves_output(int id) const {
  const OpCost::Saves saves = graph_->nodes()[id].op->sig.cost.saves;
  return is_differentiated_[id] && (saves == OpCost::kOutput || saves == OpCost::kInputsAndOutput);
}

}  // namespace spmd
