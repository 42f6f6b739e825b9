#include "ops/indexing.h"

namespace spmd {
namespace {

bool IsMask(const Operand& index) {
  return index.dtype() == DType::kBool || index.dtype() == DType::kU8;
}

}  // namespace

AdvancedIndex::AdvancedIndex(SignatureBuilder& sig, const OpCall& op, FactorKind kind) {
  const Operand& source = op.input("x");
  const std::span<const Operand> indices = op.inputs("indices");
  Shape picked;
  int extra = 0;  // A mask addresses as many dims as it has.
  for (const Operand& index : indices) {
    CheckIndices(op, index);
    has_mask |= IsMask(index);
    const int count = IsMask(index) ? index.rank() : 1;
    indexed.append(Range(index.element + extra, index.element + extra + count));
    extra += count - 1;
    picked = Broadcast(picked, IsMask(index) ? Shape{kUnknownSize} : index.shape());
  }
  if (indexed.empty() || indexed.back() >= source.rank()) {
    Fail("the indices do not fit a tensor of rank ", source.rank(), ".");
  }

  x = WholeAlong(sig, source.shape(), indexed);
  const Factors dims = sig.Add("index", has_mask ? kWhole : kind, picked);
  for (const Operand& index : indices) {
    if (IsMask(index)) {
      sig.WholeInput(index);
    } else {
      sig.BroadcastInput(index, dims);
    }
  }
  const bool are_adjacent = indexed.back() - indexed[0] + 1 == indexed.size();
  first_dim = are_adjacent ? static_cast<int>(indexed[0]) : 0;
  const Factors rest = Reduced(sig, x, indexed, false);
  result = {rest.slice(0, first_dim), dims, rest.from(first_dim)};
}

Factors Paired(SignatureBuilder& sig, const Operand& x, int dim, std::span<const Operand> others) {
  Ints whole = {dim};
  for (const Operand& other : others) {
    for (int d = 0; d < x.rank(); ++d) {
      if (other.rank() != x.rank() || other.size(d) != x.size(d)) whole.push_back(d);
    }
  }
  return WholeAlong(sig, x.shape(), whole);
}

Factors PairedWith(SignatureBuilder& sig, const Factors& x, const Operand& other, int dim,
                   Factor along) {
  if (other.rank() != x.size()) {
    if (std::max(other.rank(), x.size()) > 1 && NumElements(other.shape()) != 0) {
      Fail("the index and the source must have the input's rank, ", x.size(), ", got rank ",
           other.rank(), ".");
    }
    return sig.Whole(other.shape());
  }
  Factors dims;
  for (int d = 0; d < x.size(); ++d) {
    dims.push_back(d == dim                        ? along
                   : sig.info(x[d]).kind == kWhole ? sig.Whole(other.size(d))
                                                   : x[d]);
  }
  return dims;
}

}  // namespace spmd
