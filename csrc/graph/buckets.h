#pragma once

#include "graph/plan.h"

namespace spmd {

inline constexpr int kNoBucket = -1;

// Groups the all-gathers of parameters, or the reductions of their gradients, so that each group
// is one call. A bucket holds 1/32 of the parameters' bytes, but between 2 and 25 MiB.
class Buckets {
 public:
  explicit Buckets(const Plan& plan);

  // The bucket that the last step of this move joins. Moves come in the order that they run.
  int Add(int value, const Layout& from, const Layout& to);

 private:
  struct Open {
    StepKind kind;
    AxisSet axes;
    DType dtype;
    int id;
    double bytes;
  };

  const Plan& plan_;
  double capacity_ = 0;
  std::vector<Open> open_;
  int count_ = 0;
};

}  // namespace spmd
