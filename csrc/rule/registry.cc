#include "rule/registry.h"

#include <mutex>

namespace spmd {
namespace {

constexpr std::string_view kAtenTensorOptions[] = {"layout", "device", "pin_memory",
                                                   "memory_format", "generator"};

std::string WithDots(std::string_view name) {
  std::string dotted(name);
  if (const size_t at = dotted.find("::"); at != dotted.npos) dotted.replace(at, 2, ".");
  return dotted;
}

}  // namespace

void Registry::AddOverload(const std::string& name, const Overload& overload) {
  const RulePtr known = Find(name);
  Rule rule = known && known->name == name ? *known : Rule{name, {}};
  rule.overloads.push_back(overload);
  Replace(std::move(rule));
}

void Registry::Add(std::string_view names, std::string_view schema, const Describe& describe,
                   const PaddlePolicy& policy) {
  const Overload overload = {Schema::Parse(schema), describe, &policy};
  for (const std::string& name : Split(names, ' ')) AddOverload(name, overload);
}

void Registry::Aten(std::string_view names, std::string_view schema, const Describe& describe,
                    const PaddlePolicy& policy) {
  Overload overload = {Schema::Parse(schema), describe, &policy};
  overload.schema.ignored_keywords = kAtenTensorOptions;
  overload.schema.takes_empty_as_absent = false;
  for (const std::string& name : Split(names, ' ')) AddOverload(Cat("aten.", name), overload);
}

void Registry::Replace(Rule rule) {
  rule.name = WithDots(rule.name);
  RulePtr swapped = std::make_shared<const Rule>(std::move(rule));
  const std::unique_lock lock(mutex_);
  // The old rule dies after the lock is released, as its destructor may call into Python.
  rules_[swapped->name].swap(swapped);
  ++version_;
}

RulePtr Registry::Find(std::string_view name) const {
  const std::shared_lock lock(mutex_);
  auto found = rules_.find(name);
  if (found != rules_.end()) return found->second;
  const std::string dotted = WithDots(name);
  found = rules_.find(dotted);
  if (found == rules_.end() && dotted.find('.') != dotted.rfind('.')) {
    found = rules_.find(dotted.substr(0, dotted.rfind('.')));
  }
  return found == rules_.end() ? nullptr : found->second;
}

RulePtr Registry::Get(std::string_view name) const {
  if (RulePtr rule = Find(name)) return rule;
  Fail<UnknownOpError>("there is no rule for the op ", Quote(name), ".", Suggest(name, Names()),
                       " spmd.rule_names() lists the ops that have one.");
}

std::vector<std::string> Registry::Names() const {
  const std::shared_lock lock(mutex_);
  std::vector<std::string> names;
  for (const auto& entry : rules_) names.push_back(entry.first);
  std::ranges::sort(names);
  return names;
}

}  // namespace spmd
