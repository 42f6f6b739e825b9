// Graphs. The class is private: spmd.Graph wraps it.
#include "bindings/call.h"
#include "graph/pins.h"
#include "ops/builtin.h"

namespace spmd::python {
namespace {

// Stands for a graph's value among an op's arguments.
struct PyValue {
  int id;
  TensorType type;
};

constexpr std::string_view kValueKinds[] = {"input", "parameter", "constant", "result"};

const TensorType* TypeOfValue(py::handle value) {
  const PyValue* found = As<PyValue>(value);
  return found ? &found->type : nullptr;
}

PySpec Unplaced(const TensorType& type) {
  return Spec{type, Layout::Replicated(type.rank()), nullptr};
}

PyValue ValueOf(const Graph& graph, int id) { return {id, graph.values().at(id).type}; }

py::list OutputsOf(const Graph& graph, int node) {
  py::list outputs;
  for (int id : graph.nodes()[node].outputs) outputs.append(ValueOf(graph, id));
  return outputs;
}

std::vector<TensorType> ToTypes(py::handle specs) {
  std::vector<TensorType> types;
  for (py::handle spec : specs) types.push_back(ToSpec(spec, "a result").type);
  return types;
}

py::list AddNode(Graph& graph, const std::string& name, const std::string& op,
                 const py::tuple& args, const py::dict& kwargs, py::handle results) {
  Call call(&TypeOfValue);
  for (py::handle arg : args) call.Add(arg);
  call.AddKeywords(kwargs);
  SmallVector<int, 8> tensors;
  for (int i = 0; i < call.arguments().tensors.size(); ++i) {
    const PyValue* value = As<PyValue>(call.tensor(i));
    tensors.push_back(value ? value->id : -1);
  }
  const std::vector<TensorType> types =
      results.is_none() ? std::vector<TensorType>() : ToTypes(results);
  return OutputsOf(graph, graph.AddNode(name, DefaultRegistry().Get(op), call.arguments(), tensors,
                                        results.is_none() ? nullptr : &types));
}

py::list AddFallback(Graph& graph, const std::string& name, const std::string& op,
                     const py::list& inputs, py::handle results) {
  SmallVector<int, 8> ids;
  for (py::handle input : inputs) ids.push_back(input.cast<const PyValue&>().id);
  return OutputsOf(graph, graph.AddFallback(name, op, ids, ToTypes(results)));
}

// A node's arguments by keyword, less those left at their defaults.
py::dict Keywords(const Graph& graph, int id) {
  const Node& node = graph.nodes().at(id);
  const OpCall& call = node.op->call;
  py::dict keywords;
  for (int i = 0; i < std::ssize(call.schema().params); ++i) {
    const Param& param = call.schema().params[i];
    py::list tensors;
    for (const Operand& input : call.inputs()) {
      if (input.param != i) continue;
      while (static_cast<int>(tensors.size()) < input.element) tensors.append(py::none());
      tensors.append(ValueOf(graph, node.inputs[input.index]));
    }
    const py::str name(param.shown_name());
    if (!tensors.empty()) {
      keywords[name] =
          param.type == ParamType::kTensorList ? py::object(tensors) : py::object(tensors[0]);
    } else if (!param.default_value || call.attr(i) != *param.default_value) {
      keywords[name] = FromAttr(call.attr(i));
    }
  }
  return keywords;
}

}  // namespace

void BindGraph(py::module_& module) {
  PrivateClass<PyValue>(module, "Value")
      .def_readonly("id", &PyValue::id)
      .def_property_readonly("spec", [](const PyValue& self) { return Unplaced(self.type); });

  PrivateClass<Graph, std::shared_ptr<Graph>>(module, "Graph")
      .def(py::init<>())
      .def("add_source",
           [](Graph& self, const std::string& name, py::handle spec, std::string_view kind,
              bool takes_gradient) {
             const auto index = std::ranges::find(kValueKinds, kind) - kValueKinds;
             return ValueOf(self, self.AddSource(name, ToSpec(spec, name).type, ValueKind(index),
                                                 takes_gradient));
           })
      .def("add_alias", [](Graph& self, const std::string& name,
                           const PyValue& value) { self.AddAlias(name, value.id); })
      .def("add_node", &AddNode)
      .def("add_fallback", &AddFallback)
      .def("add_output", [](Graph& self, const std::string& name,
                            const PyValue& value) { return self.AddOutput(name, value.id); })
      .def("has",
           [](const Graph& self, py::handle name) {
             return self.Find(std::string(ToText(name, "a name"))) != nullptr;
           })
      .def("get",
           [](const Graph& self, py::handle name) {
             return ToList(self.Get(std::string(ToText(name, "a name"))).values);
           })
      .def("matches",
           [](const Graph& self, py::handle key) {
             py::list values;
             for (const Name* name : Matches(self, std::string(ToText(key, "a name")))) {
               values += ToList(name->values);
             }
             return values;
           })
      .def("value", &ValueOf)
      .def("kind", [](const Graph& self,
                      int id) { return kValueKinds[static_cast<int>(self.values().at(id).kind)]; })
      .def("keywords", &Keywords)
      .def("value_names",
           [](const Graph& self) {
             py::list names;
             for (const Value& value : self.values()) names.append(value.name);
             return names;
           })
      .def("nodes", [](const Graph& self) {
        py::list nodes;
        for (const Node& node : self.nodes()) {
          nodes.append(py::make_tuple(node.name, node.op->call.name(), ToList(node.inputs),
                                      ToList(node.outputs), node.is_fallback));
        }
        return nodes;
      });
}

}  // namespace spmd::python
