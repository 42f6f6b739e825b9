#pragma once

#include "rule/builder.h"
#include "rule/op.h"

namespace spmd {

// One rank's part of an op under a strategy: what bindings and sharded kernels ask about.
// Factors here are plain ones, not products.
class Shard {
 public:
  Shard(ShardedOp sharded, int64_t rank)
      : sharded_(std::move(sharded)), coords_(mesh().CoordsOf(rank)) {}

  const Op& op() const { return *sharded_.op; }

  bool is_cut(Factor factor) const { return Pieces(cuts(factor), mesh()) > 1; }
  int64_t size(Factor factor) const;
  // Where the rank's run of a factor starts. The factor must be marked `needs_contiguous`.
  int64_t offset(Factor factor) const;
  Shape input_shape(int input) const;
  Shape output_shape(int output) const;

  // Equal on ranks that do the same work, and different on all others.
  int64_t index() const;
  // The reduction for which this rank has no terms, if there is one.
  std::optional<ReduceOp> empty_reduction() const;

 private:
  const Signature& sig() const { return sharded_.op->sig; }
  const Strategy& strategy() const { return sharded_.strategy; }
  const Mesh& mesh() const { return *sharded_.mesh; }
  std::span<const Cut> cuts(Factor factor) const { return strategy().factors.CutsOf(factor.id); }

  ShardedOp sharded_;
  Coords coords_;
};

}  // namespace spmd
