// The C++ side of the Python classes that several binding files share.
#pragma once

#include "bindings/native.h"
#include "graph/pins.h"
#include "layout/dist_attr.h"
#include "rule/inference.h"

namespace spmd::python {

struct PyMesh {
  MeshPtr mesh;
  friend bool operator==(const PyMesh&, const PyMesh&) = default;
};
template <>
inline constexpr bool kIsNative<PyMesh> = true;

struct PyLayout {
  MeshPtr mesh;
  Layout layout;
  friend bool operator==(const PyLayout&, const PyLayout&) = default;
};

// TensorDistAttr.
template <>
inline constexpr bool kIsNative<DistAttr> = true;

// DistTensorSpec.
struct PySpec {
  PySpec() = default;
  PySpec(Spec spec)
      : type(std::move(spec.type)), attr{std::move(spec.mesh), std::move(spec.layout)} {}

  // Fails unless shape, layout and mesh fit together.
  void Check() const;
  Spec Checked() const;

  TensorType type;
  DistAttr attr;
  friend bool operator==(const PySpec&, const PySpec&) = default;
};
template <>
inline constexpr bool kIsNative<PySpec> = true;

// What `infer` returns, and what runs a plan's node.
template <>
inline constexpr bool kIsNative<Inference> = true;

// Defines `==` by value, and a hash to match from the object's text.
template <class Class>
void DefValueEquality(Class& cls) {
  using Value = typename Class::type;
  cls.def("__eq__", [](const Value& self, py::handle other) -> py::object {
    if (const Value* value = As<Value>(other)) return py::bool_(self == *value);
    return py::reinterpret_borrow<py::object>(Py_NotImplemented);
  });
  cls.def("__hash__", [](py::handle self) { return py::hash(py::str(self)); });
}

const MeshPtr& ToMesh(py::handle value, std::string_view what = "mesh");
const PySpec& ToSpec(py::handle value, std::string_view what);
// From text, a tuple such as ("dp", None), or a Layout. Axes go by name.
Layout ToLayout(py::handle value, const Mesh& mesh);
// From a list of (key, layout).
std::vector<Pin> ToPins(const py::list& items, const Mesh& mesh);
AxisSet ToAxes(py::handle names, const Mesh& mesh);

}  // namespace spmd::python
