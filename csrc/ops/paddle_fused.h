#pragma once

#include "rule/registry.h"

namespace spmd {

void AddPaddleFusedRules(Registry& rules);

}  // namespace spmd
