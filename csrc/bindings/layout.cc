// Layout, and the ways in which users write one.
#include "base/scanner.h"
#include "bindings/types.h"
#include "layout/text.h"

namespace spmd::python {
namespace {

std::string AxisText(py::handle name) {
  const std::string_view text = ToText(name, "each axis in a layout");
  if (!IsWord(text) && text != "-") Fail(Quote(text), " is not the name of a mesh axis.");
  return std::string(text);
}

std::string DimText(py::handle entry) {
  if (entry.is_none()) return "_";
  if (PyUnicode_Check(entry.ptr())) return AxisText(entry);
  std::vector<std::string> items;
  for (py::handle item :
       ToItems(entry, "each entry of a layout", "an axis name, a tuple of them or None")) {
    const std::optional<int64_t> blocks = AsInt(item, "a number of blocks");
    items.push_back(blocks ? Cat(*blocks) : AxisText(item));
  }
  return Cat("(", Join(items), ")");
}

}  // namespace

Layout ToLayout(py::handle value, const Mesh& mesh) {
  if (const PyLayout* given = As<PyLayout>(value)) {
    return ParseLayout(FormatLayout(given->layout, given->mesh.get()), mesh);
  }
  if (PyUnicode_Check(value.ptr())) return ParseLayout(ToText(value, "a layout"), mesh);
  std::vector<std::string> dims;
  for (py::handle entry :
       ToItems(value, "a layout",
               "text such as \"[dp, _]\", a tuple such as (\"dp\", None), or a spec's .layout")) {
    dims.push_back(DimText(entry));
  }
  return ParseLayout(Cat("[", Join(dims), "]"), mesh);
}

void BindLayout(py::module_& module) {
  auto layout = PublicClass<PyLayout>(module, "Layout",
                                      "How a tensor lies on a mesh, such as [dp, _]{sum:tp}.");
  const auto text = [](const PyLayout& self) { return FormatLayout(self.layout, self.mesh.get()); };
  layout.def("__repr__", text);
  DefPickling(layout, [text](const PyLayout& self) {
    return py::make_tuple(
        py::module_::import("operator").attr("methodcaller")("_layout", text(self)),
        py::make_tuple(PyMesh{self.mesh}));
  });
  DefValueEquality(layout);
}

}  // namespace spmd::python
