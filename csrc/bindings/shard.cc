// Shard: what bindings and sharded kernels ask about one rank.
#include "rule/shard.h"

#include "bindings/types.h"

namespace spmd::python {
namespace {

Factors Named(const Shard& shard, py::handle name) {
  const std::string_view text = ToText(name, "a factor's name");
  const auto& factors = shard.op().sig.factors;
  Factors named;
  for (int id = 0; id < factors.size(); ++id) {
    if (factors[id].is_used && factors[id].name.view() == text) named.push_back({id});
  }
  return named;
}

Factor OnlyNamed(const Shard& shard, py::handle name) {
  const Factors named = Named(shard, name);
  if (named.size() != 1) {
    Fail(shard.op().call.name(), " has ", Count(named.size(), "factor"), " named ",
         Quote(ToText(name, "")), ", not one.");
  }
  return named[0];
}

py::tuple DimsOf(const Shard& shard, py::handle name) {
  const Factors named = Named(shard, name);
  Ints dims;
  for (const OperandInfo& input : shard.op().sig.inputs) {
    if (!dims.empty()) break;
    for (const Part& part : input.parts) {
      if (named.contains({part.factor}) && !dims.contains(part.dim)) dims.push_back(part.dim);
    }
  }
  return ToList(dims);
}

}  // namespace

void BindShard(py::module_& module) {
  auto cls = PrivateClass<Shard>(module, "Shard", "One rank's part of an op. Factors go by name.");
  DefMethod(cls, "is_cut", "factor", [](const Shard& self, py::handle name) {
    return std::ranges::any_of(Named(self, name),
                               [&](Factor factor) { return self.is_cut(factor); });
  });
  DefMethod(cls, "size", "factor",
            [](const Shard& self, py::handle name) { return self.size(OnlyNamed(self, name)); });
  DefMethod(cls, "offset", "factor",
            [](const Shard& self, py::handle name) { return self.offset(OnlyNamed(self, name)); });
  DefMethod(cls, "global_size", "factor", [](const Shard& self, py::handle name) {
    int64_t size = 1;
    for (Factor factor : Named(self, name)) {
      size = MulSizes(size, self.op().sig.factors[factor.id].size);
    }
    return size;
  });
  cls.def("_input_shape", [](const Shard& self, int input) {
    if (input < 0 || input >= self.op().sig.inputs.size()) Fail("the op has no input ", input, ".");
    return ToList(self.input_shape(input));
  });
  cls.def("_dims", &DimsOf).def_property_readonly("_index", &Shard::index);
  cls.def_property_readonly("_empty_reduction", [](const Shard& self) -> py::object {
    const std::optional<ReduceOp> op = self.empty_reduction();
    return op ? py::cast(NameOf(*op)) : py::none();
  });
}

}  // namespace spmd::python
