#pragma once

#include "graph/backward.h"

namespace spmd {

// A plan with its programs.
struct ScheduledPlan {
  explicit ScheduledPlan(Plan plan);

  // In the order that they run.
  std::vector<Collective> Collectives() const;

  Plan plan;
  Dataflow flow;
  Program forward;
  BackwardProgram backward;  // Empty unless the plan is for training.
};

}  // namespace spmd
