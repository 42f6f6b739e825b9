// The one cost model: a roofline for each op, and latency plus bandwidth for each collective.
#pragma once

#include <array>
#include <unordered_map>

#include "graph/dataflow.h"
#include "layout/step.h"
#include "rule/flops.h"

namespace spmd {

struct Link {
  double latency;    // Seconds for each of the log2(n) rounds of a collective over n ranks.
  double bandwidth;  // Bytes a second that one device can send.
};

struct Cluster {
  int64_t devices_per_node;
  std::array<double, static_cast<int>(DType::kC128) + 1> flops;  // For a product of each dtype.
  double memory_bandwidth;
  Link inside, between;  // Nodes.
  int optimizer_states;  // Values that the optimizer keeps for each parameter.
};

struct Seconds {
  double compute = 0, communication = 0;

  double total() const { return compute + communication; }
  void operator+=(const Seconds& other) {
    compute += other.compute;
    communication += other.communication;
  }
};

class CostModel {
 public:
  CostModel(const Cluster& cluster, const Mesh& mesh) : cluster_(cluster), mesh_(mesh) {}

  const Mesh& mesh() const { return mesh_; }
  double Bytes(const TensorType& type, const Layout& layout) const {
    return EstimateShardBytes(type, layout, mesh_);
  }

  double Collective(StepKind kind, AxisSet axes, double bytes);
  Seconds Reshard(const TensorType& type, std::span<const ReshardStep> steps);
  Seconds Forward(const Graph& graph, const Dataflow& flow, int node, const Strategy& strategy);
  Seconds Backward(const Graph& graph, const Dataflow& flow, int node, const Strategy& strategy);

  // The optimizer's states and, for a parameter narrower than f32, a master copy. All are f32.
  double OptimizerBytes(const TensorType& type, const Layout& layout) const;
  // Unfused, the optimizer makes two temporaries for each parameter in turn.
  double UpdateBytes(const TensorType& type, const Layout& layout) const;

 private:
  // The nodes that the most scattered group along `axes` lies on.
  int64_t NodesSpanned(AxisSet axes);
  double Roofline(const Signature& sig, const Strategy& strategy, int products, double bytes) const;
  double Statistics(const Signature& sig, const Strategy& strategy, bool is_backward);

  const Cluster& cluster_;
  const Mesh& mesh_;
  std::unordered_map<uint32_t, int64_t> nodes_spanned_;
};

}  // namespace spmd
