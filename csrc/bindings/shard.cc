// Shard and LocalFactors: what bindings and sharded kernels ask about one rank.
#include "bindings/types.h"
#include "rule/local_factors.h"

namespace spmd::python {
namespace {

LocalFactors Named(const Shard& shard, py::handle name) {
  return LocalFactors::Named(shard, ToText(name, "a factor's name"));
}

LocalFactors OnlyNamed(const Shard& shard, py::handle name) {
  LocalFactors named = Named(shard, name);
  if (named.count() != 1) {
    Fail(shard.op().call.name(), " has ", Count(named.count(), "factor"), " named ",
         Quote(ToText(name, "")), ", not one.");
  }
  return named;
}

struct OptionToPython {
  const Shard& shard;

  py::object operator()(const Factors& factors) { return py::cast(LocalFactors(shard, factors)); }
  py::object operator()(const Names& names) { return py::tuple(ToList(names)); }
  py::object operator()(const auto& value) { return py::cast(value); }
};

py::dict KernelOptions(const Shard& shard) {
  py::dict options;
  for (const KernelOption& option : shard.op().sig.kernel.options) {
    options[option.name] = std::visit(OptionToPython{shard}, option.value);
  }
  return options;
}

}  // namespace

void BindShard(py::module_& module) {
  PrivateClass<LocalFactors>(module, "LocalFactors", "One rank's view of a list of factors.")
      .def_property_readonly("is_cut", &LocalFactors::is_cut)
      .def_property_readonly("size", &LocalFactors::size)
      .def_property_readonly("global_size", &LocalFactors::global_size)
      .def_property_readonly("offset", &LocalFactors::offset)
      .def_property_readonly(
          "dims", [](const LocalFactors& self) { return py::tuple(ToList(self.dims())); });

  auto cls = PrivateClass<Shard>(module, "Shard", "One rank's part of an op. Factors go by name.");
  DefMethod(cls, "is_cut", "factor",
            [](const Shard& self, py::handle name) { return Named(self, name).is_cut(); });
  DefMethod(cls, "size", "factor",
            [](const Shard& self, py::handle name) { return OnlyNamed(self, name).size(); });
  DefMethod(cls, "offset", "factor",
            [](const Shard& self, py::handle name) { return OnlyNamed(self, name).offset(); });
  DefMethod(cls, "global_size", "factor",
            [](const Shard& self, py::handle name) { return Named(self, name).global_size(); });
  cls.def("_input_shape", [](const Shard& self, int input) {
    if (input < 0 || input >= self.op().sig.inputs.size()) Fail("the op has no input ", input, ".");
    return ToList(self.input_shape(input));
  });
  cls.def_property_readonly("_kernel_options", &KernelOptions);
  cls.def_property_readonly("_index", &Shard::index);
  cls.def_property_readonly("_empty_reduction", [](const Shard& self) -> py::object {
    const std::optional<ReduceOp> op = self.empty_reduction();
    return op ? py::cast(NameOf(*op)) : py::none();
  });
}

}  // namespace spmd::python
