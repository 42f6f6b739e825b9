#include "bindings/fast.h"

namespace spmd::python {

py::tuple FastArguments::tuple() const {
  py::list items;
  for (py::handle item : positional) items.append(item);
  return items;
}

void RaiseCurrentException() {
  const py::cpp_function rethrow(
      [thrown = std::current_exception()] { std::rethrow_exception(thrown); });
  Py_XDECREF(PyObject_CallNoArgs(rethrow.ptr()));
}

}  // namespace spmd::python
