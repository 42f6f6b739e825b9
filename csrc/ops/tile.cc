// Ops that repeat elements. A rank can make its own share of the copies.
#include "ops/common.h"

namespace spmd {
namespace {

Signature Expand(const OpCall& op) {
  const Operand& x = op.input("x");
  Shape shape = op.has_input("y") ? op.input("y").shape() : op.IntList("size");
  const int added = shape.size() - x.rank();
  if (added < 0) Fail("the target shape ", shape, " has fewer dims than x.");
  for (int dim = 0; dim < shape.size() && !op.has_input("y"); ++dim) {
    if (shape[dim] == -1 && dim < added) Fail("a new dim's size cannot be -1.");
    if (shape[dim] == -1) shape[dim] = x.size(dim - added);
  }
  SignatureBuilder sig(op);
  const Factors dims = sig.Map("d", shape);
  sig.cost().result = shape == x.shape() ? OpCost::kView : OpCost::kStridedView;
  sig.BroadcastInput(x, dims);
  sig.Output("out", dims, x.dtype());
  sig.LinearIn({x}, ReduceOps::Any());
  if (op.has_input("y")) {
    sig.Input("y", dims);
    sig.ShapeOnly("y");
  }
  if (!op.IntList("size").empty()) sig.BindOutputShape("size");
  return sig.Build();
}

// Each dim of the result is [copies, size].
Signature Tile(const OpCall& op) {
  const Operand& x = op.input("x");
  Ints repeats = op.IntList("repeats");
  while (repeats.size() < x.rank()) repeats.insert(0, 1);
  SignatureBuilder sig(op);
  Factors sizes, copies, result;
  for (int dim = 0; dim < repeats.size(); ++dim) {
    if (repeats[dim] < 0) {
      Fail(op.ShownName("repeats"), " cannot be negative, got ", repeats[dim], ".");
    }
    const int source = dim - (repeats.size() - x.rank());
    const bool is_unit = source < 0 || (x.size(source) == 1 && repeats[dim] != 1);
    const Factor size = is_unit ? sig.Whole(1) : sig.Map("d", x.size(source));
    copies.push_back(repeats[dim] == 1 ? sig.Whole(1) : sig.Map("copies", repeats[dim]));
    if (source >= 0) sizes.push_back(size);
    result.push_back(sig.Product({copies.back(), size}));
  }
  sig.Input(x, sizes);
  sig.Output("out", result);
  LinearInAll(sig, op);
  sig.Bind("repeats", [copies](const Shard& shard) {
    Ints local;
    for (Factor factor : copies) local.push_back(shard.size(factor));
    return local;
  });
  return sig.Build();
}

// A stock kernel would make all the copies.
constexpr PaddlePolicy kTilePolicy = {.cuts = {{"copies", kReshard}}};

// The dim becomes [size, copies]. With no dim, the tensor is flattened first.
Signature Interleave(const OpCall& op) {
  const Operand& x = op.input("x");
  const int64_t count = IntAtLeast(op, "repeats", 0);
  SignatureBuilder sig(op);
  const Factors dims = sig.Map("d", x.shape());
  const Factor copies = count == 1 ? sig.Whole(1) : sig.Map("copies", count);
  sig.Input(x, dims);
  if (op.has_attr("dim") && x.rank() > 0) {
    const int dim = op.Dim("dim", x.rank());
    if (x.size(dim) == 1) sig.info(dims[dim]).kind = kWhole;
    sig.Output("out", dims.With(dim, sig.Product({dims[dim], copies})));
  } else {
    sig.Output("out", {sig.Product({dims, copies})});
  }
  LinearInAll(sig, op);
  sig.Bind("repeats", [copies](const Shard& shard) { return shard.size(copies); });
  sig.Bind("output_size", [](const Shard&) { return Attr(); });
  return sig.Build();
}

}  // namespace

void AddTileRules(Registry& rules) {
  rules.Add("expand", "Tensor x, int[] size|shape", Expand);
  rules.Add("expand_as expand_as_v2", "Tensor x, Tensor? y, int[] size|target_shape=[]", Expand);
  rules.Add("tile", "Tensor x, int[] repeats|repeat_times", Tile, kTilePolicy);

  rules.Aten("expand broadcast_to", "Tensor self, int[] size, bool implicit=False", Expand);
  rules.Aten("expand_as", "Tensor self, Tensor y|other", Expand);
  rules.Aten("repeat", "Tensor self, int[] repeats", Tile, kTilePolicy);
  rules.Aten("tile", "Tensor self, int[] repeats|dims", Tile, kTilePolicy);
  rules.Aten("repeat_interleave", "Tensor self, int repeats, int? dim, int? output_size",
             Interleave);
}

}  // namespace spmd
