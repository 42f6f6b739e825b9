#include "rule/precedence.h"

#include "layout/text.h"

namespace spmd {
namespace {

// The cuts that the given operands ask for, strongest first.
class Claims {
 public:
  Claims(const Signature& sig, const Mesh& mesh) : sig_(sig), mesh_(mesh) {}

  void Add(const OperandInfo& operand, const Layout& layout) {
    all_flat_ = all_flat_ && IsFlat(layout);
    for (const Cut& given : layout.cuts) {
      const std::optional<Cut> cut = ToFactor(sig_, operand, given);
      if (!cut || !sig_.factors[cut->dim].stock_kernel) continue;
      int index = cuts_.size();
      while (index > 0 && Beats(*cut, cuts_[index - 1])) --index;
      cuts_.insert(index, *cut);
    }
  }

  Strategy Settle() const {
    Strategy strategy;
    for (const Cut& cut : cuts_) {
      if (all_flat_ && (!strategy.factors.CutsOf(cut.dim).empty() || !StaysFlat(cut))) continue;
      TryCut(sig_, strategy, cut, mesh_);
    }
    return strategy;
  }

 private:
  bool Beats(const Cut& a, const Cut& b) const {
    const int lead = sig_.factors[a.dim].precedence - sig_.factors[b.dim].precedence;
    if (lead != 0) return lead > 0;
    return sig_.paddle.larger_axis_wins && mesh_.size(a.axis) > mesh_.size(b.axis);
  }

  // Only the outermost factor of a dim can be cut without a stride.
  bool StaysFlat(const Cut& cut) const {
    if (cut.blocks != 1) return false;
    if (!sig_.factors[cut.dim].needs_even) return true;
    const auto has_it_inside = [&](const OperandInfo& operand) {
      return std::ranges::any_of(operand.parts, [&](const Part& part) {
        return part.factor == cut.dim && part.blocks != 1;
      });
    };
    return std::ranges::none_of(sig_.inputs, has_it_inside) &&
           std::ranges::none_of(sig_.outputs, has_it_inside);
  }

  const Signature& sig_;
  const Mesh& mesh_;
  SmallVector<Cut, 8> cuts_;
  bool all_flat_ = true;
};

// Only the first input that has a factor can be refused; the others follow it.
void CheckRefusals(const OpCall& call, const Signature& sig, const Mesh& mesh, int input,
                   const Layout& layout) {
  for (const Cut& given : layout.cuts) {
    const std::optional<Cut> cut = ToFactor(sig, sig.inputs[input], given);
    if (!cut || !sig.factors[cut->dim].refusal) continue;
    const auto has_it = [&](const OperandInfo& operand) { return operand.Has(cut->dim); };
    if (std::any_of(sig.inputs.begin(), sig.inputs.begin() + input, has_it)) continue;
    Fail(call.name(), ": dim ", given.dim, " of ", call.NameOf(call.inputs()[input]), " = ",
         FormatSpec(sig.inputs[input].type, layout, &mesh), " is cut, but ",
         sig.factors[cut->dim].refusal,
         ". Set that dim's mapping to -1, or use spmd.infer, which can run this cut.");
  }
}

}  // namespace

bool IsFlat(const Layout& layout) {
  int dim = -1;
  for (const Cut& cut : layout.cuts) {
    if (cut.blocks != 1 || std::exchange(dim, cut.dim) == cut.dim) return false;
  }
  return true;
}

Strategy InferForward(const OpCall& call, const Signature& sig, const Mesh& mesh,
                      std::span<const Layout* const> inputs) {
  Claims claims(sig, mesh);
  const bool may_refuse = std::ranges::any_of(sig.factors, &FactorInfo::refusal);
  for (int i = 0; i < sig.inputs.size(); ++i) {
    if (may_refuse) CheckRefusals(call, sig, mesh, i, *inputs[i]);
    if (!sig.inputs[i].is_unread()) claims.Add(sig.inputs[i], *inputs[i]);
  }
  for (int i = 0; i < sig.inputs.size(); ++i) {
    if (sig.inputs[i].is_unread()) claims.Add(sig.inputs[i], *inputs[i]);
  }
  Strategy strategy = claims.Settle();
  if (sig.paddle.keeps_partial) TryCarry(sig, strategy, 0, *inputs[0], mesh);
  return strategy;
}

Strategy InferBackward(const Signature& sig, const Mesh& mesh,
                       std::span<const Layout* const> outputs) {
  Claims claims(sig, mesh);
  const int count = sig.outputs.size();
  for (int n = 0; n < count; ++n) {
    const int i = sig.paddle.last_operand_first ? count - 1 - n : n;
    if (outputs[i]) claims.Add(sig.outputs[i], *outputs[i]);
  }
  return claims.Settle();
}

}  // namespace spmd
