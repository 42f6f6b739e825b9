// The op that gives tensors a hand-written backward.
#include "ops/common.h"

namespace spmd {
namespace {

constexpr int64_t kAbsent = -1;

// Returns `values`. In backward, their gradients and `saved` give the gradients of `inputs`.
//
// The caller works out which cuts that backward can run on shards. For each such factor:
//   dims        the dim that it cuts in each operand in turn, or -1
//   pieces      the number that the count of ranks must divide, or 0 if any count will do
//   contiguous  whether strided cuts are ruled out
// A factor that the values lack is summed over, as k is in a product.
Signature CustomBackward(const OpCall& op) {
  const std::span<const Operand> operands = op.inputs(), values = op.inputs("values");
  const Ints cut_dims = op.IntList("dims"), pieces = op.IntList("pieces"),
             contiguous = op.IntList("contiguous");
  if (values.empty() || contiguous.size() != pieces.size() ||
      cut_dims.size() != pieces.size() * std::ssize(operands)) {
    Fail("it needs a value and, for each entry of pieces, one of contiguous and ", operands.size(),
         " of dims.");
  }
  SignatureBuilder sig(op);
  std::vector<Factors> dims;
  for (const Operand& operand : operands) dims.push_back(sig.Whole(operand.shape()));
  for (int i = 0; i < pieces.size(); ++i) {
    const auto dim_of = [&](const Operand& operand) {
      return cut_dims[i * static_cast<int>(operands.size()) + operand.index];
    };
    if (pieces[i] < 0) Fail("pieces cannot be negative, got ", pieces[i], ".");
    const bool is_summed = std::ranges::count(values, kAbsent, dim_of) == std::ssize(values);
    const Factor factor = sig.Add("d", is_summed ? kReduce : kMap,
                                  pieces[i] ? pieces[i] : SignatureBuilder::kUnsized);
    sig.info(factor).needs_even = pieces[i] != 0;
    sig.info(factor).needs_contiguous = contiguous[i] != 0;
    for (const Operand& operand : operands) {
      if (dim_of(operand) == kAbsent) continue;
      dims[operand.index][op.WrapDim("dims", dim_of(operand), operand.rank())] =
          pieces[i] ? sig.Product({factor, sig.Whole()}) : factor;
    }
  }

  SmallVector<SignatureBuilder::InputRef, 4> passing;
  for (const Operand& value : values) {
    sig.Addend(value, dims[value.index]);
    sig.Output("out", dims[value.index], value.dtype());
    passing.push_back(value);
  }
  for (const Operand& input : op.inputs("inputs")) {
    sig.Input(input, dims[input.index]);
    sig.GradientOnly(input);
    passing.push_back(input);
  }
  for (const Operand& saved : op.inputs("saved")) sig.Input(saved, dims[saved.index]);
  sig.LinearIn(passing);
  if (values.size() == 1 && !op.has_input("saved")) sig.cost().result = OpCost::kView;
  Signature built = sig.Build();
  built.has_opaque_backward = true;
  return built;
}

}  // namespace

void AddGradientRules(Registry& rules) {
  for (const char* saved : {"Tensor[] saved, ", ""}) {
    rules.Add("custom_backward",
              Cat("Tensor[] values, Tensor[] inputs, ", saved,
                  "int[]? dims, int[]? pieces, int[]? contiguous"),
              CustomBackward);
  }
}

}  // namespace spmd
