// Graphs and plans. These classes are private: spmd.Graph and spmd.Plan wrap them.
#include "bindings/call.h"
#include "bindings/inference.h"
#include "graph/backward.h"
#include "graph/propagate.h"
#include "ops/builtin.h"

namespace spmd::python {
namespace {

// Stands for a graph's value among an op's arguments.
struct PyValue {
  int id;
  TensorType type;
};

struct PyPlan {
  Plan plan;
  Program program;
  std::optional<BackwardProgram> backward;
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

PyPlan PropagatePins(std::shared_ptr<Graph> graph, py::handle mesh_object, const py::list& items,
                     bool training) {
  const MeshPtr mesh = ToMesh(mesh_object);
  std::vector<Pin> pins;
  for (py::handle item : items) {
    const auto pair = py::reinterpret_borrow<py::tuple>(item);
    const std::string key(ToText(pair[0], "a pin's key"));
    pins.push_back({key, InContext([&] { return Cat("the pin ", Quote(key)); },
                                   [&] { return ToLayout(pair[1], *mesh); })});
  }
  const py::gil_scoped_release release;
  PyPlan result = {Propagate(graph, mesh, pins), {}};
  result.program = Schedule(result.plan);
  if (training) result.backward = Differentiate(result.plan, result.program);
  return result;
}

// ("move", from slot, to slot, from spec, to spec) or ("run", node, input slots, output slots, op).
py::list Instructions(const PyPlan& self) {
  py::list instructions;
  for (const auto& instruction : self.program.instructions) {
    if (const auto* move = std::get_if<Program::Move>(&instruction)) {
      const auto spec = [&](int slot) {
        return PySpec({self.plan.graph->values()[move->value].type, self.program.slot_layouts[slot],
                       self.plan.mesh});
      };
      instructions.append(py::make_tuple("move", move->from_slot, move->to_slot,
                                         spec(move->from_slot), spec(move->to_slot)));
      continue;
    }
    const Program::Run& run = std::get<Program::Run>(instruction);
    PyInference op = {self.plan.sharded_op(run.node), {}};
    for (int slot : run.input_slots) op.given.push_back(self.program.slot_layouts[slot]);
    instructions.append(py::make_tuple("run", run.node, ToList(run.input_slots),
                                       ToList(run.output_slots), std::move(op)));
  }
  return instructions;
}

PySpec SpecIn(const PyPlan& self, int value, const Layout& layout) {
  return Spec{self.plan.graph->values()[value].type, layout, self.plan.mesh};
}

// None, or (loss, {source: (slot, spec)}, dropped slots, instructions). An instruction is ("move"
// or "finish" or "regather", from slot, to slot, from spec, to spec) or ("run", node, slots,
// slots).
py::object Backward(const PyPlan& self) {
  if (!self.backward) return py::none();
  const BackwardProgram& program = *self.backward;
  py::list instructions;
  for (const auto& instruction : program.instructions) {
    if (const auto* move = std::get_if<BackwardProgram::Move>(&instruction)) {
      instructions.append(
          py::make_tuple(move->is_last ? "finish" : "move", move->from_slot, move->to_slot,
                         SpecIn(self, move->value, program.slot_layouts[move->from_slot]),
                         SpecIn(self, move->value, program.slot_layouts[move->to_slot])));
    } else if (const auto* again = std::get_if<BackwardProgram::Regather>(&instruction)) {
      const Program::Move& gather = again->move;
      instructions.append(py::make_tuple(
          "regather", gather.value, gather.to_slot, PySpec(self.plan.spec(gather.value)),
          SpecIn(self, gather.value, self.program.slot_layouts[gather.to_slot])));
    } else {
      const auto& run = std::get<BackwardProgram::Run>(instruction);
      instructions.append(
          py::make_tuple("run", run.node, ToList(run.input_slots), ToList(run.output_slots)));
    }
  }
  py::dict gradients;
  for (const auto& [value, slot] : program.gradients) {
    gradients[py::int_(value)] =
        py::make_tuple(slot, SpecIn(self, value, program.slot_layouts[slot]));
  }
  return py::make_tuple(program.loss, gradients, ToList(program.dropped_slots), instructions);
}

py::list Collectives(const PyPlan& self) {
  py::list all = ToList(ListCollectives(self.plan, self.program));
  if (self.backward) all += ToList(ListCollectives(self.plan, self.program, *self.backward));
  return all;
}

}  // namespace

void BindGraph(py::module_& module) {
  py::class_<PyValue>(module, "Value")
      .def_readonly("id", &PyValue::id)
      .def_property_readonly("spec", [](const PyValue& self) { return Unplaced(self.type); });

  py::class_<Graph, std::shared_ptr<Graph>>(module, "Graph")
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
      .def("first_difference", &FirstDifference)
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

  py::class_<PyPlan>(module, "Plan")
      .def("spec",
           [](const PyPlan& self, size_t value) {
             if (value >= self.plan.layouts.size()) Fail("the plan has no value ", value, ".");
             return PySpec(self.plan.spec(static_cast<int>(value)));
           })
      .def("collectives", &Collectives)
      .def("backward", &Backward)
      .def("instructions", &Instructions);

  module.def("propagate", &PropagatePins);
}

}  // namespace spmd::python
