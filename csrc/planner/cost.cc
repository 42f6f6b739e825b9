#include "planner/cost.h"

#include "program/memory.h"

namespace spmd {
namespace {

bool IsTable(const Signature& sig, const OperandInfo& input) {
  return !Multiplies(sig) && std::ranges::any_of(input.parts, [&](const Part& part) {
    return sig.factors[part.factor].kind == FactorKind::kLookup;
  });
}

}  // namespace

int64_t CostModel::NodesSpanned(AxisSet axes) {
  const auto [known, is_new] = nodes_spanned_.try_emplace(axes.bits(), 1);
  if (!is_new) return known->second;
  std::vector<std::pair<int64_t, int64_t>> places;  // Each rank's group and node.
  for (int64_t position = 0; position < std::ssize(mesh_.ranks()); ++position) {
    int64_t group = position, stride = 1;
    for (int axis = mesh_.ndim() - 1; axis >= 0; stride *= mesh_.size(axis--)) {
      if (axes.contains(axis)) group -= position / stride % mesh_.size(axis) * stride;
    }
    places.push_back({group, mesh_.ranks()[position] / cluster_.devices_per_node});
  }
  std::ranges::sort(places);
  places.erase(std::unique(places.begin(), places.end()), places.end());
  for (size_t i = 1, run = 1; i < places.size(); ++i) {
    run = places[i].first == places[i - 1].first ? run + 1 : 1;
    known->second = std::max<int64_t>(known->second, run);
  }
  return known->second;
}

double CostModel::Collective(StepKind kind, AxisSet axes, double bytes) {
  const int64_t count = mesh_.size(axes), nodes = NodesSpanned(axes);
  const double rounds =
      kind == StepKind::kPermute ? 1 : std::bit_width(static_cast<uint64_t>(count - 1));
  const double inside = bytes / cluster_.inside.bandwidth;
  if (nodes == 1) return rounds * cluster_.inside.latency + inside;
  // A ring leaves each node once, and the group's members there share that hop among their links.
  // In an all-to-all, each sends its own pieces to other nodes.
  const double members = static_cast<double>(count) / static_cast<double>(nodes);
  double crossing = bytes / members;
  if (kind == StepKind::kAllToAll) {
    crossing = bytes * (count - members) / static_cast<double>(count - 1);
  }
  if (kind == StepKind::kPermute) crossing = bytes;
  return rounds * cluster_.between.latency +
         std::max(inside, crossing / cluster_.between.bandwidth);
}

Seconds CostModel::Reshard(const TensorType& type, std::span<const ReshardStep> steps) {
  Seconds seconds;
  for (const ReshardStep& step : steps) {
    if (IsCollective(step.kind)) {
      seconds.communication +=
          Collective(step.kind, step.axes,
                     EstimateBytes(step.kind, step.axes, step.from, step.to, type, mesh_));
    } else if (step.kind == StepKind::kToPartial) {
      seconds.compute += Bytes(type, step.to) / cluster_.memory_bandwidth;
    }
  }
  return seconds;
}

double CostModel::Roofline(const Signature& sig, const Strategy& strategy, int products,
                           double bytes) const {
  const double rate = cluster_.flops[static_cast<int>(sig.outputs[0].type.dtype)];
  return std::max(products * Flops(sig, strategy, mesh_) / rate, bytes / cluster_.memory_bandwidth);
}

double CostModel::Statistics(const Signature& sig, const Strategy& strategy, bool is_backward) {
  double seconds = 0;
  for (const Statistic& statistic : sig.statistics) {
    const AxisSet axes = StatisticAxes(statistic, strategy, mesh_);
    if (axes.empty() || (is_backward && !statistic.has_gradient())) continue;
    const TensorType buffer = StatisticBuffer(sig, statistic, strategy, mesh_);
    seconds +=
        Collective(StepKind::kAllReduce, axes, EstimateAllReduceBytes(axes, {}, buffer, mesh_));
  }
  return seconds;
}

Seconds CostModel::Forward(const Graph& graph, const Dataflow& flow, int node,
                           const Strategy& strategy) {
  if (flow.is_view(node)) return {};
  const Signature& sig = graph.nodes()[node].op->sig;
  double written = 0, read = 0;
  for (int i = 0; i < sig.outputs.size(); ++i) {
    written += Bytes(sig.outputs[i].type, OutputLayout(sig, i, strategy));
  }
  for (int i = 0; i < sig.inputs.size(); ++i) {
    if (sig.inputs[i].is_unread()) continue;
    const double bytes = Bytes(sig.inputs[i].type, InputLayout(sig, i, strategy));
    read += IsTable(sig, sig.inputs[i]) ? std::min(bytes, written) : bytes;
  }
  return {Roofline(sig, strategy, 1, read + written + SavedCopyBytes(sig, strategy, mesh_)),
          Statistics(sig, strategy, false)};
}

Seconds CostModel::Backward(const Graph& graph, const Dataflow& flow, int node,
                            const Strategy& strategy) {
  if (flow.is_view(node) || !flow.is_differentiated(node)) return {};
  const Signature& sig = graph.nodes()[node].op->sig;
  double bytes = SavedCopyBytes(sig, strategy, mesh_);
  int products = 0;
  for (int i = 0; i < sig.outputs.size(); ++i) {
    bytes +=
        (1 + flow.saves_output(node)) * Bytes(sig.outputs[i].type, OutputLayout(sig, i, strategy));
  }
  for (int i = 0; i < sig.inputs.size(); ++i) {
    bytes += (flow.gives_gradient(node, i) + flow.saves_input(node, i)) *
             Bytes(sig.inputs[i].type, InputLayout(sig, i, strategy));
    products += flow.gives_gradient(node, i) && !sig.inputs[i].is_addend;
  }
  return {Roofline(sig, strategy, std::min(products, kMostBackwardProducts), bytes),
          flow.gives_gradient(node, 0) ? Statistics(sig, strategy, true) : 0};
}

double CostModel::OptimizerBytes(const TensorType& type, const Layout& layout) const {
  const TensorType wide = {type.shape, Promote(type.dtype, DType::kF32)};
  return Bytes(wide, layout) * (cluster_.optimizer_states + (wide.dtype != type.dtype));
}

double CostModel::UpdateBytes(const TensorType& type, const Layout& layout) const {
  return std::min(OptimizerBytes(type, layout), 2 * Bytes({type.shape, DType::kF32}, layout));
}

}  // namespace spmd
