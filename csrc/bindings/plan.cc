// Plans and their programs. The class is private: spmd.Plan wraps it.
#include "bindings/inference.h"
#include "graph/propagate.h"
#include "graph/scheduled.h"
#include "layout/text.h"

namespace spmd::python {
namespace {

PySpec SpecIn(const ScheduledPlan& self, int value, const Layout& layout) {
  return Spec{self.plan.graph->values()[value].type, layout, self.plan.mesh};
}

// Instructions go to Python as their kind, followed by the fields in spmd/_runtime/program.py.
py::tuple MoveTuple(const ScheduledPlan& self, const char* kind, int value, int from, int to,
                    const std::vector<Layout>& layouts, int bucket) {
  return py::make_tuple(kind, from, to, SpecIn(self, value, layouts[from]),
                        SpecIn(self, value, layouts[to]),
                        bucket == kNoBucket ? py::none() : py::cast(bucket));
}

py::list Forward(const ScheduledPlan& self) {
  const std::vector<Layout>& layouts = self.forward.slot_layouts;
  py::list instructions;
  for (const auto& instruction : self.forward.instructions) {
    if (const auto* move = std::get_if<Program::Move>(&instruction)) {
      instructions.append(MoveTuple(self, "move", move->value, move->from_slot, move->to_slot,
                                    layouts, move->bucket));
      continue;
    }
    const Program::Run& run = std::get<Program::Run>(instruction);
    PyInference op = {self.plan.sharded_op(run.node), {}};
    for (int slot : run.input_slots) op.given.push_back(layouts[slot]);
    instructions.append(py::make_tuple("run", run.node, ToList(run.input_slots),
                                       ToList(run.output_slots), std::move(op)));
  }
  return instructions;
}

py::list Backward(const ScheduledPlan& self) {
  py::list instructions;
  for (const auto& instruction : self.backward.instructions) {
    if (const auto* move = std::get_if<BackwardProgram::Move>(&instruction)) {
      instructions.append(MoveTuple(self, "move", move->value, move->from_slot, move->to_slot,
                                    self.backward.slot_layouts, move->bucket));
    } else if (const auto* again = std::get_if<BackwardProgram::Regather>(&instruction)) {
      instructions.append(MoveTuple(self, "regather", again->value, again->value, again->slot,
                                    self.forward.slot_layouts, again->bucket));
    } else if (const auto* replay = std::get_if<BackwardProgram::Replay>(&instruction)) {
      instructions.append(py::make_tuple("replay", ToList(replay->instructions)));
    } else {
      const auto& run = std::get<BackwardProgram::Run>(instruction);
      instructions.append(py::make_tuple("differentiate", run.node, ToList(run.input_slots),
                                         ToList(run.output_slots)));
    }
  }
  return instructions;
}

// {source: (slot, spec)}.
py::dict Gradients(const ScheduledPlan& self) {
  py::dict gradients;
  for (const auto& [value, slot] : self.backward.gradients) {
    gradients[py::int_(value)] =
        py::make_tuple(slot, SpecIn(self, value, self.backward.slot_layouts[slot]));
  }
  return gradients;
}

ScheduledPlan PropagatePins(std::shared_ptr<Graph> graph, py::handle mesh_object,
                            const py::list& items, bool training) {
  const MeshPtr mesh = ToMesh(mesh_object);
  const std::vector<Pin> pins = ToPins(items, *mesh);
  const py::gil_scoped_release release;
  Pinned pinned = ResolvePins(*graph, *mesh, pins);
  Dataflow flow(*graph, training);
  Plan plan = Propagate(graph, flow, mesh, std::move(pinned));
  if (training) plan.training.emplace();
  return ScheduledPlan(std::move(plan), std::move(flow));
}

// None, or the fields of a Training in spmd/_runtime/program.py.
py::object TrainingChoices(const ScheduledPlan& self) {
  if (!self.plan.training) return py::none();
  const Training& training = *self.plan.training;
  py::list blocks;
  py::dict pending, meetings;
  for (const Block& block : training.recomputed) blocks.append(block.name);
  for (const auto& [node, axes] : training.pending) {
    pending[py::int_(node)] = ToList(self.plan.mesh->names(axes));
  }
  for (const auto& [value, layout] : training.meetings) {
    meetings[py::int_(value)] = FormatLayout(layout, self.plan.mesh.get());
  }
  return py::make_tuple(blocks, ToList(training.kept), pending, meetings);
}

}  // namespace

std::vector<Pin> ToPins(const py::list& items, const Mesh& mesh) {
  std::vector<Pin> pins;
  for (py::handle item : items) {
    const auto pair = py::reinterpret_borrow<py::tuple>(item);
    const std::string key(ToText(pair[0], "a pin's key"));
    pins.push_back({key, InContext([&] { return Cat("the pin ", Quote(key)); },
                                   [&] { return ToLayout(pair[1], mesh); })});
  }
  return pins;
}

void BindPlan(py::module_& module) {
  PrivateClass<ScheduledPlan>(module, "Plan")
      .def("spec",
           [](const ScheduledPlan& self, size_t value) {
             if (value >= self.plan.layouts.size()) Fail("the plan has no value ", value, ".");
             return PySpec(self.plan.spec(static_cast<int>(value)));
           })
      .def("collectives", [](const ScheduledPlan& self) { return ToList(self.Collectives()); })
      .def("forward", &Forward)
      .def("backward", &Backward)
      .def("gradients", &Gradients)
      .def("dropped",
           [](const ScheduledPlan& self) {
             py::dict roots;
             for (const auto& [slot, root] : self.backward.dropped) roots[py::int_(slot)] = root;
             return roots;
           })
      .def("training", &TrainingChoices)
      .def("on",
           [](const ScheduledPlan& self, std::shared_ptr<Graph> graph) {
             if (const std::string difference = FirstDifference(*graph, *self.plan.graph);
                 !difference.empty()) {
               Fail("the plan was made for another graph: ", difference);
             }
             Plan plan = self.plan;
             plan.graph = std::move(graph);
             return ScheduledPlan(plan);
           })
      .def_property_readonly("loss", [](const ScheduledPlan& self) {
        return self.plan.training ? py::cast(self.flow.loss()) : py::none();
      });

  module.def("propagate", &PropagatePins);
}

}  // namespace spmd::python
