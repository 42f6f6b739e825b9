#pragma once

#include "bindings/types.h"
#include "rule/op.h"

namespace spmd::python {

// Collects a Python call's arguments for the core. It holds on to the tensors, since a rule in
// Python, or another thread meanwhile, may empty the list that they came in.
class Call {
 public:
  // Gives the type of an object that stands for a tensor, and null for any other.
  using TypeOf = const TensorType* (*)(py::handle);

  explicit Call(TypeOf type_of) : type_of_(type_of) {}

  void Add(py::handle value, std::string_view keyword = {});
  void AddKeyword(py::handle name, py::handle value);
  void AddKeywords(const py::dict& keywords);

  const Arguments& arguments() const { return arguments_; }
  // The object behind one of `arguments().tensors`.
  py::handle tensor(int index) const { return tensors_[index]; }

 private:
  bool AddTensorList(py::handle list, Arguments::Item& item);

  TypeOf type_of_;
  Arguments arguments_;
  SmallVector<py::object, 8> tensors_;
};

// A call whose tensors are DistTensorSpecs.
class SpecCall : public Call {
 public:
  SpecCall();

  // Fails if the spec is no longer of the type that the rule saw.
  const PySpec& spec(const Operand& input) const;
  // Checks the inputs' specs, and returns their layouts.
  SmallVector<const Layout*, 4> Layouts(const Op& op);
  // Checks that a spec is on the mesh of those before it.
  void JoinMesh(const Op& op, const PySpec& spec, const auto& name) {
    if (!spec.attr.mesh) return;
    if (!first_) first_ = &spec;
    if (spec.attr.mesh != first_->attr.mesh) {
      Fail(op.call.name(), ": ", name(), " is on mesh ", *spec.attr.mesh,
           ", but an earlier operand is on mesh ", *first_->attr.mesh,
           ". All operands must be on the same mesh.");
    }
  }
  const MeshPtr& mesh(const Op& op) const;

 private:
  const PySpec* first_ = nullptr;
};

}  // namespace spmd::python
