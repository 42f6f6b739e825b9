#pragma once

#include "rule/registry.h"

namespace spmd {

// The registry that holds the built-in rules, and those that users add.
Registry& DefaultRegistry();

}  // namespace spmd
