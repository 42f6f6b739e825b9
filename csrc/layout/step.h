#pragma once

#include <optional>

#include "layout/layout.h"

namespace spmd {

enum class StepKind : uint8_t {
  kSlice,      // Local: keep a part of what is held.
  kToPartial,  // Local: become partial, filling what other ranks contribute with the op's identity.
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kPermute,
};

std::string_view NameOf(StepKind kind);
inline bool IsCollective(StepKind kind) { return kind >= StepKind::kAllReduce; }

// One change of layout, among the ranks that differ only along `axes`.
struct ReshardStep {
  StepKind kind;
  AxisSet axes;
  Layout from, to;
};

// The bytes that the busiest rank sends, by the ring algorithms, or nothing if a size or the dtype
// is unknown. An all-gather and a reduce-scatter pad every shard to the largest.
std::optional<int64_t> BytesSent(const ReshardStep& step, const TensorType& type, const Mesh& mesh);

// The same count for ranking choices, with stand-ins for what is unknown.
double EstimateBytes(StepKind kind, AxisSet axes, const Layout& from, const Layout& to,
                     const TensorType& type, const Mesh& mesh);
double EstimateAllReduceBytes(AxisSet axes, const Layout& layout, const TensorType& type,
                              const Mesh& mesh);

// The estimated bytes of a tensor's largest shard.
double EstimateShardBytes(const TensorType& type, const Layout& layout, const Mesh& mesh);

}  // namespace spmd
