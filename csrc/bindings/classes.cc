#include "bindings/classes.h"

namespace spmd::python {

void RaiseCurrentException() {
  const py::cpp_function rethrow(
      [thrown = std::current_exception()] { std::rethrow_exception(thrown); });
  Py_XDECREF(PyObject_CallNoArgs(rethrow.ptr()));
}

void RefusePickling(py::handle type, const char* name) {
  type.attr("__reduce__") = py::cpp_function(
      [name](py::handle) { Fail<TypeError>("spmd's ", name, " cannot be pickled or copied."); },
      py::name("__reduce__"), py::is_method(type));
}

PyObject* NewInitialized(PyTypeObject* bound, PyTypeObject* type, PyObject* args,
                         PyObject* keywords) {
  const PyTypeObject* const pybind11_base = bound->tp_base;
  if (bound->tp_init == pybind11_base->tp_init) {
    return PyErr_Format(PyExc_TypeError,
                        "%s: No constructor defined! It has no __init__; spmd's functions make it.",
                        type->tp_name);
  }
  PyObject* made = pybind11_base->tp_new(type, args, keywords);
  // Python calls __init__ again after this, which pybind11 ignores.
  if (made && bound->tp_init(made, args, keywords) < 0) Py_CLEAR(made);
  return made;
}

}  // namespace spmd::python
