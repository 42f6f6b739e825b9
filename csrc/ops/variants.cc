// ATen ops that mean what another does, but write to their first input or copy a view.
#include "ops/common.h"

namespace spmd {
namespace {

void AddVariant(Registry& rules, std::string_view original, std::string_view suffix,
                Registry::Describe (*change)(Registry::Describe)) {
  Rule rule = *rules.Get(Cat("aten.", original));
  rule.name += suffix;
  for (Overload& overload : rule.overloads) overload.describe = change(overload.describe);
  rules.Replace(std::move(rule));
}

Registry::Describe InPlace(Registry::Describe describe) {
  return Marked(std::move(describe), &Signature::is_in_place);
}

Registry::Describe Copying(Registry::Describe describe) {
  return [=](const OpCall& op) {
    Signature sig = describe(op);
    sig.cost.result = OpCost::kNew;
    return sig;
  };
}

}  // namespace

void AddVariantRules(Registry& rules) {
  for (const char* name :
       {"addmm", "baddbmm", "detach", "index_fill", "index_put", "index_reduce", "scatter"}) {
    AddVariant(rules, name, "_", InPlace);
  }
  for (const char* name : {"diagonal", "expand", "split_with_sizes"}) {
    AddVariant(rules, name, "_copy", Copying);
  }
}

}  // namespace spmd
