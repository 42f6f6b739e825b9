#include "rule/shard.h"

#include "layout/geometry.h"

namespace spmd {

int64_t Shard::size(Factor factor) const {
  return LocalSize(sig().factors[factor.id].size, cuts(factor), mesh(), coords_);
}

int64_t Shard::offset(Factor factor) const {
  if (!sig().factors[factor.id].needs_contiguous &&
      sig().factors[factor.id].kind != FactorKind::kWhole) {
    Fail("the offset of ", sig().FactorName(factor.id),
         " is not defined, as the rule allows strided cuts of it; mark the factor contiguous.");
  }
  if (!is_cut(factor)) return 0;
  return LocalRuns(sig().factors[factor.id].size, cuts(factor), mesh(), coords_)[0].start;
}

Shape Shard::input_shape(int input) const {
  return LocalShape(sig().inputs[input].type.shape, InputLayout(sig(), input, strategy()), mesh(),
                    coords_);
}

Shape Shard::output_shape(int output) const {
  return LocalShape(sig().outputs[output].type.shape, OutputLayout(sig(), output, strategy()),
                    mesh(), coords_);
}

int64_t Shard::index() const {
  int64_t index = 0;
  for (int axis : strategy().factors.cut_axes()) index = index * mesh().size(axis) + coords_[axis];
  return index;
}

std::optional<ReduceOp> Shard::empty_reduction() const {
  for (const Cut& cut : strategy().factors.cuts) {
    const FactorInfo& factor = sig().factors[cut.dim];
    if (factor.leaves_partial() && factor.size > 0 && size({cut.dim}) == 0) return factor.op;
  }
  return std::nullopt;
}

}  // namespace spmd
