// Ops that read elements by index.
#include "ops/indexing.h"

namespace spmd {
namespace {

// out[i, j] = x[i, index[i, j]], for dim 1.
Signature Gather(const OpCall& op) {
  const Operand &x = op.input("x"), &index = op.input("index");
  CheckIndices(op, index);
  const int dim = op.Dim("dim", x.rank());
  SignatureBuilder sig(op);
  Factors dims = Paired(sig, x, dim, {&index, 1});
  const Factors picked = PairedWith(sig, dims, index, dim, sig.Map("index"));
  if (x.rank() > 0) {
    dims[dim] = Rows(sig, x, dim);
    LookupKernel(sig, dims[dim], index, 0);
  }
  sig.Input(x, dims);
  sig.Input(index, picked);
  sig.Output("out", picked, x.dtype());
  sig.LinearIn({x}, ReduceOps::Any());
  return sig.Build();
}

// The same, with the operands broadcast along the other dims.
Signature TakeAlong(const OpCall& op) {
  const Operand &x = op.input("x", 1), &index = op.input("index", x.rank(), x.rank());
  CheckIndices(op, index);
  const int dim = op.Dim("dim", x.rank());
  Shape shape = x.shape();
  shape[dim] = 1;
  SignatureBuilder sig(op);
  const Factors dims = sig.Map("d", Broadcast(shape, index.shape()));
  sig.BroadcastInput(x, dims.With(dim, sig.Whole(x.size(dim))));
  sig.BroadcastInput(index, dims);
  sig.Output("out", dims, x.dtype());
  sig.LinearIn({x}, ReduceOps::Any());
  return sig.Build();
}

// The ranks that one spelling of index_select takes.
struct SelectForm {
  int min_x_rank;
  int max_index_rank;  // An index of rank 2 is a column, [n, 1].
  bool scalar_index_keeps_dim;
};

// out[i, j, k] = x[i, index[j], k], for dim 1.
Signature IndexSelect(const OpCall& op, SelectForm form) {
  const Operand &x = op.input("x", form.min_x_rank),
                &index = op.input("index", 0, form.max_index_rank);
  CheckIndices(op, index);
  const int dim = op.Dim("dim", x.rank());
  SignatureBuilder sig(op);
  if (x.rank() == 0) {
    for (const Operand& input : op.inputs()) sig.WholeInput(input);
    sig.Output("out", {}, x.dtype());
    return sig.Build();
  }
  const Factors dims = sig.Map("d", x.shape()).With(dim, Rows(sig, x, dim));
  Factors index_dims, picked;
  if (index.rank() > 0) index_dims = picked = {sig.Map("index")};
  if (index.rank() == 0 && form.scalar_index_keeps_dim) picked = {sig.Whole(1)};
  if (index.rank() == 2) index_dims.push_back(sig.Whole(1));
  sig.Input(x, dims);
  sig.Input(index, index_dims);
  sig.Output("out", {dims.slice(0, dim), picked, dims.from(dim + 1)}, x.dtype());
  sig.LinearIn({x}, ReduceOps::Any());
  if (index.rank() < 2) LookupKernel(sig, dims[dim], index, dim);
  if (index.rank() == 2) sig.info(dims[dim]).kind = kWhole;
  return sig.Build();
}

Signature Index(const OpCall& op) {
  const Operand& x = op.input("x");
  SignatureBuilder sig(op);
  AdvancedIndex index(sig, op, kMap);
  if (index.indexed.size() == 1 && !index.has_mask) {
    const int dim = static_cast<int>(index.indexed[0]);
    index.x[dim] = Rows(sig, x, dim);
    LookupKernel(sig, index.x[dim], op.inputs("indices")[0], index.first_dim, /*wraps=*/true);
  }
  sig.Input(x, index.x);
  sig.Output("out", index.result, x.dtype());
  sig.LinearIn({x}, ReduceOps::Any());
  return sig.Build();
}

// The last dim of `index` holds coordinates in the leading dims of x. Given `updates`, this adds
// them there, in place of reading.
Signature ByCoordinates(const OpCall& op) {
  const Operand &x = op.input("x"), &index = op.input("index", 1);
  CheckIndices(op, index);
  const int64_t depth = index.size(-1);
  if (depth < 0 || depth > x.rank()) {
    Fail("the last dim of index must have a size from 0 to ", x.rank(), ", got ", depth, ".");
  }
  const bool adds = op.has_input("updates");
  SignatureBuilder sig(op);
  const Factors dims = WholeAlong(sig, x.shape(), Range(0, depth));
  const Factors picked = sig.Add("index", adds ? kReduce : kMap, index.shape().drop_back());
  const Factors slices = {picked, dims.from(static_cast<int>(depth))};
  sig.Input(index, {picked, sig.Whole(depth)});
  if (adds) {
    sig.Addend(x, dims);
    sig.Input("updates", slices);
    sig.Output("out", dims, x.dtype());
    sig.LinearIn({"updates"});
  } else {
    sig.Input(x, dims);
    sig.Output("out", slices, x.dtype());
    sig.LinearIn({x});
  }
  return sig.Build();
}

}  // namespace

void AddGatherRules(Registry& rules) {
  rules.Add(
      "gather index_select", "Tensor x, Tensor index, int dim|axis=0",
      With(IndexSelect,
           SelectForm{.min_x_rank = 1, .max_index_rank = 2, .scalar_index_keeps_dim = false}));
  rules.Add("take_along_axis", "Tensor x|arr, Tensor index|indices, int dim|axis", Gather);
  rules.Add("gather_nd", "Tensor x, Tensor index", ByCoordinates);
  rules.Add("scatter_nd_add", "Tensor x, Tensor index, Tensor updates", ByCoordinates);

  rules.Aten("gather", "Tensor self, int dim, Tensor index, bool sparse_grad=False", Gather);
  rules.Aten("take_along_dim", "Tensor self, Tensor index|indices, int dim", TakeAlong);
  rules.Aten(
      "index_select", "Tensor self, int dim, Tensor index",
      With(IndexSelect,
           SelectForm{.min_x_rank = 0, .max_index_rank = 1, .scalar_index_keeps_dim = true}));
  rules.Aten("index _unsafe_index", "Tensor self, Tensor?[] indices", Index);
}

}  // namespace spmd
