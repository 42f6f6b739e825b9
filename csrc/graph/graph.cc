#include "graph/graph.h"

#include "rule/builder.h"
#include "rule/explain.h"

namespace spmd {
namespace {

constexpr int kMostNodes = 1 << 18;

std::string CallKey(const Rule& rule, const Arguments& arguments,
                    const std::vector<TensorType>* results) {
  std::string key = Cat(reinterpret_cast<uintptr_t>(&rule));
  for (const Arguments::Item& item : arguments.items) {
    const std::string* text = std::get_if<std::string>(&item.value);
    key += Cat(";", item.keyword, "=", static_cast<int>(item.kind), ":", item.count, ":",
               item.value.index(), text ? Cat(text->size(), ":", *text) : FormatAttr(item.value));
  }
  for (const TensorType* type : arguments.tensors) key += type ? Cat(";", *type) : ";";
  return results ? Cat(key, "->", Join(*results)) : key;
}

// The framework has the last word on dtypes, but a shape that differs means a wrong rule.
void MatchResults(Op& op, const std::vector<TensorType>& results) {
  SmallVector<Shape, 2> ours, theirs;
  for (const OperandInfo& output : op.sig.outputs) ours.push_back(output.type.shape);
  for (const TensorType& result : results) theirs.push_back(result.shape);
  bool agree = ours.size() == theirs.size();
  for (int i = 0; agree && i < ours.size(); ++i) {
    OperandInfo& output = op.sig.outputs[i];
    agree = output.is_placeholder || ShapesAgree(ours[i], theirs[i]);
    const bool is_recast = output.type.dtype != results[i].dtype;
    if (is_recast && (IsExact(output.type.dtype) || IsExact(results[i].dtype))) {
      op.sig.linear_groups.clear();
    }
    if (output.is_placeholder) output.parts.clear();
    output.type = results[i];
  }
  if (!agree) {
    Fail(FormatCall(op.call), ": the rule gives outputs of shapes ", ours, ", but the op returns ",
         theirs, ".");
  }
}

}  // namespace

void Graph::AddName(const std::string& name, ValueIds values) {
  if (!name_index_.emplace(name, names_.size()).second) {
    Fail("two tensors of the graph are named ", Quote(name), "; rename one.");
  }
  names_.push_back({name, std::move(values)});
}

std::string Graph::FreeName(const std::string& wanted) {
  std::string name = wanted;
  while (Find(name)) name = Cat(wanted, "_", ++name_uses_[wanted]);
  return name;
}

int Graph::AddSource(const std::string& name, TensorType type, ValueKind kind,
                     bool takes_gradient) {
  InContext([&] { return name; }, [&] { CheckShape(type.shape); });
  const int id = static_cast<int>(values_.size());
  const std::string given = kind == ValueKind::kConstant ? FreeName(name) : name;
  AddName(given, {id});
  takes_gradient = takes_gradient && !IsExact(type.dtype);
  values_.push_back({given, std::move(type), kind, -1, takes_gradient});
  return id;
}

void Graph::AddAlias(const std::string& name, int value) { AddName(name, {value}); }

int Graph::Append(const std::string& name, std::shared_ptr<const Op> op,
                  std::span<const int> tensors) {
  const int id = static_cast<int>(nodes_.size());
  if (id == kMostNodes) {
    Fail("a graph has at most ", kMostNodes,
         " nodes; plan a part of the model, or fewer steps of a loop.");
  }
  Node node = {FreeName(name), std::move(op), {}, {}};
  for (const Operand& input : node.op->call.inputs()) node.inputs.push_back(tensors[input.source]);
  const auto& outputs = node.op->sig.outputs;
  for (const OperandInfo& output : outputs) {
    node.outputs.push_back(static_cast<int>(values_.size()));
    values_.push_back({node.name, output.type, ValueKind::kResult, id});
    if (outputs.size() == 1) continue;
    values_.back().name = FreeName(Cat(node.name, "[", node.outputs.size() - 1, "]"));
    AddName(values_.back().name, {node.outputs.back()});
  }
  AddName(node.name, node.outputs);
  nodes_.push_back(std::move(node));
  return id;
}

int Graph::AddNode(const std::string& name, const RulePtr& rule, const Arguments& arguments,
                   std::span<const int> tensors, const std::vector<TensorType>* results) {
  const std::string key = CallKey(*rule, arguments, results);
  auto known = ops_by_call_.find(key);
  if (known == ops_by_call_.end()) {
    InContext([&] { return Cat("node ", Quote(name)); },
              [&] {
                auto op = std::make_shared<Op>(rule, arguments);
                if (results) MatchResults(*op, *results);
                known = ops_by_call_.emplace(key, std::move(op)).first;
              });
  }
  return Append(name, known->second, tensors);
}

int Graph::AddFallback(const std::string& name, const std::string& op_name,
                       std::span<const int> inputs, const std::vector<TensorType>& results) {
  const auto describe = [results](const OpCall& op) {
    SignatureBuilder sig(op);
    for (const Operand& input : op.inputs()) sig.WholeInput(input);
    for (const TensorType& result : results) {
      sig.Output("out", sig.Whole(result.shape), result.dtype);
    }
    sig.Random();  // For all we know.
    Signature built = sig.Build();
    built.has_opaque_backward = true;
    return built;
  };
  Arguments arguments;
  for (int input : inputs) arguments.tensors.push_back(&values_[input].type);
  Arguments::Item& list = arguments.items.emplace_back("");
  list.kind = Arguments::Kind::kTensorList;
  list.count = arguments.tensors.size();
  auto rule = std::make_shared<const Rule>(
      op_name, std::vector<Overload>{{Schema::Parse("Tensor[] inputs"), describe}});
  const int id = Append(name, std::make_shared<const Op>(rule, arguments), inputs);
  nodes_[id].is_fallback = true;
  return id;
}

std::string Graph::AddOutput(const std::string& wanted, int value) {
  const Name* taken = Find(wanted);
  std::string name = wanted;
  if (!taken || taken->values != ValueIds{value}) {
    if (taken) name = FreeName(Cat("output.", wanted));
    AddAlias(name, value);
  }
  outputs_.push_back({name, value});
  return name;
}

const Name* Graph::Find(const std::string& name) const {
  const auto found = name_index_.find(name);
  return found == name_index_.end() ? nullptr : &names_[found->second];
}

const Name& Graph::Get(const std::string& name) const {
  if (const Name* found = Find(name)) return *found;
  constexpr size_t kNamesShown = 6;
  std::vector<std::string> all, shown;
  for (const Name& known : names_) {
    all.push_back(known.text);
    if (shown.size() < kNamesShown) shown.push_back(Quote(known.text));
  }
  std::string stem = name;
  std::erase(stem, '*');
  const std::string near =
      Suggest(stem.substr(std::min(stem.size(), stem.find_first_not_of('.'))), all);
  Fail(Quote(name), " matches no input, parameter, node or output of the graph.",
       near.empty() ? Cat(" Its names begin ", Join(shown), ".") : near);
}

std::string FirstDifference(const Graph& graph, const Graph& other) {
  const auto describe = [](const Graph& of, size_t id) -> std::string {
    if (id >= of.nodes().size()) return "missing";
    const Node& node = of.nodes()[id];
    std::vector<std::string> inputs;
    for (int value : node.inputs) inputs.push_back(of.values()[value].name);
    return Cat(Quote(node.name), " = ", FormatCall(node.op->call), " of ", Join(inputs));
  };
  for (size_t id = 0; id < std::max(graph.nodes().size(), other.nodes().size()); ++id) {
    if (const std::string a = describe(graph, id), b = describe(other, id); a != b) {
      return Cat("node ", id, " is ", a, " here, and ", b, " there.");
    }
  }
  const bool same_order =
      std::ranges::equal(graph.values(), other.values(), {}, &Value::name, &Value::name);
  return same_order ? "" : "their inputs differ, or come in another order.";
}

}  // namespace spmd
