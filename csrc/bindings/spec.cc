// TensorDistAttr and DistTensorSpec. Setters check only the value itself; see PyDistAttr.
#include "bindings/fast.h"
#include "layout/geometry.h"
#include "layout/text.h"
#include "rule/strategy.h"

namespace spmd::python {
namespace {

int ToMeshDim(py::handle value, std::string_view what) {
  const std::optional<int64_t> axis = AsInt(value, what);
  if (!axis) {
    FailType(Cat("each entry of ", what), "an int (a mesh dim, or -1 for replicated)", value);
  }
  if (*axis < -1 || *axis >= kMaxMeshAxes) {
    Fail(what, " holds ", *axis, ", which is not a mesh dim: use 0 to ", kMaxMeshAxes - 1,
         ", or -1 for replicated.");
  }
  return static_cast<int>(*axis);
}

void SetMapping(PyDistAttr& attr, py::handle mapping, bool is_nested) {
  const char* what = is_nested ? "multi_dims_mapping" : "dims_mapping";
  Layout layout;
  const auto add = [&](py::handle entry) {
    const int axis = ToMeshDim(entry, what);
    if (axis < 0) return;
    if (layout.Find(axis)) {
      Fail(what, " uses mesh dim ", axis, " twice; a mesh dim cuts one tensor dim at most.");
    }
    layout.cuts.push_back({layout.rank, axis});
  };
  for (py::handle entry : ToItems(mapping, what, "a list")) {
    if (layout.rank == kMaxRank) {
      Fail(what, " is too long: a tensor's rank is at most ", kMaxRank, ".");
    }
    if (is_nested) {
      for (py::handle inner : ToItems(entry, "each entry of multi_dims_mapping", "a list")) {
        add(inner);
      }
    } else {
      add(entry);
    }
    ++layout.rank;
  }
  layout.SetPartial(attr.layout.partial, attr.layout.op);
  attr.layout = Rebase(std::move(layout), nullptr, attr.mesh.get());
}

py::list GetMapping(const PyDistAttr& attr, bool is_nested) {
  const Layout plain = Rebase(attr.layout, attr.mesh.get(), nullptr);
  py::list mapping(plain.rank);
  for (int dim = 0; dim < plain.rank; ++dim) {
    Ints axes;
    bool is_strided = false;
    for (const Cut& cut : plain.CutsOf(dim)) {
      axes.push_back(cut.axis);
      is_strided |= cut.blocks != 1;
    }
    if (is_strided || (axes.size() > 1 && !is_nested)) {
      Fail(is_nested ? "multi_dims_mapping" : "dims_mapping", " cannot show the layout ",
           FormatLayout(attr.layout, attr.mesh.get()), ": dim ", dim,
           is_strided ? " has a strided cut. Read the spec's layout."
                      : " is cut over several mesh axes. Read multi_dims_mapping.");
    }
    mapping[dim] = is_nested ? py::object(ToList(axes)) : py::int_(axes.empty() ? -1 : axes[0]);
  }
  return mapping;
}

py::object GetMesh(const PyDistAttr& attr) {
  return attr.mesh ? py::cast(PyMesh{attr.mesh}) : py::none();
}

void SetMesh(PyDistAttr& attr, py::handle value) {
  const MeshPtr mesh = value.is_none() ? nullptr : ToMesh(value, "process_mesh");
  attr.layout = Rebase(attr.layout, attr.mesh.get(), mesh.get());
  attr.mesh = mesh;
}

AxisSet ToMeshDims(py::handle dims) {
  const py::object items = PyAnySet_Check(dims.ptr())
                               ? py::list(py::reinterpret_borrow<py::object>(dims))
                               : py::reinterpret_borrow<py::object>(dims);
  AxisSet axes;
  for (py::handle entry : ToItems(items, "partial dims", "a list of mesh dims")) {
    const int axis = ToMeshDim(entry, "partial dims");
    if (axis < 0) Fail("partial dims holds -1, which is not a mesh dim.");
    axes.add(axis);
  }
  return axes;
}

void SetPartialDims(PyDistAttr& attr, const py::args& args, const py::kwargs& kwargs) {
  const auto [dims, name] = Unpack("_set_partial_dims", {"dims", "op"}, 1, args, kwargs);
  const ReduceOp op = name.is_none() ? ReduceOp::kSum : ParseReduceOp(ToText(name, "op"));
  const AxisSet axes = ToMeshDims(dims);
  if (axes.empty()) return;
  if (!(attr.layout.partial - axes).empty() && attr.layout.op != op) {
    Fail("the tensor is already partial by ", attr.layout.op, ", and cannot also be by ", op,
         ": the two do not commute.");
  }
  attr.layout.SetPartial(attr.layout.partial | axes, op);
}

py::dict GetPartial(const PyDistAttr& attr) {
  py::dict partial;
  for (int axis : attr.layout.partial) partial[py::int_(axis)] = NameOf(attr.layout.op);
  return partial;
}

// What the two classes share: a spec answers for its attr.
template <class Class, class AttrOf>
void DefAttrViews(Class& cls, AttrOf attr_of) {
  using Self = typename Class::type;
  for (const bool is_nested : {false, true}) {
    cls.def_property(
        is_nested ? "multi_dims_mapping" : "dims_mapping",
        [=](Self& self) { return GetMapping(attr_of(self), is_nested); },
        [=](Self& self, py::handle value) { SetMapping(attr_of(self), value, is_nested); });
  }
  cls.def_property(
      "process_mesh", [=](Self& self) { return GetMesh(attr_of(self)); },
      [=](Self& self, py::handle value) { SetMesh(attr_of(self), value); });
  cls.def_property_readonly("partial", [=](Self& self) { return GetPartial(attr_of(self)); });
  DefMethod(cls, "_is_partial", nullptr,
            [=](Self& self) { return !attr_of(self).layout.partial.empty(); });
  DefMethod(cls, "_partial_dims", nullptr,
            [=](Self& self) { return py::set(ToList(attr_of(self).layout.partial)); });
  DefValueEquality(cls);
}

py::list CutsToPython(const Layout& layout) {
  py::list cuts;
  for (const Cut& cut : layout.cuts) cuts.append(py::make_tuple(cut.dim, cut.axis, cut.blocks));
  return cuts;
}

py::tuple SaveAttr(const PyDistAttr& attr) {
  return py::make_tuple(GetMesh(attr), attr.layout.rank, CutsToPython(attr.layout),
                        ToList(attr.layout.partial), NameOf(attr.layout.op));
}

py::object RestoreAttr(PyObject*, const FastArguments& arguments) {
  const py::tuple state = arguments.tuple();
  PyDistAttr attr;
  SetMesh(attr, state[0]);
  attr.layout.rank = state[1].cast<int>();
  for (py::handle entry : state[2]) {
    const py::tuple cut = py::reinterpret_borrow<py::tuple>(entry);
    attr.layout.cuts.push_back({cut[0].cast<int>(), cut[1].cast<int>(), cut[2].cast<int64_t>()});
  }
  attr.layout.SetPartial(ToMeshDims(state[3]), ParseReduceOp(state[4].cast<std::string>()));
  return py::cast(attr);
}

const PyDistAttr& ToAttr(py::handle value, std::string_view what) {
  if (const PyDistAttr* attr = As<PyDistAttr>(value)) return *attr;
  FailType(what, "a TensorDistAttr", value);
}

void BindDistAttr(py::module_& module) {
  auto cls = PublicClass<PyDistAttr>(module, "TensorDistAttr",
                                     "A mesh and a layout, seen through dims_mapping: the mesh dim "
                                     "that cuts each tensor dim, or -1.");
  cls.def(py::init([](const py::args& args, const py::kwargs& kwargs) {
       const auto [other] = Unpack("TensorDistAttr", {"other"}, 0, args, kwargs);
       return other.is_none() ? PyDistAttr() : ToAttr(other, "other");
     }))
      .def("_set_partial_dims", &SetPartialDims)
      .def("__repr__", [](const PyDistAttr& self) {
        return Cat("TensorDistAttr(", FormatLayout(self.layout, self.mesh.get()),
                   self.mesh ? Cat(" on mesh ", *self.mesh) : " with no mesh", ")");
      });
  DefFast<RestoreAttr>(module, "restore_attr", "");
  DefPickling(cls, [module](const PyDistAttr& self) {
    return py::make_tuple(module.attr("restore_attr"), SaveAttr(self));
  });
  DefAttrViews(cls, [](PyDistAttr& self) -> PyDistAttr& { return self; });
  DefMethod(cls, "_clean_partial_dims", "dims", [](PyDistAttr& self, py::handle dims) {
    self.layout.SetPartial(self.layout.partial - ToMeshDims(dims), self.layout.op);
  });
  DefMethod(cls, "_clean_partial_status", nullptr,
            [](PyDistAttr& self) { self.layout.SetPartial({}, self.layout.op); });
}

PySpec NewSpec(const py::args& args, const py::kwargs& kwargs) {
  const auto [shape, attr, dtype] =
      Unpack("DistTensorSpec", {"shape", "dist_attr", "dtype"}, 0, args, kwargs);
  PySpec spec;
  if (const PySpec* other = As<PySpec>(shape)) {
    spec = *other;
  } else if (!shape.is_none() || !args.empty()) {
    spec.type.shape = ToShape(shape);
    if (attr.is_none() && args.size() < 2) spec.attr.layout.rank = spec.type.rank();
  }
  if (!attr.is_none() || args.size() > 1) spec.attr = ToAttr(attr, "dist_attr");
  if (!dtype.is_none()) spec.type.dtype = ToDType(dtype);
  return spec;
}

py::list Runs(const PySpec& self, int64_t rank) {
  const Spec spec = self.Checked();
  const Coords coords = spec.mesh->CoordsOf(rank);
  py::list dims;
  for (int dim = 0; dim < spec.type.rank(); ++dim) {
    py::list runs;
    for (const Run& run :
         LocalRuns(spec.type.shape[dim], spec.layout.CutsOf(dim), *spec.mesh, coords)) {
      runs.append(py::make_tuple(run.start, run.length));
    }
    dims.append(runs);
  }
  return dims;
}

PySpec Place(const PySpec& self, py::handle mesh, py::handle layout) {
  const MeshPtr& target = ToMesh(mesh);
  Spec spec = {self.type,
               layout.is_none() ? Layout::Replicated(self.type.rank()) : ToLayout(layout, *target),
               target};
  InContext(
      [&] { return Cat(FormatLayout(spec.layout, target.get()), " does not fit ", spec.type); },
      [&] { CheckLayout(spec.layout, spec.type.shape, *target); });
  return spec;
}

void BindTensorSpec(py::module_& module) {
  auto cls = PublicClass<PySpec>(module, "DistTensorSpec", R"(A tensor's shape, dtype and layout.

Made by mesh.spec("f32[8@dp, 16]"), DistTensorSpec(shape, dist_attr) or DistTensorSpec(other).)");
  cls.def(py::init(&NewSpec))
      .def_property(
          "shape", [](const PySpec& self) { return ToList(self.type.shape); },
          [](PySpec& self, py::handle shape) { self.type.shape = ToShape(shape); })
      .def_property(
          "dtype", [](const PySpec& self) { return FromDType(self.type.dtype); },
          [](PySpec& self, py::handle dtype) { self.type.dtype = ToDType(dtype); })
      .def_property(
          "dist_attr", [](PySpec& self) -> PyDistAttr& { return self.attr; },
          [](PySpec& self, py::handle attr) { self.attr = ToAttr(attr, "dist_attr"); })
      .def_property_readonly("ndim", [](const PySpec& self) { return self.type.rank(); })
      .def_property_readonly("layout",
                             [](const PySpec& self) {
                               self.Check();
                               return PyLayout{self.attr.mesh, self.attr.layout};
                             })
      .def_property_readonly("_long_dtype",
                             [](const PySpec& self) { return LongName(self.type.dtype); })
      .def_property_readonly("_reduced",
                             [](const PySpec& self) {
                               PySpec reduced = self;
                               reduced.attr.layout.Erase(self.attr.layout.partial);
                               return reduced;
                             })
      .def_property_readonly("_mesh",
                             [](const PySpec& self) { return PyMesh{self.Checked().mesh}; })
      .def_property_readonly("_cuts",
                             [](const PySpec& self) { return CutsToPython(self.Checked().layout); })
      .def_property_readonly("_blocks_gradients",
                             [](const PySpec& self) {
                               const Spec spec = self.Checked();
                               return !AxesThatBlockGradients(spec.layout, *spec.mesh).empty();
                             })
      .def("_runs", &Runs)
      .def("_placed", &Place)
      .def("__repr__", [](const PySpec& self) {
        return FormatSpec(self.type, self.attr.layout, self.attr.mesh.get());
      });
  DefPickling(cls, [](const PySpec& self) {
    return py::make_tuple(
        py::type::of<PySpec>(),
        py::make_tuple(ToList(self.type.shape), PyDistAttr(self.attr), FromDType(self.type.dtype)));
  });
  DefAttrViews(cls, [](PySpec& self) -> PyDistAttr& { return self.attr; });
  DefMethod(
      cls, "local_shape", "rank",
      [](const PySpec& self, py::handle rank) {
        const Spec spec = self.Checked();
        return ToList(LocalShape(spec.type.shape, spec.layout, *spec.mesh,
                                 spec.mesh->CoordsOf(ToInt(rank, "rank"))));
      },
      "The shape of the shard that the process with this id holds.");
  DefMethod(cls, "get_dims_mapping", nullptr,
            [](const PySpec& self) { return GetMapping(self.attr, false); });
  DefMethod(cls, "set_dims_mapping", "dims_mapping",
            [](PySpec& self, py::handle value) { SetMapping(self.attr, value, false); });
  DefMethod(cls, "get_process_mesh", nullptr,
            [](const PySpec& self) { return GetMesh(self.attr); });
  DefMethod(cls, "set_process_mesh", "process_mesh",
            [](PySpec& self, py::handle value) { SetMesh(self.attr, value); });
}

}  // namespace

void PySpec::Check() const {
  if (!attr.mesh) Fail("the spec has no mesh; set its process_mesh.");
  CheckLayout(attr.layout, type.shape, *attr.mesh);
}

Spec PySpec::Checked() const {
  Check();
  return {type, attr.layout, attr.mesh};
}

const PySpec& ToSpec(py::handle value, std::string_view what) {
  if (const PySpec* spec = As<PySpec>(value)) return *spec;
  FailType(what, "a DistTensorSpec", value);
}

void BindSpec(py::module_& module) {
  BindDistAttr(module);
  BindTensorSpec(module);
}

}  // namespace spmd::python
