// Inference for Paddle's callers. They see only `dims_mapping` and run a stock kernel on the
// shards, so conflicts are settled by the op's PaddlePolicy, not by cost. If `dims_mapping` can
// show the layouts that they give, it can show those that they get.
#pragma once

#include <span>

#include "rule/op.h"

namespace spmd {

// From the inputs' layouts. Fails on a cut that the policy refuses.
Strategy InferForward(const Op& op, const Mesh& mesh, std::span<const Layout* const> inputs);

// From the outputs' layouts. Null stands for an output that is absent.
Strategy InferBackward(const Op& op, const Mesh& mesh, std::span<const Layout* const> outputs);

// For the op's backward, from the inputs' layouts and then those of the outputs' gradients, among
// which null stands for one that is absent. It makes no cut that leaves a pending max, min or prod.
Strategy InferGradient(const Op& op, const Mesh& mesh, std::span<const Layout* const> inputs,
                       std::span<const Layout* const> gradients);

// The layouts in which that backward takes an output's gradient, and gives an input's.
Layout OutputGradientLayout(const Signature& sig, int output, const Strategy& strategy);
Layout InputGradientLayout(const Signature& sig, int input, const Strategy& strategy);

}  // namespace spmd
