#pragma once

#include <functional>

namespace spmd {

// The number of cores that this process may use.
int CoreCount();

// Calls `body(0)` on this thread, and `body(1)` to `body(count - 1)` on threads of their own.
// Rethrows the first error once all have ended.
void InParallel(int count, const std::function<void(int)>& body);

}  // namespace spmd
