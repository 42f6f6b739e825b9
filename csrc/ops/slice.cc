// Ops that read or write a part of a dim.
#include "ops/grain.h"

namespace spmd {
namespace {

// A slice's bounds, made non-negative as Python does.
struct Bounds {
  Bounds(int64_t size, int64_t first, int64_t last, int64_t step)
      : start(first), end(last), length(kUnknownSize) {
    if (step == 0 || step > kMaxElements || step < -kMaxElements) {
      Fail("a slice's step cannot be ", step, ".");
    }
    if (size < 0) return;
    const auto clamp = [&](int64_t at) {
      return std::clamp<int64_t>(at < 0 ? at + size : at, step > 0 ? 0 : -1,
                                 step > 0 ? size : size - 1);
    };
    start = clamp(first);
    end = clamp(last);
    length = CeilDiv(std::max<int64_t>(0, step > 0 ? end - start : start - end), std::abs(step));
  }
  int64_t start, end, length;
};

// The sliced dim as x has it and as the slice has it.
std::pair<Factor, Factor> SlicedDim(SignatureBuilder& sig, const OpCall& op, int64_t size) {
  const int64_t step = IntAtLeast(op, "step", 1, 1), first = op.Int("start");
  int64_t last = op.Int("end", INT64_MAX);
  if (op.has_attr("length")) {
    last = Bounds(size, first, first, 1).start + IntAtLeast(op, "length", 0);
  }
  const Bounds bounds(size, first, last, step);
  const bool spans_all =
      size < 0 ? first == 0 && last == INT64_MAX && step == 1
               : bounds.start < step && MulSizes(bounds.length, step) == size && size > 0;
  if (spans_all) {  // One element of every `step`.
    const Factor outer = sig.Map("d", bounds.length);
    sig.Bind("start", [start = bounds.start](const Shard&) { return start; });
    sig.Bind("end", [](const Shard&) { return INT64_MAX; });
    sig.Bind("length", [outer](const Shard& shard) { return shard.size(outer); });
    return {sig.Product({outer, sig.Whole(step)}), outer};
  }
  if (size < 0 || step > 1) return {sig.Whole(size), sig.Whole(bounds.length)};
  const Grain grain(sig, {size, bounds.start, bounds.length});
  grain.Scale("start", bounds.start);
  grain.Scale("end", bounds.start + bounds.length);
  grain.Scale("length", bounds.length);
  return {grain.Dim(size), grain.Dim(bounds.length)};
}

// Reads a slice, or, given `src`, writes one.
Signature Slice(const OpCall& op) {
  const Operand& x = op.input("x", 1);
  const int dim = op.Dim("dim", x.rank());
  SignatureBuilder sig(op);
  const Factors dims = sig.Map("d", x.shape());
  const auto [all, part] = SlicedDim(sig, op, x.size(dim));
  sig.Input(x, dims.With(dim, all));
  if (op.has_input("src")) sig.Input("src", dims.With(dim, part));
  if (!op.has_input("src")) sig.cost().result = OpCost::kStridedView;
  sig.Output("out", dims.With(dim, op.has_input("src") ? all : part), x.dtype());
  LinearInAll(sig, op);
  return sig.Build();
}

// Paddle's form, along several axes at once.
Signature SliceAxes(const OpCall& op) {
  const Operand& x = op.input("x");
  const Ints axes = op.DimList("axes", x.rank()), starts = op.IntList("starts"),
             ends = op.IntList("ends");
  const Ints strides = op.has_attr("strides") ? op.IntList("strides") : Ints(axes.size(), 1);
  if (starts.size() != axes.size() || ends.size() != axes.size() || strides.size() != axes.size() ||
      axes.size() > x.rank()) {
    Fail("starts, ends and strides need one entry for each of the axes ", axes, ".");
  }
  SignatureBuilder sig(op);
  Factors dims = WholeAlong(sig, x.shape(), axes);
  sig.Input(x, dims);
  for (int i = 0; i < axes.size(); ++i) {
    dims[axes[i]] = sig.Whole(Bounds(x.shape()[axes[i]], starts[i], ends[i], strides[i]).length);
  }
  const Ints dropped = op.DimList("decrease_axis", x.rank());
  for (int64_t dim : dropped) {
    if (!axes.contains(dim) || !SizesAgree(sig.size(dims[dim]), 1)) {
      Fail("decrease_axis names dim ", dim, ", which is not sliced to size 1.");
    }
  }
  sig.Output("out", Reduced(sig, dims, dropped, false));
  LinearInAll(sig, op);
  return sig.Build();
}

// Reads one index of a dim, or, given `src`, writes one.
Signature Select(const OpCall& op) {
  const Operand& x = op.input("x", 1);
  const int dim = op.Dim("dim", x.rank());
  if (const int64_t size = x.size(dim), index = op.Int("index");
      size >= 0 && (index < -size || index >= size)) {
    Fail("index ", index, " is out of range for dim ", dim, " of size ", size, ".");
  }
  SignatureBuilder sig(op);
  const Factors dims = WholeAlong(sig, x.shape(), {dim});
  sig.Input(x, dims);
  if (op.has_input("src")) sig.Input("src", dims.Without(dim));
  if (!op.has_input("src")) sig.cost().result = OpCost::kStridedView;
  sig.Output("out", op.has_input("src") ? dims : dims.Without(dim), x.dtype());
  LinearInAll(sig, op);
  return sig.Build();
}

Signature Diagonal(const OpCall& op) {
  const Operand& x = op.input("x", 2);
  const int first = op.Dim("dim1", x.rank()), second = op.Dim("dim2", x.rank());
  if (first == second) Fail("dim1 and dim2 must differ, but both are ", first, ".");
  const int64_t offset = std::clamp(op.Int("offset"), -kMaxElements, kMaxElements);
  const int64_t length = std::min(x.size(first) + std::min<int64_t>(offset, 0),
                                  x.size(second) - std::max<int64_t>(offset, 0));
  SignatureBuilder sig(op);
  const Factors dims = WholeAlong(sig, x.shape(), {first, second});
  sig.Input(x, dims);
  const bool is_known = x.size(first) >= 0 && x.size(second) >= 0;
  sig.Output("out", {Reduced(sig, dims, {first, second}, false),
                     sig.Whole(is_known ? std::max<int64_t>(0, length) : kUnknownSize)});
  LinearInAll(sig, op);
  return sig.Build();
}

// Sliding windows along a dim, as a new last dim.
Signature Windows(const OpCall& op) {
  const Operand& x = op.input("x", 1);
  const int dim = op.Dim("dimension", x.rank());
  const int64_t window = IntAtLeast(op, "size", 0), step = IntAtLeast(op, "step", 1),
                size = x.size(dim);
  if (size >= 0 && window > size) {
    Fail("a window of ", window, " does not fit dim ", dim, " of size ", size, ".");
  }
  SignatureBuilder sig(op);
  const Factors dims = WholeAlong(sig, x.shape(), {dim});
  sig.Input(x, dims);
  sig.Output("out", {dims.With(dim, sig.Whole(size < 0 ? size : (size - window) / step + 1)),
                     sig.Whole(window)});
  LinearInAll(sig, op);
  return sig.Build();
}

}  // namespace

void AddSliceRules(Registry& rules) {
  rules.Add("slice",
            "Tensor x, int[] axes, int[] starts, int[] ends, int[] infer_flags=[], "
            "int[] decrease_axis=[]",
            SliceAxes);
  rules.Add("strided_slice", "Tensor x, int[] axes, int[] starts, int[] ends, int[] strides",
            SliceAxes);

  rules.Aten("slice", "Tensor self, int dim=0, int? start, int? end, int step=1", Slice,
             kGrainPolicy);
  rules.Aten("slice_scatter",
             "Tensor self, Tensor src, int dim=0, int? start, int? end, int step=1", Slice,
             kGrainPolicy);
  rules.Aten("narrow", "Tensor self, int dim, int start, int length", Slice, kGrainPolicy);
  rules.Aten("select", "Tensor self, int dim, int index", Select);
  rules.Aten("select_scatter", "Tensor self, Tensor src, int dim, int index", Select);
  rules.Aten("diagonal", "Tensor self, int offset=0, int dim1=0, int dim2=1", Diagonal);
  rules.Aten("unfold", "Tensor self, int dimension, int size, int step", Windows);
}

}  // namespace spmd
