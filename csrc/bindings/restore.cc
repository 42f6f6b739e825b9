// Builds a plan from a file's choices, and checks each of them.
#include "bindings/types.h"
#include "graph/scheduled.h"

namespace spmd::python {
namespace {

Layout Fitted(py::handle text, const Graph& graph, int id, const Mesh& mesh) {
  const Value& value = graph.values().at(id);
  return InContext([&] { return Quote(value.name); },
                   [&] {
                     const Layout layout = ToLayout(text, mesh);
                     CheckLayout(layout, value.type.shape, mesh);
                     return layout;
                   });
}

Training ToTraining(const py::tuple& choices, const Graph& graph, const Mesh& mesh) {
  Training training;
  std::vector<std::string> names = ToTexts(choices[0], "the recomputed blocks");
  for (const Block& block : FindBlocks(graph)) {
    if (std::erase(names, block.name)) training.recomputed.push_back(block);
  }
  if (!names.empty()) Fail("the graph has no block ", Quote(names[0]), " to recompute.");
  for (py::handle value : choices[1]) training.kept.push_back(value.cast<int>());
  for (const auto& [node, axes] : py::dict(choices[2])) {
    training.pending[node.cast<int>()] = ToAxes(axes, mesh);
  }
  for (const auto& [value, layout] : py::dict(choices[3])) {
    const Layout& meeting = training.meetings[value.cast<int>()] =
        Fitted(layout, graph, value.cast<int>(), mesh);
    if (meeting.op != ReduceOp::kSum) {
      Fail("a gradient can only be a pending sum, not a pending ", meeting.op, ".");
    }
  }
  return training;
}

// From each value's layout, each node's (input layouts, output layouts), and a Training.
ScheduledPlan Restore(std::shared_ptr<Graph> graph, py::handle mesh_object, const py::list& layouts,
                      const py::list& operands, py::handle training) {
  Plan plan = {graph, ToMesh(mesh_object), {}, {}, {}};
  const Mesh& mesh = *plan.mesh;
  for (int id = 0; id < std::ssize(graph->values()); ++id) {
    plan.layouts.push_back(Fitted(layouts[id], *graph, id, mesh));
  }
  for (const Node& node : graph->nodes()) {
    const auto read = [&](int side, const ValueIds& values) {
      const py::tuple texts =
          ToItems(py::tuple(operands[plan.strategies.size()])[side], "a node's layouts", "a list");
      if (std::ssize(texts) != values.size()) {
        Fail("node ", Quote(node.name), " needs a layout for each operand.");
      }
      std::vector<Layout> fitted;
      for (int i = 0; i < values.size(); ++i) {
        fitted.push_back(Fitted(texts[i], *graph, values[i], mesh));
      }
      return fitted;
    };
    const std::optional<Strategy> strategy =
        StrategyWith(node.op->sig, mesh, read(0, node.inputs), read(1, node.outputs));
    if (!strategy) {
      Fail("node ", Quote(node.name), ": ", node.op->call.name(),
           " cannot run with these layouts.");
    }
    plan.strategies.push_back(*strategy);
  }
  if (!training.is_none()) {
    plan.training = ToTraining(py::reinterpret_borrow<py::tuple>(training), *graph, mesh);
  }
  return ScheduledPlan(plan);
}

}  // namespace

void BindRestore(py::module_& module) { module.def("restore", &Restore); }

}  // namespace spmd::python
