// One call in Paddle's style: its arguments in, and its two lists out.
#pragma once

#include "bindings/fast.h"
#include "bindings/types.h"

namespace spmd::python {

// Which of a rule's methods is called.
enum class Direction { kForward, kBackward, kGradient };

// What such a method returns.
struct Answer {
  Answer() {}  // Spares zeroing the inline buffers.

  static constexpr int kSingle = -1;

  MeshPtr mesh;
  SmallVector<Layout, 4> layouts;  // The inputs', then the outputs'.
  SmallVector<int, 4> nesting;     // For each input argument: kSingle, or the length of its list.
  // If not 0, the second list holds gradients, nested as this many leading entries of the first.
  int gradient_count = 0;

  py::tuple ToPython() const;
};

Answer AnswerCall(RulePtr rule, Direction direction, const FastArguments& args);

}  // namespace spmd::python
