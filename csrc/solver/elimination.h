// Variable elimination: a variable is minimised out of its tables, which leaves one table over its
// neighbours. A step whose inputs equal an earlier step's is not run again, so identical layers of
// a model are solved once.
#pragma once

#include <random>

#include "base/small_vector.h"
#include "solver/budget.h"

namespace spmd {

class Elimination {
 public:
  // Plans how to minimise over `free`, in the order that ChooseOrder gives.
  Elimination(const Problem& problem, std::span<const int> free, double most_work,
              std::mt19937* rng = nullptr);

  bool holds_none() const { return holds_none_; }

  // Gives the free variables their best choices, with `costs` in place of the problem's own.
  // Returns the work done.
  double Minimize(const Table& costs, Assignment& choices, const std::function<void()>& poll,
                  int threads = 1) const;

 private:
  using Ids = SmallVector<int, 4>;
  // An edge's table or an earlier step's result, with its stride for each variable of the step's
  // scope, and then for the one eliminated.
  struct Input {
    bool is_result;
    int index;
    SmallVector<int, 4> strides;
  };
  struct Step {
    int variable;
    Ids scope;
    Ids held_edges;  // Those to variables that are not free.
    SmallVector<Input, 3> inputs;
  };

  double Run(const Step& step, const double* unary, std::span<const double* const> inputs,
             Table& out, int threads) const;

  const Problem& problem_;
  std::vector<Step> steps_;
  bool holds_none_ = true;
};

}  // namespace spmd
