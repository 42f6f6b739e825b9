// Ops that add or blank elements by their position.
#include "ops/common.h"

namespace spmd {
namespace {

// Which dims the pairs of amounts are for.
enum PadOrder { kEveryDimFromFirst, kSomeDimsFromLast };

Signature Pad(const OpCall& op, PadOrder order, bool is_constant) {
  const Operand& x = op.input("x");
  const Ints amounts = op.IntList("pad");
  const int least = order == kEveryDimFromFirst ? 2 * x.rank() : 0;
  if (amounts.size() % 2 || amounts.size() < least || amounts.size() > 2 * x.rank()) {
    Fail(op.ShownName("pad"), " needs two entries for each padded dim of ", x.rank(), ", got ",
         amounts, ".");
  }
  SignatureBuilder sig(op);
  Factors before = sig.Map("d", x.shape()), after = before;
  for (int pair = 0; pair < amounts.size() / 2; ++pair) {
    const int dim = order == kSomeDimsFromLast ? x.rank() - 1 - pair : pair;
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
  for (Factor factor : {rows, columns}) sig.info(factor).needs_contiguous = true;
  sig.Input("x", {batch, rows, columns});
  sig.Output("out", {batch, rows, columns});
  sig.LinearIn({"x"});
  sig.Bind("diagonal", [=, diagonal = std::clamp(op.Int("diagonal"), -kMaxElements, kMaxElements)](
                           const Shard& shard) {
    return diagonal + shard.offset(rows) - shard.offset(columns);
  });
  return sig.Build();
}

// A stock kernel would count the diagonal from its shard's corner.
constexpr PaddlePolicy kTrianglePolicy = {.cuts = {{"rows", kReshard}, {"columns", kReshard}}};

}  // namespace

void AddPadRules(Registry& rules) {
  rules.Add("pad", "Tensor x, int[] pad|paddings, Scalar value|pad_value=0",
            With(Pad, kEveryDimFromFirst, true));
  rules.Add("tril triu", "Tensor x, int diagonal=0", Triangle, kTrianglePolicy);
  rules.Add("tril_triu", "Tensor x, int diagonal=0, bool lower=False", Triangle, kTrianglePolicy);

  rules.Aten("pad", "Tensor self, int[] pad, str mode=constant, float? value",
             With(Pad, kSomeDimsFromLast, true));
  rules.Aten("constant_pad_nd", "Tensor self, int[] pad, Scalar value=0",
             With(Pad, kSomeDimsFromLast, true));
  rules.Aten(
      "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
      "replication_pad2d replication_pad3d",
      "Tensor self, int[] pad|padding", With(Pad, kSomeDimsFromLast, false));
  rules.Aten("tril triu", "Tensor self, int diagonal=0", Triangle, kTrianglePolicy);
}

}  // namespace spmd
