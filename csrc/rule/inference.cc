#include "rule/inference.h"

#include "layout/reshard.h"
#include "layout/text.h"
#include "rule/cheapest.h"

namespace spmd {

Spec Inference::input(int i) const {
  const auto& [op, mesh, strategy] = sharded;
  return {op->sig.inputs[i].type, NeededLayout(op->sig, i, strategy, given[i]), mesh};
}

std::vector<Collective> Inference::collectives() const {
  std::vector<Collective> all;
  for (int i = 0; i < given.size(); ++i) sharded.AppendMoves(all, i, given[i]);
  sharded.AppendStatistics(all);
  return all;
}

Inference Infer(std::shared_ptr<const Op> op, MeshPtr mesh, std::span<const Layout* const> inputs) {
  Inference result;
  result.sharded.strategy = Cheapest(op->sig, *mesh, {inputs});
  result.sharded.op = std::move(op);
  result.sharded.mesh = std::move(mesh);
  for (const Layout* layout : inputs) result.given.push_back(*layout);
  return result;
}

std::vector<Inference> AllInferences(std::shared_ptr<const Op> op, MeshPtr mesh,
                                     std::span<const Layout* const> inputs) {
  const Signature& sig = op->sig;
  std::vector<Inference> all;
  for (const Strategy& strategy : AllStrategies(sig, *mesh)) {
    Inference& each = all.emplace_back();
    each.sharded = {op, mesh, strategy};
    for (int i = 0; i < sig.inputs.size(); ++i) {
      const bool stays = sig.inputs[i].reading == Reading::kDType;
      each.given.push_back(stays ? *inputs[i] : InputLayout(sig, i, strategy));
    }
  }
  return all;
}

std::vector<ReshardStep> ReshardSteps(const Spec& src, const Spec& dst) {
  if (src.mesh != dst.mesh) {
    Fail("reshard_steps: src is on mesh ", *src.mesh, " and dst on mesh ", *dst.mesh,
         "; both must be on the same mesh.");
  }
  const bool dtypes_agree = src.type.dtype == dst.type.dtype || src.type.dtype == DType::kUnknown ||
                            dst.type.dtype == DType::kUnknown;
  if (src.type.shape != dst.type.shape || !dtypes_agree) {
    Fail("reshard_steps: src is ", src.type, " and dst is ", dst.type,
         "; both must have the same shape and dtype.");
  }
  return ReshardSteps(src.type, src.layout, dst.layout, *src.mesh);
}

std::vector<Collective> ReshardCollectives(const Spec& src, const Spec& dst) {
  const Mesh* mesh = src.mesh.get();
  std::vector<Collective> collectives;
  for (const ReshardStep& step : ReshardSteps(src, dst)) {
    AppendCollectives(
        collectives, {&step, 1}, src.type, *mesh,
        Cat("takes ", FormatLayout(step.from, mesh), " to ", FormatLayout(step.to, mesh)));
  }
  return collectives;
}

}  // namespace spmd
