#pragma once

#include "planner/candidates.h"
#include "planner/estimate.h"
#include "solver/budget.h"
#include "solver/problem.h"

namespace spmd {

// The solver stops at the good gap. Past the fair one, the planner tries other ways to a plan.
inline constexpr double kGoodGap = 5e-4, kFairGap = 0.01;
inline constexpr double kBranchingWork = 1e8;

struct Request {
  GraphPtr graph;
  MeshPtr mesh;
  Pinned pins;
  Cluster cluster;
  double memory;                      // Bytes on each device.
  std::vector<int> gradient_outputs;  // None for inference.
  std::optional<Recipe> recipe;
  std::optional<std::pair<int, Layout>> ruled_out;  // A value, and a layout that it must not have.
  bool is_for_xla = false;                          // See Candidates::CanRun.
};

struct Outcome {
  Plan plan;          // If none fits, the one that takes least memory.
  Estimate estimate;  // With no overlap, which takes only memory that is spare.
  double bound = 0;   // Seconds that no plan among the candidates beats.
};

// Chooses every layout so that a step takes least time. `problem`, if given, receives the last one
// that the solver was given.
Outcome Optimize(const Request& request, const Budget& budget, Problem* problem = nullptr);

}  // namespace spmd
