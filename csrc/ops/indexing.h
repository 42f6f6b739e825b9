#pragma once

#include "ops/common.h"

namespace spmd {

// The dims of `x[indices]`, by NumPy's rules for a list of index tensors and Nones. It binds the
// indices. A bool mask picks a number of elements that only the data tells.
struct AdvancedIndex {
  // `kind` is that of the dims which the indices broadcast to.
  AdvancedIndex(SignatureBuilder& sig, const OpCall& op, FactorKind kind);

  Ints indexed;  // The dims of x that the indices address.
  Factors x;     // Whole along those.
  Factors result;
  int first_dim;  // Where the indices' dims start in the result.
  bool has_mask = false;
};

// The dims of x for an op that pairs its elements with those of `others` along every dim but one.
// A dim whose sizes differ is whole, as is `dim`.
Factors Paired(SignatureBuilder& sig, const Operand& x, int dim, std::span<const Operand> others);

// The dims of such another operand: those of x where they are shared, `along` at `dim`.
Factors PairedWith(SignatureBuilder& sig, const Factors& x, const Operand& other, int dim,
                   Factor along);

}  // namespace spmd
