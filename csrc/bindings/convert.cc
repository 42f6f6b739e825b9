#include "bindings/convert.h"

namespace spmd::python {
namespace {

// NumPy and PyTorch are known by their type names, so that neither has to be imported.
bool IsArray(py::handle value) { return TypeName(value) == "numpy.ndarray"; }

bool IsNumpyScalar(py::handle value) {
  return TypeName(value).starts_with("numpy.") && !IsArray(value) && py::hasattr(value, "item");
}

std::optional<Attr> ListAsAttr(const py::tuple& items) {
  Ints ints;
  Floats floats;
  for (py::handle item : items) {
    if (IsListOrTuple(item)) return std::nullopt;
    const std::optional<Attr> attr = AsAttr(item);
    if (!attr) return std::nullopt;
    if (const double* real = std::get_if<double>(&*attr)) {
      if (floats.empty()) floats.assign(ints.begin(), ints.end());
      floats.push_back(*real);
      continue;
    }
    if (const bool* flag = std::get_if<bool>(&*attr)) {
      ints.push_back(*flag);
    } else if (const int64_t* whole = std::get_if<int64_t>(&*attr)) {
      ints.push_back(*whole);
    } else {
      return std::nullopt;
    }
    if (!floats.empty()) floats.push_back(static_cast<double>(ints.back()));
  }
  return floats.empty() ? Attr(std::move(ints)) : Attr(std::move(floats));
}

struct AttrToPython {
  py::object operator()(std::monostate) { return py::none(); }
  py::object operator()(DType dtype) { return FromDType(dtype); }
  py::object operator()(Complex z) {
    return py::reinterpret_steal<py::object>(PyComplex_FromDoubles(z.real, z.imag));
  }
  py::object operator()(const Ints& values) { return ToList(values); }
  py::object operator()(const Floats& values) { return ToList(values); }
  py::object operator()(const auto& value) { return py::cast(value); }
};

}  // namespace

void FailType(std::string_view what, std::string_view expected, py::handle value) {
  Fail<TypeError>(what, " must be ", expected, ", got ", value.is_none() ? "None" : TypeName(value),
                  ".");
}

std::optional<int64_t> AsInt(py::handle value, std::string_view what) {
  if (!PyLong_Check(value.ptr())) {
    if (!IsNumpyScalar(value)) return std::nullopt;
    const py::object item = value.attr("item")();
    return PyLong_Check(item.ptr()) ? AsInt(item, what) : std::nullopt;
  }
  if (PyBool_Check(value.ptr())) return std::nullopt;
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow) {
    const bool is_printable = value.attr("bit_length")().cast<int64_t>() < 256;
    Fail(what, " is too large: ", is_printable ? std::string(py::str(value)) : "it",
         " overflows 64 bits.");
  }
  return result;
}

std::optional<DType> AsDType(py::handle value) {
  const std::string_view type = TypeName(value);
  if (type == "torch.dtype") {
    return ParseDType(std::string(py::str(value)).substr(sizeof("torch.") - 1));
  }
  if (type.starts_with("numpy.dtype")) return ParseDType(std::string(py::str(value.attr("name"))));
  if (PyType_Check(value.ptr()) && py::str(value.attr("__module__")).equal(py::str("numpy"))) {
    return AsDType(py::module_::import("numpy").attr("dtype")(value));
  }
  return std::nullopt;
}

std::optional<Attr> AsAttr(py::handle value) {
  PyObject* object = value.ptr();
  if (value.is_none()) return Attr();
  if (PyBool_Check(object)) return Attr(object == Py_True);
  if (PyLong_Check(object)) return Attr(*AsInt(value, "an int argument"));
  if (PyFloat_Check(object)) return Attr(PyFloat_AS_DOUBLE(object));
  if (PyUnicode_Check(object)) return Attr(std::string(ToText(value, "a str argument")));
  if (IsListOrTuple(value) || PyRange_Check(object)) {
    return ListAsAttr(ToItems(value, "a list argument", ""));
  }
  if (PyComplex_Check(object)) {
    return Complex{PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object)};
  }
  if (IsNumpyScalar(value)) {
    const py::object item = value.attr("item")();
    return IsNumpyScalar(item) ? std::nullopt : AsAttr(item);
  }
  if (IsArray(value) && value.attr("ndim").cast<int>() == 1 && py::len(value) <= kMaxRank) {
    return AsAttr(value.attr("tolist")());
  }
  if (const std::optional<DType> dtype = AsDType(value)) return Attr(*dtype);
  return std::nullopt;
}

int64_t ToInt(py::handle value, std::string_view what) {
  if (const std::optional<int64_t> result = AsInt(value, what)) return *result;
  FailType(what, "an int", value);
}

std::string_view ToText(py::handle value, std::string_view what) {
  if (!PyUnicode_Check(value.ptr())) FailType(what, "a str", value);
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (!text) {
    PyErr_Clear();
    Fail(what, " is not valid Unicode.");
  }
  return {text, static_cast<size_t>(size)};
}

py::tuple ToItems(py::handle value, std::string_view what, std::string_view expected) {
  constexpr Py_ssize_t kLongestRange = 1 << 24;
  if (IsArray(value) && value.attr("ndim").cast<int>() > 0) return value.attr("tolist")();
  if (PyRange_Check(value.ptr())) {
    if (py::bool_(value[py::slice(kLongestRange, kLongestRange + 1, 1)])) {
      Fail(what, " is too long: it has over ", kLongestRange, " items.");
    }
  } else if (!IsListOrTuple(value)) {
    FailType(what, expected, value);
  }
  return py::reinterpret_borrow<py::object>(value);
}

Ints ToInts(py::handle value, std::string_view what) {
  Ints ints;
  for (py::handle item : ToItems(value, what, "a list of ints")) {
    const std::optional<int64_t> number = AsInt(item, what);
    if (!number) FailType(Cat("each entry of ", what), "an int", item);
    ints.push_back(*number);
  }
  return ints;
}

std::vector<std::string> ToTexts(py::handle value, std::string_view what) {
  std::vector<std::string> texts;
  for (py::handle item : ToItems(value, what, "a list of str")) {
    texts.emplace_back(ToText(item, Cat("each entry of ", what)));
  }
  return texts;
}

DType ToDType(py::handle value) {
  if (value.is_none()) return DType::kUnknown;
  if (const std::optional<DType> dtype = AsDType(value)) return *dtype;
  if (!PyUnicode_Check(value.ptr())) FailType("dtype", "a name such as \"f32\", or a dtype", value);
  return ParseDType(ToText(value, "dtype"));
}

Shape ToShape(py::handle value) {
  Shape shape = ToInts(value, "shape");
  CheckShape(shape);
  return shape;
}

py::object FromAttr(const Attr& value) { return std::visit(AttrToPython(), value); }

py::object FromDType(DType dtype) {
  return dtype == DType::kUnknown ? py::none() : py::cast(ShortName(dtype));
}

void UnpackInto(std::string_view function, std::span<const char* const> names, size_t required,
                const py::args& args, const py::kwargs& kwargs, py::handle* out) {
  const auto usage = [&] { return Cat(function, "(", Join(names), ")"); };
  if (args.size() > names.size()) {
    Fail<TypeError>(usage(), " takes ", Count(std::ssize(names), "argument"), ", got ", args.size(),
                    ".");
  }
  for (size_t i = 0; i < args.size(); ++i) out[i] = PyTuple_GET_ITEM(args.ptr(), i);
  for (const auto& [key, value] : kwargs) {
    const std::string_view keyword = ToText(key, "a keyword");
    const size_t index = std::find(names.begin(), names.end(), keyword) - names.begin();
    if (index == names.size()) Fail<TypeError>(usage(), " has no argument ", Quote(keyword), ".");
    if (out[index]) Fail<TypeError>(usage(), " got ", keyword, " twice.");
    out[index] = value;
  }
  for (size_t i = 0; i < names.size(); ++i) {
    if (out[i]) continue;
    if (i < required) Fail<TypeError>(usage(), " is missing the argument ", names[i], ".");
    out[i] = Py_None;
  }
}

}  // namespace spmd::python
