#pragma once

#include "bindings/types.h"
#include "rule/op.h"

namespace spmd::python {

// What `infer` returns, and what runs a plan's node.
struct PyInference {
  ShardedOp sharded;
  SmallVector<Layout, 3> given;  // The inputs' layouts before any move.
};

}  // namespace spmd::python
