// Sequential tree-reweighted message passing (Kolmogorov, 2006). It moves costs between variables
// and edges until each variable's own costs reflect the whole problem, whatever its width.
#pragma once

#include "solver/problem.h"

namespace spmd {

class MessagePassing {
 public:
  explicit MessagePassing(const Problem& problem);

  // One pass forward and one back, with `costs` in place of the problem's own. Guesses the best
  // choices on the way, and returns a lower bound on the cost of any.
  double Sweep(const Table& costs, Assignment& choices);
  double work() const { return work_; }

 private:
  double Visit(int variable, const Table& costs, bool is_forward);
  void Guess(int variable, const Table& costs, Table& penalties, Assignment& choices);
  // Rules out the choices that the `changed` variables' remaining ones all forbid, and notes them
  // in `removed`. False if that leaves a variable none.
  bool Narrow(Table& penalties, std::vector<int> changed, std::vector<int>& removed) const;

  const Problem& problem_;
  Table penalties_;              // kImpossible for choices that some edge always forbids.
  std::vector<Table> messages_;  // For each edge, to the end that was not visited last.
  Table belief_, outgoing_;
  std::vector<std::pair<double, int>> ranked_;
  double work_ = 0;
};

}  // namespace spmd
