// The answers to questions about one op, or one reshard, outside any graph.
#pragma once

#include <vector>

#include "rule/op.h"

namespace spmd {

// How an op runs on inputs that come in given layouts.
struct Inference {
  ShardedOp sharded;
  SmallVector<Layout, 3> given;  // The inputs' layouts before any move.

  // The spec that an input must be brought to. An unread one stays as it is given.
  Spec input(int i) const;
  // The collectives that move the inputs, and then those inside the op.
  std::vector<Collective> collectives() const;
};

// The cheapest way to run an op on inputs in these layouts.
Inference Infer(std::shared_ptr<const Op> op, MeshPtr mesh, std::span<const Layout* const> inputs);

// One inference for each of `AllStrategies`, with its inputs already in place. An input of which
// the op reads only the dtype keeps its layout in `inputs`.
std::vector<Inference> AllInferences(std::shared_ptr<const Op> op, MeshPtr mesh,
                                     std::span<const Layout* const> inputs);

// The cheapest collectives from one spec to another. Fails unless they differ only in layout.
std::vector<Collective> ReshardCollectives(const Spec& src, const Spec& dst);
// The same as steps, the local ones included.
std::vector<ReshardStep> ReshardSteps(const Spec& src, const Spec& dst);

}  // namespace spmd
