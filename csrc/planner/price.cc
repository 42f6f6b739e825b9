#include "planner/price.h"

#include "graph/builder.h"
#include "layout/reshard.h"
#include "planner/estimate.h"

namespace spmd {
namespace {

// One node, whose inputs all take gradients.
GraphPtr GraphOf(const std::shared_ptr<const Op>& op) {
  GraphBuilder builder;
  std::vector<int> tensors;
  for (const Operand& input : op->call.inputs()) {
    tensors.resize(std::max<size_t>(tensors.size(), input.source + 1), kNone);
    tensors[input.source] = builder.AddInput(
        op->InputName(input.index), op->sig.inputs[input.index].type, /*requires_grad=*/true);
  }
  builder.AddOp({op->call.name()}, op, tensors);
  return std::move(builder).Build();
}

}  // namespace

Seconds Price(const Inference& inference, CostModel& costs) {
  const auto& [op, mesh, strategy] = inference.sharded;
  const GraphPtr graph = GraphOf(op);
  InContext([&] { return inference.sharded.op->call.name(); }, [&] { CheckSizesAreKnown(*graph); });
  if (inference.is_backward) {
    const ValueIds& outputs = graph->nodes()[0].outputs;
    return costs.Backward(*graph, Dataflow(*graph, {outputs.begin(), outputs.end()}), 0, strategy);
  }
  Seconds seconds = costs.Forward(*graph, Dataflow(*graph, {}), 0, strategy);
  const std::vector<Spec> needed = inference.inputs();
  for (int i = 0; i < inference.given.size(); ++i) {
    seconds += costs.Reshard(
        needed[i].type, ReshardSteps(needed[i].type, inference.given[i], needed[i].layout, *mesh));
  }
  return seconds;
}

double Price(const Collective& collective, CostModel& costs) {
  AxisSet axes;
  for (const std::string& name : collective.axes) axes.add(costs.mesh().AxisNamed(name));
  return costs.Collective(collective.kind, axes, static_cast<double>(collective.bytes.value_or(0)));
}

}  // namespace spmd
