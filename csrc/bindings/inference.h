#pragma once

#include "bindings/types.h"
#include "rule/inference.h"

namespace spmd::python {

// What `infer` returns, and what runs a plan's node.
using PyInference = Inference;
template <>
inline constexpr bool kIsNative<Inference> = true;

}  // namespace spmd::python
