#include "rule/op.h"

#include "layout/reshard.h"
#include "rule/explain.h"

namespace spmd {
namespace {

Signature Describe(const OpCall& call) {
  return InContext([&] { return FormatCall(call); },
                   [&] { return call.overload().describe(call); });
}

}  // namespace

Op::Op(RulePtr rule, const Arguments& arguments)
    : call(std::move(rule), arguments), sig(Describe(call)) {}

void AppendCollectives(std::vector<Collective>& out, std::span<const ReshardStep> steps,
                       const TensorType& type, const Mesh& mesh, const std::string& reason,
                       const std::string& node) {
  for (const ReshardStep& step : steps) {
    if (!IsCollective(step.kind)) continue;
    std::optional<ReduceOp> op;
    if (step.kind == StepKind::kAllReduce || step.kind == StepKind::kReduceScatter) {
      op = step.from.op;
    }
    out.push_back({step.kind, mesh.names(step.axes), BytesSent(step, type, mesh), op, node, reason,
                   /*is_backward=*/false, mesh.shared_from_this()});
  }
}

const KernelChoice* ShardedOp::kernel() const {
  const KernelChoice& choice = op->sig.kernel;
  for (const Cut& cut : strategy.factors.cuts) {
    if (choice.factors.contains({cut.dim}) && mesh->size(cut.axis) > 1) return &choice;
  }
  return nullptr;
}

void ShardedOp::AppendMoves(std::vector<Collective>& out, int i, const Layout& given,
                            const std::string& node) const {
  if (op->sig.inputs[i].is_unread()) return;
  const Spec needed = input(i);
  for (const ReshardStep& step : ReshardSteps(needed.type, given, needed.layout, *mesh)) {
    if (!IsCollective(step.kind)) continue;
    AppendCollectives(out, {&step, 1}, needed.type, *mesh, ExplainMove(*this, i, given, step.axes),
                      node);
  }
}

void ShardedOp::AppendStatistics(std::vector<Collective>& out, const std::string& node,
                                 bool is_backward) const {
  const auto& statistics = op->sig.statistics;
  for (int i = 0; i < statistics.size(); ++i) {
    const Statistic& statistic = statistics[is_backward ? statistics.size() - 1 - i : i];
    if (is_backward && !statistic.has_gradient()) continue;
    Layout pending = Layout::Replicated(1);
    pending.SetPartial(StatisticAxes(statistic, strategy, *mesh), statistic.op);
    if (pending.partial.empty()) continue;
    const ReshardStep step = {StepKind::kAllReduce, pending.partial, pending,
                              Layout::Replicated(1)};
    TensorType buffer = StatisticBuffer(op->sig, statistic, strategy, *mesh);
    // A custom rule need not state the dtype.
    if (op->call.schema().is_custom && buffer.dtype == DType::kUnknown) buffer.dtype = DType::kF32;
    AppendCollectives(out, {&step, 1}, buffer, *mesh,
                      Cat(op->call.name(), " combines ", is_backward ? "the gradient of " : "",
                          statistic.name, " across its shards"),
                      node);
    out.back().is_backward = is_backward;
  }
}

}  // namespace spmd
