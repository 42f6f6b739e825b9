#pragma once

#include <vector>

#include "layout/step.h"

namespace spmd {

// What moving data costs. Fewer bytes are better, and then fewer collectives.
struct Traffic {
  double bytes = 0;
  int collectives = 0;

  Traffic& operator+=(const Traffic& other) {
    bytes += other.bytes;
    collectives += other.collectives;
    return *this;
  }
  friend auto operator<=>(const Traffic&, const Traffic&) = default;
};

// The cheapest steps from one layout to another, local ones included. Only axes that have to
// change take part: an idle axis is never borrowed to shrink a collective. Axes of size 1 appear
// in no step.
std::vector<ReshardStep> ReshardSteps(const TensorType& type, const Layout& from, const Layout& to,
                                      const Mesh& mesh);

// The estimated traffic of those steps.
Traffic ReshardTraffic(const TensorType& type, const Layout& from, const Layout& to,
                       const Mesh& mesh);

}  // namespace spmd
