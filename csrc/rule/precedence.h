// Inference for Paddle's callers. They see only `dims_mapping` and run a stock kernel on the
// shards, so conflicts are settled by precedence, not by cost, and flat layouts stay flat.
#pragma once

#include <span>

#include "rule/op_call.h"
#include "rule/strategy.h"

namespace spmd {

// From the inputs' layouts. Fails on a cut that the signature marks as refused.
Strategy InferForward(const OpCall& call, const Signature& sig, const Mesh& mesh,
                      std::span<const Layout* const> inputs);

// From the outputs' layouts. Null stands for an output that is absent.
Strategy InferBackward(const Signature& sig, const Mesh& mesh,
                       std::span<const Layout* const> outputs);

// Whether each dim has at most one cut, and no stride.
bool IsFlat(const Layout& layout);

}  // namespace spmd
