#include "solver/message_passing.h"

#include <algorithm>
#include <numeric>

namespace spmd {

MessagePassing::MessagePassing(const Problem& problem)
    : problem_(problem), penalties_(problem.costs().size()) {
  for (const Problem::Edge& edge : problem.edges()) {
    messages_.emplace_back(problem.variable(std::min(edge.first, edge.second)).size);
    work_ += 2 * static_cast<double>(problem.table(edge.table).size()) + 100;
  }
  // Choices that are never allowed would put huge numbers into the messages.
  std::vector<int> all(problem.size()), removed;
  std::iota(all.begin(), all.end(), 0);
  for (size_t i = 0; i < penalties_.size(); ++i) {
    penalties_[i] = problem.costs()[i] >= kForbidden ? kImpossible : 0;
  }
  if (!Narrow(penalties_, std::move(all), removed)) std::ranges::fill(penalties_, 0);
}

bool MessagePassing::Narrow(Table& penalties, std::vector<int> changed,
                            std::vector<int>& removed) const {
  while (!changed.empty()) {
    const int variable = changed.back();
    changed.pop_back();
    const Problem::Variable& from = problem_.variable(variable);
    if (std::all_of(&penalties[from.offset], &penalties[from.offset] + from.size,
                    std::identity())) {
      return false;
    }
    for (int index : from.edges) {
      const Problem::Edge& edge = problem_.edges()[index];
      const int other = edge.other(variable);
      const Problem::Variable& to = problem_.variable(other);
      const size_t along = other == edge.first ? from.size : 1,
                   down = other == edge.first ? 1 : to.size;
      const size_t before = removed.size();
      for (int j = 0; j < to.size; ++j) {
        bool is_settled = penalties[to.offset + j] > 0;
        for (int k = 0; k < from.size && !is_settled; ++k) {
          is_settled = penalties[from.offset + k] == 0 &&
                       problem_.table(edge.table)[j * along + k * down] < kForbidden;
        }
        if (!is_settled) penalties[removed.emplace_back(to.offset + j)] = kImpossible;
      }
      if (removed.size() > before) changed.push_back(other);
    }
  }
  return true;
}

double MessagePassing::Visit(int variable, const Table& costs, bool is_forward) {
  const Problem::Variable& own = problem_.variable(variable);
  belief_.assign(&costs[own.offset], &costs[own.offset] + own.size);
  int later = 0;
  for (int index : own.edges) {
    const Problem::Edge& edge = problem_.edges()[index];
    later += edge.other(variable) > variable;
    for (int k = 0; k < own.size; ++k) belief_[k] += messages_[index][k];
  }
  double settled = kInfinity;
  for (int k = 0; k < own.size; ++k) {
    settled = std::min(settled, belief_[k] + penalties_[own.offset + k]);
  }
  for (double& entry : belief_) entry -= settled;
  const double share = 1.0 / std::max({1, later, static_cast<int>(own.edges.size()) - later});

  for (int index : own.edges) {
    const Problem::Edge& edge = problem_.edges()[index];
    const int other = edge.other(variable);
    if ((other > variable) != is_forward) continue;
    const Problem::Variable& to = problem_.variable(other);
    const size_t along = other == edge.first ? own.size : 1,
                 down = other == edge.first ? 1 : to.size;
    outgoing_.assign(to.size, kImpossible);
    for (int k = 0; k < own.size; ++k) {
      if (penalties_[own.offset + k] > 0) continue;
      const double start = share * belief_[k] - messages_[index][k];
      const double* entries = problem_.table(edge.table).data() + k * down;
      for (int j = 0; j < to.size; ++j) {
        outgoing_[j] = std::min(outgoing_[j], start + entries[j * along]);
      }
    }
    double least = kInfinity;
    for (int j = 0; j < to.size; ++j) {
      least = std::min(least, outgoing_[j] + penalties_[to.offset + j]);
    }
    for (double& entry : outgoing_) entry -= least;
    messages_[index] = outgoing_;
    settled += least;
  }
  return settled;
}

// The best choice beside those of the earlier variables, and the messages from the later ones,
// that leaves every later variable a choice that is not forbidden.
void MessagePassing::Guess(int variable, const Table& costs, Table& penalties,
                           Assignment& choices) {
  const Problem::Variable& own = problem_.variable(variable);
  ranked_.clear();
  for (int k = 0; k < own.size; ++k) {
    if (penalties[own.offset + k] > 0) continue;
    choices[variable] = k;
    double total = costs[own.offset + k];
    for (int index : own.edges) {
      const Problem::Edge& edge = problem_.edges()[index];
      total +=
          edge.other(variable) > variable ? messages_[index][k] : problem_.EdgeCost(edge, choices);
    }
    ranked_.push_back({total, k});
  }
  choices[variable] = std::ranges::min(ranked_).second;
  if (ranked_.size() == 1) return;
  std::ranges::sort(ranked_);
  for (const auto& [total, choice] : ranked_) {
    std::vector<int> removed;
    for (const auto& [_, other] : ranked_) {
      if (other != choice) penalties[removed.emplace_back(own.offset + other)] = kImpossible;
    }
    if (Narrow(penalties, {variable}, removed)) {
      choices[variable] = choice;
      return;
    }
    for (int at : removed) penalties[at] = 0;
  }
}

double MessagePassing::Sweep(const Table& costs, Assignment& choices) {
  Table penalties = penalties_;
  for (int variable = 0; variable < problem_.size(); ++variable) {
    Guess(variable, costs, penalties, choices);
    Visit(variable, costs, true);
  }
  double bound = 0;
  for (int variable = problem_.size() - 1; variable >= 0; --variable) {
    bound += Visit(variable, costs, false);
  }
  return bound;
}

}  // namespace spmd
