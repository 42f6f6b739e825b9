// Ops that need one or more dims whole, and work apart on the rest.
#include "ops/common.h"

namespace spmd {
namespace {

enum Outputs { kValues = 1, kIndices = 2, kBoth = 3 };

Signature Cumulate(const OpCall& op, bool is_linear) {
  const Operand& x = op.input("x");
  const bool flattens = op.Bool("flatten");
  SignatureBuilder sig(op);
  const Factors dims =
      flattens ? sig.Whole(x.shape()) : WholeAlong(sig, x.shape(), {op.Dim("dim", x.rank())});
  sig.Input(x, dims);
  sig.Output("out", flattens ? Factors{sig.Product(dims)} : dims,
             op.Get("dtype", IsExact(x.dtype()) ? DType::kI64 : x.dtype()));
  if (is_linear) sig.LinearIn({x});
  return sig.Build();
}

// Sorts, or takes the top k or a running extreme.
Signature Order(const OpCall& op, Outputs outputs) {
  const Operand& x = op.input("x");
  const int dim = op.Dim("dim", x.rank());
  SignatureBuilder sig(op);
  Factors dims = WholeAlong(sig, x.shape(), {dim});
  sig.Input(x, dims);
  if (op.has_attr("k") && x.rank() > 0) {
    const int64_t k = IntAtLeast(op, "k", 0);
    if (x.size(dim) >= 0 && k > x.size(dim)) {
      Fail("k is ", k, ", but dim ", dim, " has only ", Count(x.size(dim), "element"), ".");
    }
    dims[dim] = sig.Whole(k);
  }
  if (outputs & kValues) sig.Output("values", dims);
  if (outputs & kIndices) sig.Output("indices", dims, op.Get("dtype", DType::kI64));
  return sig.Build();
}

// Rolls or flips. A roll with no dims works on the flattened tensor.
Signature Rearrange(const OpCall& op) {
  const Operand& x = op.input("x");
  Ints moved;
  for (int64_t dim : op.IntList("dims")) moved.push_back(op.WrapDim("dims", dim, x.rank()));
  if (op.has_attr("shifts") && op.IntList("shifts").size() != std::max(1, moved.size())) {
    Fail("shifts needs one entry for each of ", op.ShownName("dims"), ", got ",
         op.IntList("shifts"), ".");
  }
  if (moved.empty() && op.has_attr("shifts")) moved = Range(0, x.rank());
  SignatureBuilder sig(op);
  const Factors dims = WholeAlong(sig, x.shape(), moved);
  sig.Input(x, dims);
  sig.Output("out", dims);
  LinearInAll(sig, op);
  return sig.Build();
}

Signature Differences(const OpCall& op) {
  const Operand& x = op.input("x", 1);
  const int dim = op.Dim("dim", x.rank());
  const int64_t order = IntAtLeast(op, "n", 0);
  SignatureBuilder sig(op);
  const Factors dims = WholeAlong(sig, x.shape(), {dim});
  int64_t length = 0;
  for (const Operand& input : op.inputs()) {
    sig.Input(input, dims.With(dim, sig.Whole()));
    if (order > 0 || &input == &x) length = AddSizes(length, input.size(dim));
  }
  sig.Output("out",
             dims.With(dim, sig.Whole(length < 0 ? length : std::max<int64_t>(0, length - order))));
  LinearInAll(sig, op, kSum);
  return sig.Build();
}

// The place of each value in a sorted last dim, which is a sum over that dim's pieces.
Signature Search(const OpCall& op) {
  const Operand &sorted = op.input("sorted", 1),
                &x = op.input("x", sorted.rank() > 1 ? sorted.rank() : 0);
  SignatureBuilder sig(op);
  const Factors dims = sig.Map("d", x.shape());
  sig.Input(x, dims);
  sig.Input(sorted, {dims.slice(0, sorted.rank() - 1), sig.Reduce("sorted")});
  sig.Output("out", dims, op.Bool("out_int32") ? DType::kI32 : DType::kI64);
  return sig.Build();
}

// Draws from each row of weights.
Signature Multinomial(const OpCall& op) {
  SignatureBuilder sig(op);
  const Factors rows = sig.Map("batch", op.input("x", 1, 2).shape().drop_back());
  sig.Input("x", {rows, sig.Whole()});
  sig.Output("out", {rows, sig.Whole(IntAtLeast(op, "num_samples", 1))}, DType::kI64);
  sig.Random();
  return sig.Build();
}

// Mamba-2's recurrence: state = exp(dt a) state + dt x b, and out = state c. Heads come in groups
// that share b and c.
Signature SelectiveScan(const OpCall& op) {
  const Operand &x = op.input("x", 4, 4), &b = op.input("b", 4, 4);
  SignatureBuilder sig(op);
  const Factor batch = sig.Map("batch"), time = sig.Whole(), features = sig.Map("features"),
               state = sig.Reduce("state");
  const Factor groups = b.size(2) == 1 ? sig.Whole(1) : sig.Map("groups", b.size(2));
  const Factor heads = sig.Product({groups, sig.Map("heads")});
  sig.Input(x, {batch, time, heads, features});
  sig.Input("dt", {batch, time, heads});
  sig.Input("a", {heads});
  for (const char* name : {"b", "c"}) sig.Input(name, {batch, time, groups, state});
  sig.Output("out", {batch, time, heads, features}, x.dtype());
  for (const char* name : {"x", "b", "c"}) sig.LinearIn({name});
  sig.Multiplies({batch, time, heads, features, state}, 3);
  return sig.Build();
}

enum Transform { kComplexToComplex, kRealToComplex, kComplexToReal };

Signature Fourier(const OpCall& op, Transform transform) {
  const Operand& x = op.input("x", 1);
  const Ints transformed = op.DimList("dim", x.rank());
  SignatureBuilder sig(op);
  Factors dims = WholeAlong(sig, x.shape(), transformed);
  sig.Input(x, dims);
  if (!transformed.empty()) {
    const int last = static_cast<int>(transformed.back());
    if (op.Bool("onesided") && x.size(last) >= 0) dims[last] = sig.Whole(x.size(last) / 2 + 1);
    if (transform == kComplexToReal) dims[last] = sig.Whole(IntAtLeast(op, "last_dim_size", 1));
  }
  sig.Output("out", dims, transform == kComplexToReal ? RealPart(x.dtype()) : ComplexOf(x.dtype()));
  sig.LinearIn({x});
  return sig.Build();
}

}  // namespace

void AddScanRules(Registry& rules) {
  rules.Add(
      "cumsum",
      "Tensor x, int dim|axis=-1, bool flatten=False, bool exclusive=False, bool reverse=False",
      With(Cumulate, true));
  rules.Add("cummax cummin", "Tensor x, int dim|axis=-1, dtype? dtype", With(Order, kBoth));
  rules.Add("argsort", "Tensor x, int dim|axis=-1, bool descending=False, bool stable=False",
            With(Order, kBoth));
  rules.Add("topk", "Tensor x, int k=1, int dim|axis=-1, bool largest=True, bool sorted=True",
            With(Order, kBoth));
  rules.Add("selective_scan", "Tensor x, Tensor dt, Tensor a, Tensor b, Tensor c", SelectiveScan);
  rules.Add("roll", "Tensor x, int[] shifts, int[] dims|axis=[]", Rearrange);

  rules.Aten("cumsum", "Tensor self, int dim, dtype? dtype", With(Cumulate, true));
  rules.Aten("cumprod logcumsumexp", "Tensor self, int dim, dtype? dtype", With(Cumulate, false));
  rules.Aten("cummax cummin", "Tensor self, int dim", With(Order, kBoth));
  rules.Aten("sort", "Tensor self, int dim=-1, bool descending=False, bool? stable",
             With(Order, kBoth));
  rules.Aten("argsort", "Tensor self, int dim=-1, bool descending=False, bool? stable",
             With(Order, kIndices));
  rules.Aten("topk", "Tensor self, int k, int dim=-1, bool largest=True, bool sorted=True",
             With(Order, kBoth));
  rules.Aten("roll", "Tensor self, int[] shifts, int[] dims=[]", Rearrange);
  rules.Aten("flip", "Tensor self, int[] dims", Rearrange);
  rules.Aten("diff", "Tensor self, int n=1, int dim=-1, Tensor? prepend, Tensor? append",
             Differences);
  rules.Aten("multinomial", "Tensor self, int num_samples, bool replacement=False", Multinomial);
  const std::string sides = "bool out_int32=False, bool right=False";
  rules.Aten("bucketize", "Tensor self, Tensor sorted|boundaries, " + sides, Search);
  rules.Aten("searchsorted", "Tensor sorted|sorted_sequence, Tensor self, " + sides + ", str? side",
             Search);
  const std::string fourier = "Tensor self, int[] dim, int normalization, ";
  rules.Aten("_fft_c2c", fourier + "bool forward", With(Fourier, kComplexToComplex));
  rules.Aten("_fft_r2c", fourier + "bool onesided", With(Fourier, kRealToComplex));
  rules.Aten("_fft_c2r", fourier + "int last_dim_size", With(Fourier, kComplexToReal));
}

}  // namespace spmd
