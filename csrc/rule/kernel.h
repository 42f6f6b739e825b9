// How a rule calls for a sharded kernel, where the op's stock kernel cannot run a cut.
//
//   sig.Kernel("softmax", axes, {{"axis", axes}, {"takes_log", true}});
//
// Each rank then runs `softmax(local, axis=..., takes_log=True)`. A kernel knows only the factors
// that it is given as options, so a factor's name is free to change.
#pragma once

#include <string>
#include <type_traits>
#include <variant>

#include "rule/factor.h"

namespace spmd {

// String literals, such as the names of the statistics that a kernel is to return.
using Names = SmallVector<const char*, 4>;

// One keyword argument of a kernel. A choice is passed by its name, never by an enum's number.
struct KernelOption {
  template <class T>
    requires(!std::is_enum_v<T>)
  KernelOption(const char* name, const T& value) : name(name), value(value) {}
  KernelOption(const char* name, Factor factor) : KernelOption(name, Factors{factor}) {}

  const char* name;
  std::variant<bool, int64_t, const char*, Names, Factors> value;
};

// No factor here is a product: the builder lists a product's members in its place.
struct KernelChoice {
  std::string name;
  Factors factors;  // The kernel runs if any of these is cut.
  SmallVector<KernelOption, 3> options;
};

}  // namespace spmd
