// ProcessMesh.
#include "bindings/types.h"
#include "layout/text.h"

namespace spmd::python {
namespace {

constexpr std::string_view kNestedRanks = "a nested list or an array of process ids";

void ReadRanks(py::handle value, int depth, Shape& shape, std::vector<int64_t>& ranks) {
  const std::optional<int64_t> rank = depth ? AsInt(value, "a process id") : std::nullopt;
  const auto fail_ragged = [] {
    Fail("the mesh is ragged: its rows must all have the same length and depth.");
  };
  if (rank) {
    if (depth != shape.size()) fail_ragged();
    if (std::ssize(ranks) == kMaxMeshRanks) Fail("a mesh has at most ", kMaxMeshRanks, " ranks.");
    ranks.push_back(*rank);
    return;
  }
  if (depth == kMaxMeshAxes) Fail("a mesh has at most ", kMaxMeshAxes, " axes.");
  const py::tuple items =
      depth ? ToItems(value, "each process id", "an int") : ToItems(value, "mesh", kNestedRanks);
  if (items.empty()) Fail("a mesh cannot be empty: each axis needs at least one process.");
  if (ranks.empty()) shape.push_back(py::len(items));
  if (depth >= shape.size() || shape[depth] != static_cast<int64_t>(items.size())) fail_ragged();
  for (py::handle item : items) ReadRanks(item, depth + 1, shape, ranks);
}

PyMesh NewMesh(const py::args& args, const py::kwargs& kwargs) {
  const auto [nested, dim_names] = Unpack("ProcessMesh", {"mesh", "dim_names"}, 1, args, kwargs);
  Shape shape;
  std::vector<int64_t> ranks;
  ReadRanks(nested, 0, shape, ranks);
  std::vector<std::string> names;
  if (!dim_names.is_none()) {
    names = ToTexts(dim_names, "dim_names");
    if (names.empty()) Fail("dim_names is empty; give a name for each mesh dim, or None.");
  }
  return {Mesh::Create(std::move(shape), std::move(ranks), std::move(names))};
}

PyMesh MakeMesh(const py::args& args, const py::kwargs& kwargs) {
  if (!args.empty()) {
    Fail<TypeError>("make_mesh takes axes by keyword, as in make_mesh(dp=2, tp=4).");
  }
  Shape shape;
  std::vector<std::string> names;
  for (const auto& [name, size] : kwargs) {
    names.emplace_back(ToText(name, "an axis name"));
    shape.push_back(ToInt(size, Cat("the size of mesh axis ", names.back())));
    if (shape.back() < 1) {
      Fail("the size of mesh axis ", names.back(), " must be at least 1, got ", shape.back(), ".");
    }
  }
  return {Mesh::Create(std::move(shape), std::move(names))};
}

py::list NestedRanks(const Mesh& mesh) {
  py::list level = ToList(mesh.ranks());
  for (int axis = mesh.ndim() - 1; axis > 0; --axis) {
    py::list rows;
    const auto size = static_cast<py::ssize_t>(mesh.size(axis));
    for (py::ssize_t at = 0; at < static_cast<py::ssize_t>(level.size()); at += size) {
      rows.append(level[py::slice(at, at + size, 1)]);
    }
    level = rows;
  }
  return level;
}

}  // namespace

const MeshPtr& ToMesh(py::handle value, std::string_view what) {
  if (const PyMesh* mesh = As<PyMesh>(value)) return mesh->mesh;
  FailType(what, "a ProcessMesh", value);
}

AxisSet ToAxes(py::handle names, const Mesh& mesh) {
  AxisSet axes;
  for (const std::string& name : ToTexts(names, "axes")) axes.add(mesh.AxisNamed(name));
  return axes;
}

void BindMesh(py::module_& module) {
  NativeClass<PyMesh> mesh(module, "ProcessMesh", R"(Process ids arranged on named axes.

ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]], dim_names=["dp", "tp"]))",
                           &NewMesh);
  mesh.def_property_readonly("shape", [](const PyMesh& self) { return ToList(self.mesh->shape()); })
      .def_property_readonly("ndim", [](const PyMesh& self) { return self.mesh->ndim(); })
      .def_property_readonly("size", [](const PyMesh& self) { return self.mesh->ranks().size(); })
      .def_property_readonly("dim_names",
                             [](const PyMesh& self) { return ToList(self.mesh->names()); })
      .def_property_readonly("process_ids",
                             [](const PyMesh& self) { return ToList(self.mesh->ranks()); })
      .def("__str__", [](const PyMesh& self) { return Cat(*self.mesh); })
      .def("__repr__", [](const PyMesh& self) { return Cat("ProcessMesh", *self.mesh); })
      .def("_layout",
           [](const PyMesh& self, py::handle layout) {
             return PyLayout{self.mesh, ToLayout(layout, *self.mesh)};
           })
      .def("_group", [](const PyMesh& self, int64_t rank, py::handle axes) {
        return ToList(self.mesh->Group(rank, ToAxes(axes, *self.mesh)));
      });
  DefValueEquality(mesh);
  DefPickling(mesh, [](const PyMesh& self) {
    return py::make_tuple(TypeObject<PyMesh>(),
                          py::make_tuple(NestedRanks(*self.mesh), ToList(self.mesh->names())));
  });
  DefMethod(
      mesh, "spec", "text",
      [](const PyMesh& self, py::handle text) {
        return PySpec(ParseSpec(ToText(text, "a spec's text"), self.mesh));
      },
      "A DistTensorSpec on this mesh from its text, such as 'bf16[8@dp, 1024@tp]'.");
  module.def("make_mesh", &MakeMesh,
             "A mesh of the ranks 0, 1, 2, ..., as in make_mesh(dp=2, tp=4).");
}

}  // namespace spmd::python
