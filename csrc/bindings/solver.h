#pragma once

#include "bindings/classes.h"
#include "solver/budget.h"

namespace spmd::python {

// A budget for use without the GIL, which ends in KeyboardInterrupt on Ctrl-C. Only the main thread
// sees signals, so the others pass a function to ask, which must outlive the budget.
Budget Interruptible(double seconds, py::handle is_cancelled = {});

}  // namespace spmd::python
