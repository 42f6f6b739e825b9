#pragma once

#include "program/program.h"

namespace spmd {

// The program as text, with a line for each instruction.
std::string Listing(const Plan& plan, const Program& program);

}  // namespace spmd
