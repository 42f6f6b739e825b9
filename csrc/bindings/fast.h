// Functions that CPython calls directly, for the calls that frameworks make for every op.
// pybind11's dispatch would cost more than the inference itself.
#pragma once

#include "bindings/classes.h"

namespace spmd::python {

// A call's arguments, as CPython's vectorcall passes them.
struct FastArguments {
  std::span<PyObject* const> positional;
  std::span<PyObject* const> names, values;

  // Of the positional ones.
  py::tuple tuple() const {
    return ToList(std::vector<py::handle>(positional.begin(), positional.end()));
  }
};
using FastFunction = py::object (*)(PyObject* self, const FastArguments& arguments);

template <FastFunction kFunction>
PyObject* FastEntry(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  const size_t keywords = names ? PyTuple_GET_SIZE(names) : 0;
  const FastArguments arguments = {{args, static_cast<size_t>(count)},
                                   {names ? PySequence_Fast_ITEMS(names) : nullptr, keywords},
                                   {args + count, keywords}};
  return Guarded<PyObject*>(nullptr, [&] { return kFunction(self, arguments).release().ptr(); });
}

// Defines a method of a class, or a function of a module, which pickle can then refer to by name.
template <FastFunction kFunction>
void DefFast(py::handle scope, const char* name, const char* doc) {
  static PyMethodDef method = {
      name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&FastEntry<kFunction>)),
      METH_FASTCALL | METH_KEYWORDS, doc};
  PyObject* function =
      PyType_Check(scope.ptr())
          ? PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(scope.ptr()), &method)
          : PyCFunction_NewEx(&method, scope.ptr(), scope.attr("__name__").ptr());
  if (!function) throw py::error_already_set();
  scope.attr(name) = py::reinterpret_steal<py::object>(function);
}

}  // namespace spmd::python
