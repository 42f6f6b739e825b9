// Ops that take pieces of a dim, or put pieces together.
//
// If the lengths of all pieces are multiples of g, the dim is [length / g, g] in each, and g can be
// cut: a strided cut of the whole is a cut of every piece. That is how a fused QKV weight is cut.
#include <numeric>

#include "ops/common.h"

namespace spmd {
namespace {

// The inner factor that pieces of these lengths share.
class Grain {
 public:
  Grain(SignatureBuilder& sig, const Ints& lengths) : sig_(sig) {
    for (int64_t length : lengths) size_ = length < 0 ? 1 : std::gcd(size_, length);
    if (size_ <= 1 || lengths.contains(kUnknownSize)) size_ = 1;
    factor_ = size_ == 1 ? sig.Whole(1) : sig.Map("grain", size_);
    sig.info(factor_).stock_kernel = false;
  }

  Factor Dim(int64_t length) const {
    if (length <= 0) {
      return sig_.Product({sig_.Whole(length), size_ == 1 ? sig_.Whole(1) : factor_});
    }
    return sig_.Product({sig_.Whole(length / size_), factor_});
  }

  // Gives each rank its share of an attr that holds a length or a position.
  void Scale(std::string_view param, int64_t value) const {
    sig_.Bind(param, [factor = factor_, count = value / size_](const Shard& shard) {
      return count * shard.size(factor);
    });
  }

 private:
  SignatureBuilder& sig_;
  int64_t size_ = 0;
  Factor factor_;
};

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
  if (!op.has_input("src")) sig.effort().result = Effort::kStridedView;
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
  if (!op.has_input("src")) sig.effort().result = Effort::kStridedView;
  sig.Output("out", op.has_input("src") ? dims : dims.Without(dim), x.dtype());
  LinearInAll(sig, op);
  return sig.Build();
}

constexpr int64_t kMostPieces = 1 << 16;

void CheckPieces(int64_t count) {
  if (count < 0) Fail("the size of the dim is unknown, so the number of outputs is too.");
  if (count > kMostPieces) {
    Fail("that makes ", count, " outputs; an op has at most ", kMostPieces, ".");
  }
}

Ints SectionLengths(const OpCall& op, int64_t size) {
  if (op.has_attr("num")) {
    const int64_t count = IntAtLeast(op, "num", 1);
    CheckPieces(count);
    if (size >= 0 && size % count != 0) {
      Fail("size ", size, " is not divisible into ", count, " equal parts.");
    }
    return Ints(static_cast<int>(count), size < 0 ? size : size / count);
  }
  if (op.has_attr("sections")) {
    Ints lengths = op.IntList("sections");
    int64_t total = 0;
    for (int64_t length : lengths) total = AddSizes(total, std::max<int64_t>(length, 0));
    const int64_t open = std::ranges::count_if(lengths, [](int64_t length) { return length < 0; });
    if (open > lengths.contains(-1) || (size >= 0 && (open ? total > size : total != size))) {
      Fail("the sections ", lengths, " do not add up to the size ", size,
           "; one of them at most may be -1.");
    }
    if (open && size >= 0) *std::ranges::find(lengths, -1) = size - total;
    return lengths;
  }
  CheckPieces(std::min<int64_t>(size, 0));
  if (size == 0) {
    return Ints(static_cast<int>(std::min(IntAtLeast(op, "chunks", 1, 1), kMostPieces)), 0);
  }
  const int64_t length = op.has_attr("chunks") ? CeilDiv(size, IntAtLeast(op, "chunks", 1))
                                               : IntAtLeast(op, "split_size", 1);
  CheckPieces(CeilDiv(size, length));
  Ints lengths(static_cast<int>(size / length), length);
  if (size % length) lengths.push_back(size % length);
  return lengths;
}

Signature SplitDim(const OpCall& op) {
  const Operand& x = op.input("x", 1);
  const int dim = op.Dim("dim", x.rank());
  const Ints lengths = SectionLengths(op, x.size(dim));
  SignatureBuilder sig(op);
  const Factors dims = sig.Map("d", x.shape());
  const Grain grain(sig, lengths);
  const Factor all = grain.Dim(x.size(dim));
  sig.Input(x, dims.With(dim, all));
  for (int64_t length : lengths) sig.Output("out", dims.With(dim, grain.Dim(length)));
  sig.Kernel("split", {all}, {dim});
  sig.effort().result = Effort::kStridedView;
  LinearInAll(sig, op);
  return sig.Build();
}

Signature Unbind(const OpCall& op) {
  const Operand& x = op.input("x", 1);
  const int dim = op.Dim("dim", x.rank());
  CheckPieces(x.size(dim));
  SignatureBuilder sig(op);
  const Factors dims = WholeAlong(sig, x.shape(), {dim});
  sig.Input(x, dims);
  for (int64_t i = 0; i < x.size(dim); ++i) sig.Output("out", dims.Without(dim));
  sig.effort().result = Effort::kStridedView;
  LinearInAll(sig, op);
  return sig.Build();
}

Signature Concat(const OpCall& op) {
  // PyTorch lets an empty vector join tensors of any rank.
  const auto is_skipped = [&](const Operand& input) {
    return op.schema().is_aten && input.shape() == Shape{0};
  };
  const auto found = std::ranges::find_if_not(op.inputs(), is_skipped);
  const Operand& first = found == op.inputs().end() ? op.inputs()[0] : *found;
  if (first.rank() == 0) Fail("tensors of rank 0 cannot be concatenated; stack them.");
  const int dim = op.Dim("dim", first.rank());
  Ints lengths;
  int64_t total = 0;
  for (const Operand& input : op.inputs()) {
    if (input.rank() != first.rank()) continue;
    lengths.push_back(input.size(dim));
    total = AddSizes(total, input.size(dim));
  }
  SignatureBuilder sig(op);
  const Factors dims = sig.Map("d", first.shape());
  const Grain grain(sig, lengths);
  for (const Operand& input : op.inputs()) {
    if (is_skipped(input)) {
      sig.WholeInput(input);
    } else if (input.rank() != first.rank()) {
      sig.Input(input, dims);  // Fails, naming the ranks.
    } else {
      sig.Input(input,
                dims.With(dim, input.size(dim) == 0 ? sig.Whole(0) : grain.Dim(input.size(dim))));
    }
  }
  sig.Output("out", dims.With(dim, grain.Dim(total)));
  LinearInAll(sig, op);
  return sig.Build();
}

Signature Stack(const OpCall& op) {
  SignatureBuilder sig(op);
  const Factors dims = sig.Map("d", op.inputs()[0].shape());
  for (const Operand& input : op.inputs()) sig.Input(input, dims);
  sig.Output("out",
             dims.Inserting(op.Dim("dim", dims.size() + 1), sig.Whole(std::ssize(op.inputs()))));
  LinearInAll(sig, op);
  return sig.Build();
}

// The amounts come in pairs: from the last dim backward in ATen, from the first in Paddle.
Signature Pad(const OpCall& op, bool is_constant) {
  const Operand& x = op.input("x");
  const Ints amounts = op.IntList("pad");
  const bool is_aten = op.schema().is_aten;
  if (amounts.size() % 2 || amounts.size() > 2 * x.rank() ||
      (!is_aten && amounts.size() != 2 * x.rank())) {
    Fail(op.ShownName("pad"), " needs two entries for each padded dim of ", x.rank(), ", got ",
         amounts, ".");
  }
  SignatureBuilder sig(op);
  Factors before = sig.Map("d", x.shape()), after = before;
  for (int pair = 0; pair < amounts.size() / 2; ++pair) {
    const int dim = is_aten ? x.rank() - 1 - pair : pair;
    const int64_t low = amounts[2 * pair], high = amounts[2 * pair + 1];
    if (low == 0 && high == 0) continue;
    const bool in_range =
        std::max(low, high) <= kMaxElements && std::min(low, high) >= -kMaxElements;
    if (!in_range || (x.size(dim) >= 0 && x.size(dim) + low + high < 0)) {
      Fail("padding dim ", dim, " of size ", x.size(dim), " by ", low, " and ", high,
           " gives no valid size.");
    }
    before[dim] = sig.Whole(x.size(dim));
    after[dim] = sig.Whole(x.size(dim) < 0 ? kUnknownSize : x.size(dim) + low + high);
  }
  sig.Input(x, before);
  sig.Output("out", after);
  const bool fills = is_constant && (!op.has_attr("mode") || op.Str("mode") == "constant");
  if (!fills || op.Number("value") == 0) LinearInAll(sig, op, fills ? kSum : ReduceOps::Any());
  return sig.Build();
}

// Zeroes one side of a diagonal, which each rank counts from its own corner.
Signature Triangle(const OpCall& op) {
  SignatureBuilder sig(op);
  const Factors batch = sig.Map("batch", op.input("x", 2).shape().drop_back(2));
  const Factor rows = sig.Map("rows"), columns = sig.Map("columns");
  for (Factor factor : {rows, columns}) {
    sig.info(factor).needs_contiguous = true;
    sig.info(factor).stock_kernel = false;
  }
  sig.Input("x", {batch, rows, columns});
  sig.Output("out", {batch, rows, columns});
  sig.LinearIn({"x"});
  sig.Bind("diagonal", [=, diagonal = std::clamp(op.Int("diagonal"), -kMaxElements, kMaxElements)](
                           const Shard& shard) {
    return diagonal + shard.offset(rows) - shard.offset(columns);
  });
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
  rules.Add("split", "Tensor x, int[] sections, int dim|axis=0", SplitDim);
  rules.Add("split_with_num", "Tensor x, int num, int dim|axis=0", SplitDim);
  rules.Add("unbind", "Tensor x, int dim|axis=0", Unbind);
  rules.Add("concat", "Tensor[] x|xs, int dim|axis=0", Concat);
  rules.Add("stack", "Tensor[] x|xs, int dim|axis=0", Stack);
  rules.Add("pad", "Tensor x, int[] pad|paddings, Scalar value|pad_value=0", With(Pad, true));
  rules.Add("tril triu", "Tensor x, int diagonal=0", Triangle);
  rules.Add("tril_triu", "Tensor x, int diagonal=0, bool lower=False", Triangle);

  rules.Aten("slice", "Tensor self, int dim=0, int? start, int? end, int step=1", Slice);
  rules.Aten("slice_scatter",
             "Tensor self, Tensor src, int dim=0, int? start, int? end, int step=1", Slice);
  rules.Aten("narrow", "Tensor self, int dim, int start, int length", Slice);
  rules.Aten("select", "Tensor self, int dim, int index", Select);
  rules.Aten("select_scatter", "Tensor self, Tensor src, int dim, int index", Select);
  rules.Aten("split", "Tensor self, int split_size, int dim=0", SplitDim);
  rules.Aten("split", "Tensor self, int[] sections|split_size, int dim=0", SplitDim);
  rules.Aten("split_with_sizes", "Tensor self, int[] sections|split_sizes, int dim=0", SplitDim);
  rules.Aten("chunk", "Tensor self, int chunks, int dim=0", SplitDim);
  rules.Aten("unbind", "Tensor self, int dim=0", Unbind);
  rules.Aten("cat concat concatenate", "Tensor[] tensors, int dim=0", Concat);
  rules.Aten("stack", "Tensor[] tensors, int dim=0", Stack);
  rules.Aten("pad", "Tensor self, int[] pad, str mode=constant, float? value", With(Pad, true));
  rules.Aten("constant_pad_nd", "Tensor self, int[] pad, Scalar value=0", With(Pad, true));
  rules.Aten(
      "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
      "replication_pad2d replication_pad3d",
      "Tensor self, int[] pad|padding", With(Pad, false));
  rules.Aten("tril triu", "Tensor self, int diagonal=0", Triangle);
  rules.Aten("diagonal", "Tensor self, int offset=0, int dim1=0, int dim2=1", Diagonal);
  rules.Aten("unfold", "Tensor self, int dimension, int size, int step", Windows);
}

}  // namespace spmd
