// Ops that relabel dims and leave the elements alone.
#include <numeric>

#include "ops/common.h"

namespace spmd {
namespace {

// Splits two shapes of equally many elements into the factors that they share.
//
//   [8, 6] -> [4, 12]   is   [a*b, c] -> [a, b*c]        a = 4, b = 2, c = 6
//   [6, 4] -> [4, 6]    is   [a*3, 2*b] -> [a*2, 3*b]    a = b = 2; the middle stays whole
class Regrouping {
 public:
  // `copied` lists the dims known to be the same in both, even if their size is not.
  Regrouping(SignatureBuilder& sig, const Shape& from, const Shape& to, const Ints& copied)
      : sig_(sig), from_(from), to_(to), copied_(copied) {
    int i = 0, j = 0;
    const bool is_empty = NumElements(from) == 0;
    while (i < from.size() && j < to.size() && !is_empty) {
      Peel(i, j, from.size(), to.size(), +1);
      const auto [i_end, j_end] = EndOfGroup(i, j);
      int i_back = i_end - 1, j_back = j_end - 1;
      Peel(i_back, j_back, i - 1, j - 1, -1);
      if (i_back == i && j_back == j && from_.rest[i] < 0 && to_.rest[j] < 0) {
        Share(i, j, kUnknownSize, +1);
      }
      i = i_end;
      j = j_end;
    }
  }

  Factors from() { return from_.Finish(sig_); }
  Factors to() { return to_.Finish(sig_); }

 private:
  struct Side {
    explicit Side(const Shape& shape)
        : rest(shape), outer(shape.size(), {}), inner(shape.size(), {}) {}
    bool IsUntouched(int dim) const { return outer[dim].empty() && inner[dim].empty(); }
    void Take(int dim, Factor factor, int64_t size, int step) {
      step > 0 ? outer[dim].push_back(factor) : inner[dim].insert(0, factor);
      rest[dim] = size < 0 ? 1 : rest[dim] / size;
    }
    Factors Finish(SignatureBuilder& sig) const {
      Factors dims;
      for (int dim = 0; dim < rest.size(); ++dim) {
        const Factors middle = rest[dim] == 1 ? Factors() : Factors{sig.Whole(rest[dim])};
        dims.push_back(sig.Product({outer[dim], middle, inner[dim]}));
      }
      return dims;
    }

    Shape rest;
    SmallVector<Factors, 6> outer, inner;
  };

  void Share(int i, int j, int64_t size, int step) {
    const Factor factor = sig_.Map("d", size);
    from_.Take(i, factor, size, step);
    to_.Take(j, factor, size, step);
  }

  // Takes common factors off one end for as long as there are any.
  void Peel(int& i, int& j, int i_stop, int j_stop, int step) {
    while (i != i_stop && j != j_stop) {
      const int64_t a = from_.rest[i], b = to_.rest[j];
      const bool are_twins = from_.IsUntouched(i) && to_.IsUntouched(j) && a == b &&
                             (a > 0 || (i == j && copied_.contains(i)));
      if (are_twins) {
        Share(i, j, a, step);
        i += step;
        j += step;
      } else if (a == 1) {
        i += step;
      } else if (b == 1) {
        j += step;
      } else if (a > 0 && b > 0 && std::gcd(a, b) > 1) {
        Share(i, j, std::gcd(a, b), step);
      } else {
        return;
      }
    }
  }

  // The next point at which both sides have covered equally many elements.
  std::pair<int, int> EndOfGroup(int i, int j) const {
    int64_t a = 1, b = 1;
    do {
      if (a < 0 || b < 0 || (a <= b ? i == from_.rest.size() : j == to_.rest.size())) {
        return {from_.rest.size(), to_.rest.size()};
      }
      if (a <= b) {
        a = MulSizes(a, from_.rest[i++]);
      } else {
        b = MulSizes(b, to_.rest[j++]);
      }
    } while (a != b || a < 0);
    return {i, j};
  }

  SignatureBuilder& sig_;
  Side from_, to_;
  const Ints& copied_;
};

// Replaces a -1 with the size that the element count leaves, if that is known.
Shape CompleteShape(const Shape& from, Shape to, const Ints& copied) {
  int open = -1;
  int64_t have = 1, wanted = 1;
  for (int dim = 0; dim < from.size(); ++dim) {
    if (!copied.contains(dim)) have = MulSizes(have, from[dim]);
  }
  for (int dim = 0; dim < to.size(); ++dim) {
    if (copied.contains(dim)) continue;
    if (to[dim] < -1) Fail("the target shape has the negative size ", to[dim], ".");
    if (to[dim] == -1 && std::exchange(open, dim) >= 0) {
      Fail("only one size of the target shape may be -1.");
    }
    if (to[dim] >= 0) wanted = MulSizes(wanted, to[dim]);
  }
  if (have < 0) return to;
  if (open < 0 ? have != wanted : wanted == 0 || have % wanted != 0) {
    Fail("the ", NumElements(from) < 0 ? "" : Cat(NumElements(from), " "), "elements of ", from,
         " do not fit the shape ", to, ".");
  }
  if (open >= 0) to[open] = have / wanted;
  return to;
}

Signature Relabel(SignatureBuilder& sig, const OpCall& op, const Factors& from, const Factors& to,
                  OpCost::Result result = OpCost::kReshaped) {
  sig.cost().result = result;
  sig.Input("x", from);
  sig.Output("out", to);
  LinearInAll(sig, op);
  return sig.Build();
}

// What a 0 in the target shape means.
enum ZeroSize { kCopiesInputSize, kIsZero };

Signature Reshape(const OpCall& op, ZeroSize zero) {
  const Shape& from = op.input("x").shape();
  Shape to = op.IntList("shape");
  if (to.size() > kMaxRank) CheckShape(to);
  Ints copied;
  for (int dim = 0; dim < to.size() && zero == kCopiesInputSize; ++dim) {
    if (to[dim] != 0) continue;
    if (dim >= from.size()) {
      Fail("shape has a 0, which copies dim ", dim, ", but x has rank ", from.size(), ".");
    }
    to[dim] = from[dim];
    copied.push_back(dim);
  }
  SignatureBuilder sig(op);
  Regrouping groups(sig, from, CompleteShape(from, to, copied), copied);
  sig.BindOutputShape("shape");
  return Relabel(sig, op, groups.from(), groups.to());
}

// A dim of size 1 adds nothing to a merged dim.
Factors Mergeable(SignatureBuilder& sig, const Shape& sizes) {
  Factors factors;
  for (int64_t size : sizes) {
    factors.push_back(size == 1 && sizes.size() > 1 ? sig.Whole(1) : sig.Map("d", size));
  }
  return factors;
}

Signature Flatten(const OpCall& op) {
  const Shape& shape = op.input("x").shape();
  const int first = op.Dim("start_dim", shape.size()), last = op.Dim("end_dim", shape.size());
  if (first > last) {
    Fail("the first dim to flatten, ", first, ", comes after the last, ", last, ".");
  }
  const int end = std::min(last + 1, shape.size());
  SignatureBuilder sig(op);
  const Factors before = sig.Map("d", shape.slice(0, first)),
                merged = Mergeable(sig, shape.slice(first, end));
  const Factors after = sig.Map("d", shape.from(end));
  return Relabel(sig, op, {before, merged, after}, {before, sig.Product(merged), after});
}

Signature Unflatten(const OpCall& op) {
  const Shape& shape = op.input("x", 1).shape();
  const int dim = op.Dim("dim", shape.size());
  SignatureBuilder sig(op);
  const Factors dims = sig.Map("d", shape),
                parts = Mergeable(sig, CompleteShape({shape[dim]}, op.IntList("sizes"), {}));
  sig.Bind("sizes", [dim, count = parts.size()](const Shard& shard) {
    return shard.output_shape(0).slice(dim, dim + count);
  });
  return Relabel(sig, op, dims.With(dim, sig.Product(parts)),
                 {dims.slice(0, dim), parts, dims.from(dim + 1)});
}

// A cut dim may have size 1 on a rank, where the stock kernel would squeeze it too.
Signature Squeeze(const OpCall& op, EmptyDims empty) {
  const Shape& shape = op.input("x").shape();
  const Ints named = NamedDims(op, shape.size(), empty);
  Ints removed;
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (!named.contains(dim)) continue;
    if (shape[dim] < 0) {
      Fail("the size of dim ", dim,
           " is unknown, so the result's rank is too; name only dims of known size.");
    }
    if (shape[dim] == 1) removed.push_back(dim);
  }
  SignatureBuilder sig(op);
  const Factors dims = WholeAlong(sig, shape, removed);
  sig.Kernel("reshape", Pick(dims, named));
  return Relabel(sig, op, dims, Reduced(sig, dims, removed, false));
}

// Each dim in the list counts in the result of adding those before it.
Signature Unsqueeze(const OpCall& op) {
  SignatureBuilder sig(op);
  const Factors dims = sig.Map("d", op.input("x").shape());
  Factors result = dims;
  for (int64_t dim : op.IntList("dim")) {
    if (result.size() == kMaxRank) Fail("a tensor's rank is at most ", kMaxRank, ".");
    result.insert(op.WrapDim("dim", dim, result.size() + 1), sig.Whole(1));
  }
  return Relabel(sig, op, dims, result);
}

Signature Reorder(const OpCall& op, const Ints& order) {
  SignatureBuilder sig(op);
  const Factors dims = sig.Map("d", op.input("x").shape());
  return Relabel(sig, op, dims, Pick(dims, order), OpCost::kStridedView);
}

Signature Permute(const OpCall& op) {
  const int rank = op.input("x").rank();
  const Ints order = op.DimList("dims", rank);
  if (order.size() != rank) {
    Fail(op.ShownName("dims"), " must name each of the ", Count(rank, "dim"), " once, got ",
         op.IntList("dims"), ".");
  }
  return Reorder(op, order);
}

Signature SwapDims(const OpCall& op, int first, int second) {
  const int rank = op.input("x").rank();
  Ints order = Range(0, std::max(rank, 1));
  std::swap(order[op.Dim("dim0", rank, first)], order[op.Dim("dim1", rank, second)]);
  return Reorder(op, order);
}

Signature ReverseDims(const OpCall& op) {
  Ints order = Range(0, op.input("x").rank());
  std::reverse(order.begin(), order.end());
  return Reorder(op, order);
}

Signature MoveDims(const OpCall& op) {
  const int rank = op.input("x").rank();
  const Ints from = op.DimList("source", rank), to = op.DimList("destination", rank);
  if (from.size() != to.size()) Fail("source and destination must be equally long.");
  Ints order(std::max(rank, 1), -1);
  for (int i = 0; i < from.size(); ++i) order[to[i]] = from[i];
  for (int dim = 0; dim < order.size(); ++dim) {
    if (!from.contains(dim)) *std::ranges::find(order, -1) = dim;
  }
  return Reorder(op, order);
}

// A last dim of size 2, for the real and imaginary parts, comes or goes.
Signature ViewComplex(const OpCall& op, bool to_complex) {
  const Operand& x = op.input("x", to_complex);
  SignatureBuilder sig(op);
  const Factors numbers = sig.Map("d", x.shape().drop_back(to_complex)),
                parts = {numbers, sig.Whole(2)};
  sig.Input(x, to_complex ? parts : numbers);
  sig.Output("out", to_complex ? numbers : parts,
             to_complex ? ComplexOf(x.dtype()) : RealPart(x.dtype()));
  sig.LinearIn({x});
  return sig.Build();
}

constexpr PaddlePolicy kKeepsPartial = {.keeps_partial = true};
constexpr PaddlePolicy kSqueezePolicy = {.cuts = {{"d", kKeep}}};

}  // namespace

void AddReshapeRules(Registry& rules) {
  rules.Add("reshape reshape2", "Tensor x, int[] shape", With(Reshape, kCopiesInputSize),
            kKeepsPartial);
  rules.Add("flatten", "Tensor x, int start_dim|start_axis=0, int end_dim|stop_axis=-1", Flatten);
  rules.Add("squeeze", "Tensor x, int[] dim|axis=[]", With(Squeeze, EmptyDims::kMeanAll),
            kSqueezePolicy);
  rules.Add("unsqueeze unsqueeze2", "Tensor x, int[] dim|axis", Unsqueeze);
  rules.Add("transpose transpose2", "Tensor x, int[] dims|axis|perm", Permute, kKeepsPartial);

  rules.Aten("view _unsafe_view view_copy", "Tensor self, int[] shape|size", With(Reshape, kIsZero),
             kKeepsPartial);
  rules.Aten("reshape", "Tensor self, int[] shape", With(Reshape, kIsZero), kKeepsPartial);
  rules.Aten("flatten", "Tensor self, int start_dim=0, int end_dim=-1", Flatten);
  rules.Aten("unflatten", "Tensor self, int dim, int[] sizes", Unflatten);
  rules.Aten("squeeze", "Tensor self, int[]? dim", With(Squeeze, EmptyDims::kMeanNone),
             kSqueezePolicy);
  rules.Aten("unsqueeze", "Tensor self, int dim", Unsqueeze);
  rules.Aten("permute", "Tensor self, int[] dims", Permute, kKeepsPartial);
  rules.Aten("transpose", "Tensor self, int dim0, int dim1", With(SwapDims, 0, 0), kKeepsPartial);
  rules.Aten("mT", "Tensor self", With(SwapDims, -1, -2), kKeepsPartial);
  rules.Aten("view_as_complex", "Tensor self", With(ViewComplex, true));
  rules.Aten("view_as_real", "Tensor self", With(ViewComplex, false));
  rules.Aten("t numpy_T", "Tensor self", ReverseDims, kKeepsPartial);
  rules.Aten("movedim", "Tensor self, int[] source, int[] destination", MoveDims, kKeepsPartial);
}

}  // namespace spmd
