#include "solver/problem.h"

#include <numeric>

#include "base/error.h"
#include "base/hash.h"

namespace spmd {

constexpr int kMostTimes = 1 << 24;

int Problem::AddTable(Table table) {
  Hasher hasher;
  hasher.Add(table);
  for (auto [known, end] = tables_by_hash_.equal_range(hasher.digest()); known != end; ++known) {
    if (tables_[known->second] == table) return known->second;
  }
  for (double entry : table) {
    if (!(entry >= 0 && entry <= kImpossible)) {
      Fail("costs and usages must lie between 0 and 1e30.");
    }
  }
  tables_.push_back(std::move(table));
  return tables_by_hash_.emplace(hasher.digest(), tables_.size() - 1)->second;
}

int Problem::AddVariable(const Table& costs) {
  if (costs.empty()) Fail("variable ", size(), " has no choices.");
  if (!std::ranges::all_of(costs, [](double cost) { return cost >= 0 && cost <= kImpossible; })) {
    Fail("the costs of variable ", size(), " must lie between 0 and 1e30.");
  }
  variables_.push_back({static_cast<int>(costs.size()), static_cast<int>(costs_.size())});
  costs_.insert(costs_.end(), costs.begin(), costs.end());
  return size() - 1;
}

void Problem::AddEdge(int first, int second, int table) {
  if (std::min(first, second) < 0 || std::max(first, second) >= size() ||
      tables_[table].size() != size_t(variables_[first].size) * variables_[second].size) {
    Fail("the edge from ", first, " to ", second, " needs a cost for each pair of their choices.");
  }
  if (first == second) {
    const Variable& own = variables_[first];
    for (int i = 0; i < own.size; ++i) costs_[own.offset + i] += tables_[table][i * (own.size + 1)];
    return;
  }
  for (int end : {first, second}) variables_[end].edges.push_back(static_cast<int>(edges_.size()));
  edges_.push_back({first, second, table});
}

void Problem::AddUsage(int variable, int begin, int end, int table) {
  if (begin >= end) return;
  if (begin < 0 || end > kMostTimes || std::ssize(tables_[table]) != variables_[variable].size) {
    Fail("variable ", variable, " needs a usage for each choice, and times from 0 to ", kMostTimes,
         ".");
  }
  variables_[variable].usages.push_back({begin, end, table});
  time_count_ = std::max(time_count_, end);
}

void Problem::ClearUsages() {
  for (Variable& own : variables_) own.usages.clear();
  time_count_ = 1;
}

void Problem::Charge(const Table& prices) {
  costs_ = PricedCosts(prices);
  limit = kInfinity;
}

double Problem::Cost(const Assignment& choices) const {
  double cost = 0;
  for (int index = 0; index < size(); ++index) {
    cost += costs_[variables_[index].offset + choices[index]];
  }
  for (const Edge& edge : edges_) cost += EdgeCost(edge, choices);
  return cost;
}

Table Problem::Profile(const Assignment& choices) const {
  Table profile(time_count_ + 1);
  for (int index = 0; index < size(); ++index) {
    for (const Usage& usage : variables_[index].usages) {
      profile[usage.begin] += tables_[usage.table][choices[index]];
      profile[usage.end] -= tables_[usage.table][choices[index]];
    }
  }
  profile.pop_back();
  std::partial_sum(profile.begin(), profile.end(), profile.begin());
  return profile;
}

Table Problem::PricedCosts(const Table& prices) const {
  std::vector<long double> before(time_count_ + 1);
  for (int time = 0; time < time_count_; ++time) before[time + 1] = before[time] + prices[time];
  Table priced = costs_;
  for (const Variable& own : variables_) {
    for (const Usage& usage : own.usages) {
      const auto price = static_cast<double>(before[usage.end] - before[usage.begin]);
      if (price == 0) continue;
      for (int i = 0; i < own.size; ++i) priced[own.offset + i] += price * tables_[usage.table][i];
    }
  }
  return priced;
}

}  // namespace spmd
