// The C++ side of the Python classes that several binding files share.
#pragma once

#include "bindings/convert.h"
#include "graph/pins.h"

namespace spmd::python {

struct PyMesh {
  MeshPtr mesh;
  friend bool operator==(const PyMesh&, const PyMesh&) = default;
};

struct PyLayout {
  MeshPtr mesh;
  Layout layout;
  friend bool operator==(const PyLayout&, const PyLayout&) = default;
};

// TensorDistAttr. Its parts are set one by one, so they need not fit together until it is read.
struct PyDistAttr {
  MeshPtr mesh;  // Null until set.
  Layout layout;
  friend bool operator==(const PyDistAttr&, const PyDistAttr&) = default;
};

// DistTensorSpec.
struct PySpec {
  PySpec() = default;
  PySpec(Spec spec)
      : type(std::move(spec.type)), attr{std::move(spec.mesh), std::move(spec.layout)} {}

  // Fails unless shape, layout and mesh fit together.
  void Check() const;
  Spec Checked() const;

  TensorType type;
  PyDistAttr attr;
  friend bool operator==(const PySpec&, const PySpec&) = default;
};

// The C++ object inside `value`, or null if that is of another type or a subclass. `cast` would
// look the type up in two hash tables, for each argument of each call.
template <class T>
T* AsExactly(py::handle value) {
  if (Py_TYPE(value.ptr()) != type_object<T>) return nullptr;
  return static_cast<T*>(
      reinterpret_cast<py::detail::instance*>(value.ptr())->simple_value_holder[0]);
}

// The same, for subclasses too.
template <class T>
T* As(py::handle value) {
  PyTypeObject* const type = Py_TYPE(value.ptr());
  if (type == type_object<T>) return AsExactly<T>(value);
  const bool is_subclass =
      type->tp_flags & Py_TPFLAGS_HEAPTYPE && PyType_IsSubtype(type, type_object<T>);
  return is_subclass ? &value.cast<T&>() : nullptr;
}

const MeshPtr& ToMesh(py::handle value, std::string_view what = "mesh");
const PySpec& ToSpec(py::handle value, std::string_view what);
// From text, a tuple such as ("dp", None), or a Layout. Axes go by name.
Layout ToLayout(py::handle value, const Mesh& mesh);
// From a list of (key, layout).
std::vector<Pin> ToPins(const py::list& items, const Mesh& mesh);
AxisSet ToAxes(py::handle names, const Mesh& mesh);

}  // namespace spmd::python
