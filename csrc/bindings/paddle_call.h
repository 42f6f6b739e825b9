// One call in Paddle's style: its arguments in, and its two lists out.
#pragma once

#include "bindings/fast.h"
#include "bindings/types.h"

namespace spmd::python {

// What infer_forward or infer_backward returns.
struct Answer {
  Answer() {}  // Spares zeroing the inline buffers.

  static constexpr int kSingle = -1;

  MeshPtr mesh;
  SmallVector<Layout, 4> layouts;  // The inputs', then the outputs'.
  SmallVector<int, 4> nesting;     // For each input argument: kSingle, or the length of its list.

  py::tuple ToPython() const;
};

Answer AnswerCall(RulePtr rule, bool is_backward, const FastArguments& args);

}  // namespace spmd::python
