#include "graph/buckets.h"

#include "layout/reshard.h"

namespace spmd {

Buckets::Buckets(const Plan& plan) : plan_(plan) {
  for (const Value& value : plan.graph->values()) {
    if (value.kind == ValueKind::kParameter) {
      capacity_ += EstimateShardBytes(value.type, {}, *plan.mesh);
    }
  }
  capacity_ = std::clamp<double>(capacity_ / 32, 2 << 20, 25 << 20);
}

int Buckets::Add(int value, const Layout& from, const Layout& to) {
  const TensorType& type = plan_.graph->values()[value].type;
  const std::vector<ReshardStep> steps = ReshardSteps(type, from, to, *plan_.mesh);
  if (steps.empty()) return kNoBucket;
  const ReshardStep& last = steps.back();
  const bool gathers = last.kind == StepKind::kAllGather;
  const bool reduces = last.kind == StepKind::kAllReduce || last.kind == StepKind::kReduceScatter;
  const double bytes = EstimateShardBytes(type, gathers ? last.to : last.from, *plan_.mesh);
  if (!(gathers || reduces) || last.from.op != ReduceOp::kSum || bytes > capacity_) {
    return kNoBucket;
  }

  auto bucket = std::ranges::find_if(open_, [&](const Open& open) {
    return open.kind == last.kind && open.axes == last.axes && open.dtype == type.dtype;
  });
  if (bucket == open_.end()) {
    bucket = open_.insert(bucket, {last.kind, last.axes, type.dtype, count_++, 0});
  }
  if (bucket->bytes + bytes > capacity_) *bucket = {last.kind, last.axes, type.dtype, count_++, 0};
  bucket->bytes += bytes;
  return bucket->id;
}

}  // namespace spmd
