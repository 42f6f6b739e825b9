#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "rule/op.h"

namespace spmd {

enum class ValueKind : uint8_t { kInput, kParameter, kConstant, kResult };

struct Value {
  std::string name;
  TensorType type;
  ValueKind kind;
  int node = -1;                // The one that makes a result.
  bool takes_gradient = false;  // Of a source.
};

using ValueIds = SmallVector<int, 3>;

struct Node {
  std::string name;
  std::shared_ptr<const Op> op;  // Shared by nodes that make the same call.
  ValueIds inputs, outputs;
  bool is_fallback = false;  // It has no rule, and runs replicated.
};

struct Name {
  std::string text;
  ValueIds values;  // Several for a node with several outputs.
};

// Ops on tensors, in the order that they run. A graph knows no mesh and no layout.
class Graph {
 public:
  int AddSource(const std::string& name, TensorType type, ValueKind kind, bool takes_gradient);
  // Gives a value one more name, as a tied weight has.
  void AddAlias(const std::string& name, int value);

  // `tensors` holds the value behind each of `arguments.tensors`. A name that is taken gets a
  // number. `results`, if given, are the types that the framework says the op returns.
  int AddNode(const std::string& name, const RulePtr& rule, const Arguments& arguments,
              std::span<const int> tensors, const std::vector<TensorType>* results = nullptr);
  int AddFallback(const std::string& name, const std::string& op_name, std::span<const int> inputs,
                  const std::vector<TensorType>& results);
  // Returns the name that the output got.
  std::string AddOutput(const std::string& name, int value);

  const std::vector<Value>& values() const { return values_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Name>& names() const { return names_; }
  const std::vector<std::pair<std::string, int>>& outputs() const { return outputs_; }

  const Name* Find(const std::string& name) const;
  // The same, but fails with the near names.
  const Name& Get(const std::string& name) const;

 private:
  void AddName(const std::string& name, ValueIds values);
  std::string FreeName(const std::string& wanted);
  int Append(const std::string& name, std::shared_ptr<const Op> op, std::span<const int> tensors);

  std::vector<Value> values_;
  std::vector<Node> nodes_;
  std::vector<Name> names_;
  std::vector<std::pair<std::string, int>> outputs_;
  std::unordered_map<std::string, size_t> name_index_;
  std::unordered_map<std::string, int> name_uses_;
  std::unordered_map<std::string, std::shared_ptr<const Op>> ops_by_call_;
};

// A sentence on the first node at which two graphs differ, or nothing if a plan for one suits both.
std::string FirstDifference(const Graph& graph, const Graph& other);

}  // namespace spmd
