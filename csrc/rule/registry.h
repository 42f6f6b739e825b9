#pragma once

#include <atomic>
#include <shared_mutex>
#include <unordered_map>

#include "rule/op_call.h"
#include "rule/signature.h"

namespace spmd {

// Rules by op name. Safe to read while another thread registers; a rule in use stays alive.
class Registry {
 public:
  using Describe = std::function<Signature(const OpCall&)>;

  // Adds an overload to each of the names, which are separated by spaces. The policy must be a
  // constant, as the overload points to it.
  void Add(std::string_view names, std::string_view schema, const Describe& describe,
           const PaddlePolicy& policy = kDefaultPaddlePolicy);
  // The same, for the names with "aten." before them.
  void Aten(std::string_view names, std::string_view schema, const Describe& describe,
            const PaddlePolicy& policy = kDefaultPaddlePolicy);
  // Makes `rule` the only meaning of its name.
  void Replace(Rule rule);

  // "aten.add.Tensor" and "aten::add" find "aten.add". Null if there is no rule.
  RulePtr Find(std::string_view name) const;
  // The same, but fails with the near names.
  RulePtr Get(std::string_view name) const;
  std::vector<std::string> Names() const;
  // Changes whenever a rule does.
  uint64_t version() const { return version_; }

 private:
  void AddOverload(const std::string& name, const Overload& overload);

  struct NameHash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  mutable std::shared_mutex mutex_;
  std::unordered_map<std::string, RulePtr, NameHash, std::equal_to<>> rules_;
  std::atomic<uint64_t> version_ = 0;
};

}  // namespace spmd
