// Ops that take a dim apart, or put pieces together.
#include "ops/grain.h"

namespace spmd {
namespace {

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
  sig.Kernel("split", {all}, {{"dim", dim}});
  sig.cost().result = OpCost::kStridedView;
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
  sig.cost().result = OpCost::kStridedView;
  LinearInAll(sig, op);
  return sig.Build();
}

// With `skips_empty_vectors`, a tensor of shape [0] may join tensors of any rank.
Signature Concat(const OpCall& op, bool skips_empty_vectors) {
  const auto is_skipped = [&](const Operand& input) {
    return skips_empty_vectors && input.shape() == Shape{0};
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

}  // namespace

void AddSplitRules(Registry& rules) {
  rules.Add("split", "Tensor x, int[] sections, int dim|axis=0", SplitDim, kGrainPolicy);
  rules.Add("split_with_num", "Tensor x, int num, int dim|axis=0", SplitDim, kGrainPolicy);
  rules.Add("unbind", "Tensor x, int dim|axis=0", Unbind);
  rules.Add("concat", "Tensor[] x|xs, int dim|axis=0", With(Concat, /*skips_empty_vectors=*/false),
            kGrainPolicy);
  rules.Add("stack", "Tensor[] x|xs, int dim|axis=0", Stack);

  rules.Aten("split", "Tensor self, int split_size, int dim=0", SplitDim, kGrainPolicy);
  rules.Aten("split", "Tensor self, int[] sections|split_size, int dim=0", SplitDim, kGrainPolicy);
  rules.Aten("split_with_sizes", "Tensor self, int[] sections|split_sizes, int dim=0", SplitDim,
             kGrainPolicy);
  rules.Aten("chunk", "Tensor self, int chunks, int dim=0", SplitDim, kGrainPolicy);
  rules.Aten("unbind", "Tensor self, int dim=0", Unbind);
  rules.Aten("cat concat concatenate", "Tensor[] tensors, int dim=0",
             With(Concat, /*skips_empty_vectors=*/true), kGrainPolicy);
  rules.Aten("stack", "Tensor[] tensors, int dim=0", Stack);
}

}  // namespace spmd
