#include "bindings/call.h"

namespace spmd::python {
namespace {

const TensorType* TypeOfSpec(py::handle value) {
  const PySpec* spec = As<PySpec>(value);
  return spec ? &spec->type : nullptr;
}

}  // namespace

bool Call::AddTensorList(py::handle list, Arguments::Item& item) {
  const std::span<PyObject*> elements(PySequence_Fast_ITEMS(list.ptr()),
                                      PySequence_Fast_GET_SIZE(list.ptr()));
  if (std::ranges::none_of(elements, type_of_)) return false;
  item.kind = Arguments::Kind::kTensorList;
  for (py::handle element : elements) {
    const TensorType* type = type_of_(element);
    if (!type && !element.is_none()) {
      item.kind = Arguments::Kind::kForeign;
      item.type_name = Py_TYPE(element.ptr())->tp_name;
    }
    arguments_.tensors.push_back(type);
    tensors_.push_back(py::reinterpret_borrow<py::object>(element));
    ++item.count;
  }
  return true;
}

void Call::Add(py::handle value, std::string_view keyword) {
  Arguments::Item& item = arguments_.items.emplace_back(keyword);
  item.type_name = Py_TYPE(value.ptr())->tp_name;
  item.first = tensors_.size();
  if (const TensorType* type = type_of_(value)) {
    item.kind = Arguments::Kind::kTensor;
    item.count = 1;
    arguments_.tensors.push_back(type);
    tensors_.push_back(py::reinterpret_borrow<py::object>(value));
  } else if (PyBool_Check(value.ptr())) {  // The commonest attr goes the short way.
    item.value.emplace<bool>(value.ptr() == Py_True);
  } else if (!IsListOrTuple(value) || !AddTensorList(value, item)) {
    std::optional<Attr> attr = AsAttr(value);
    if (attr) item.value = *std::move(attr);
    item.kind = attr ? Arguments::Kind::kValue : Arguments::Kind::kForeign;
  }
}

void Call::AddKeyword(py::handle name, py::handle value) {
  const std::string_view keyword = ToText(name, "an attribute's name");
  if (keyword.empty()) Fail("an attribute's name cannot be empty.");
  Add(value, keyword);
}

void Call::AddKeywords(const py::dict& keywords) {
  for (const auto& [name, value] : keywords) AddKeyword(name, value);
}

SpecCall::SpecCall() : Call(&TypeOfSpec) {}

const PySpec& SpecCall::spec(const Operand& input) const {
  const PySpec& spec = *As<PySpec>(tensor(input.source));
  if (spec.type != input.type) {
    Fail("an input was changed from ", input.type, " to ", spec.type, " while its rule ran.");
  }
  return spec;
}

SmallVector<const Layout*, 4> SpecCall::Layouts(const Op& op) {
  SmallVector<const Layout*, 4> layouts;
  for (const Operand& input : op.call.inputs()) {
    const PySpec& given = spec(input);
    const auto name = [&] { return op.call.NameOf(input); };
    InContext([&] { return Cat(op.call.name(), ": input ", name()); }, [&] { given.Check(); });
    JoinMesh(op, given, name);
    layouts.push_back(&given.attr.layout);
  }
  return layouts;
}

const MeshPtr& SpecCall::mesh(const Op& op) const {
  if (!first_) Fail(op.call.name(), " has no tensor operand to take a mesh from; pass mesh=.");
  return first_->attr.mesh;
}

}  // namespace spmd::python
