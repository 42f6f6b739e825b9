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

}  // namespace spmd::python
