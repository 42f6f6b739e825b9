// Python values to C++ ones and back. Public functions take `py::handle` and convert here, so that
// a wrong argument gets a message of ours and never pybind11's list of overloads.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bindings/bindings.h"
#include "rule/schema.h"

namespace spmd::python {

inline std::string_view TypeName(py::handle value) { return Py_TYPE(value.ptr())->tp_name; }
inline bool IsListOrTuple(py::handle value) {
  return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr());
}

// "`what` must be `expected`, got int."
[[noreturn]] void FailType(std::string_view what, std::string_view expected, py::handle value);

// An integer of Python's or NumPy's, but not a bool.
std::optional<int64_t> AsInt(py::handle value, std::string_view what);
std::optional<DType> AsDType(py::handle value);  // A dtype of NumPy's or PyTorch's.
std::optional<Attr> AsAttr(py::handle value);

int64_t ToInt(py::handle value, std::string_view what);
std::string_view ToText(py::handle value, std::string_view what);  // Lives as long as `value`.
// The items of a list, tuple, range or NumPy array.
py::tuple ToItems(py::handle value, std::string_view what, std::string_view expected);
Ints ToInts(py::handle value, std::string_view what);
std::vector<std::string> ToTexts(py::handle value, std::string_view what);
DType ToDType(py::handle value);  // None is unknown.
Shape ToShape(py::handle value);

py::object FromAttr(const Attr& value);
py::object FromDType(DType dtype);

template <class Range>
py::list ToList(const Range& items) {
  py::list list;
  for (const auto& item : items) list.append(item);
  return list;
}

void UnpackInto(std::string_view function, std::span<const char* const> names, size_t required,
                const py::args& args, const py::kwargs& kwargs, py::handle* out);

// Matches a call's arguments to `names`, as Python would. Those left out come back as None.
template <size_t N>
std::array<py::handle, N> Unpack(std::string_view function, const char* const (&names)[N],
                                 size_t required, const py::args& args, const py::kwargs& kwargs) {
  std::array<py::handle, N> values;
  UnpackInto(function, names, required, args, kwargs, values.data());
  return values;
}

// Defines `method(self, argument)`, or `method(self)` if `param` is null.
template <class Class, class Body>
void DefMethod(Class& cls, const char* method, const char* param, Body body, const char* doc = "") {
  using Self = typename Class::type;
  cls.def(
      method,
      [=](Self& self, const py::args& args, const py::kwargs& kwargs) {
        if constexpr (std::is_invocable_v<Body, Self&>) {
          UnpackInto(method, {}, 0, args, kwargs, nullptr);
          return body(self);
        } else {
          return body(self, Unpack(method, {param}, 1, args, kwargs)[0]);
        }
      },
      doc);
}

// Defines `==` by value, and a hash to match from the object's text.
template <class Class>
void DefValueEquality(Class& cls) {
  using Self = typename Class::type;
  cls.def("__eq__", [](const Self& self, py::handle other) -> py::object {
    if (!py::isinstance<Self>(other)) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
    return py::bool_(self == other.cast<const Self&>());
  });
  cls.def("__hash__", [](py::handle self) { return py::hash(py::str(self)); });
}

// The Python type of each bound class.
template <class T>
inline PyTypeObject* type_object = nullptr;

// A class that gives an error where pybind11's own would end the process: on use before __init__,
// and under pickle's oldest protocols. DefPickling makes it picklable.
template <class T, class... Options>
py::class_<T, Options...> PrivateClass(py::module_& module, const char* name,
                                       const char* doc = "") {
  py::class_<T, Options...> cls(module, name, doc);
  type_object<T> = reinterpret_cast<PyTypeObject*>(cls.ptr());
  cls.def("__reduce__", [name](py::handle) {
    Fail<TypeError>("spmd's ", name, " cannot be pickled or copied.");
  });
  // pybind11 asks for memory here when it meets an object whose __init__ has not run.
  py::detail::get_type_info(typeid(T))->operator_new = [](size_t) -> void* {
    Fail<TypeError>("the object is used before its __init__ has run.");
  };
  return cls;
}

// `reduce(self)` gives the function that makes an equal object, and its arguments.
template <class Class, class Reduce>
void DefPickling(Class& cls, Reduce reduce) {
  cls.attr("__reduce__") = py::cpp_function(reduce, py::name("__reduce__"), py::is_method(cls));
}

// A class that users see as `spmd.Name`.
template <class T>
py::class_<T> PublicClass(py::module_& module, const char* name, const char* doc) {
  py::class_<T> cls = PrivateClass<T>(module, name, doc);
  cls.attr("__module__") = "spmd";
  return cls;
}

}  // namespace spmd::python
