#pragma once

#include "graph/backward.h"

namespace spmd {

// A plan with its programs.
struct ScheduledPlan {
  explicit ScheduledPlan(const Plan& plan);
  ScheduledPlan(Plan plan, Dataflow flow);  // For a caller that has the graph's flow already.

  // In the order that they run.
  std::vector<Collective> Collectives() const;

  Plan plan;
  Dataflow flow;
  Program forward;
  BackwardProgram backward;  // Empty unless the plan is for training.
};

}  // namespace spmd
