#include "solver/elimination.h"

#include <algorithm>

#include "base/hash.h"
#include "base/parallel.h"
#include "solver/min_plus.h"
#include "solver/order.h"

namespace spmd {
namespace {

constexpr double kWorkForAThread = 4e6;
constexpr double kWorkOfAStep = 300;  // Besides its table.

}  // namespace

Elimination::Elimination(const Problem& problem, std::span<const int> free, double most_work,
                         std::mt19937* rng)
    : problem_(problem) {
  const EliminationOrder chosen = ChooseOrder(problem, free, most_work, rng);
  const std::vector<int>& order = chosen.variables;
  holds_none_ = chosen.holds_none;
  std::vector<int> position(problem.size(), -1);
  for (int i = 0; i < std::ssize(order); ++i) position[order[i]] = i;
  std::vector<Ids> results(order.size());  // The earlier steps whose results each step takes.
  steps_.reserve(order.size());
  for (int variable : order) {
    const int now = position[variable];
    Step& step = steps_.emplace_back();
    step.variable = variable;
    SmallVector<Ids, 4> scopes;
    for (int index : problem.variable(variable).edges) {
      const Problem::Edge& edge = problem.edges()[index];
      const int other = position[edge.other(variable)];
      if (other < 0) step.held_edges.push_back(index);
      if (other <= now) continue;
      step.inputs.push_back({false, edge.table});
      scopes.push_back({edge.first, edge.second});
    }
    for (int earlier : results[now]) {
      step.inputs.push_back({true, earlier});
      scopes.push_back(steps_[earlier].scope);
    }
    int next = static_cast<int>(order.size());
    for (const Ids& scope : scopes) {
      for (int other : scope) {
        if (other == variable || step.scope.contains(other)) continue;
        step.scope.push_back(other);
        next = std::min(next, position[other]);
      }
    }
    std::ranges::sort(step.scope);
    if (!step.scope.empty()) results[next].push_back(now);
    for (int i = 0; i < scopes.size(); ++i) {
      step.inputs[i].strides.resize(step.scope.size() + 1, 0);
      int stride = 1;
      for (int j = scopes[i].size() - 1; j >= 0; --j) {
        const auto place = std::ranges::find(step.scope, scopes[i][j]) - step.scope.begin();
        step.inputs[i].strides[place] = stride;
        stride *= problem.variable(scopes[i][j]).size;
      }
    }
  }
}

// The scope's last variable runs along the columns. For each row, the inputs without it add up to
// a vector, and those with it to a matrix, which is made once unless it depends on the row.
double Elimination::Run(const Step& step, const double* unary,
                        std::span<const double* const> inputs, Table& out, int threads) const {
  const int last = step.scope.size() - 1, inner = problem_.variable(step.variable).size;
  const int columns = problem_.variable(step.scope[last]).size;
  int rows = 1;
  for (int i = 0; i < last; ++i) rows *= problem_.variable(step.scope[i]).size;
  out.resize(size_t(rows) * columns);
  const bool matrix_varies = std::ranges::any_of(step.inputs, [&](const Input& input) {
    return input.strides[last] &&
           std::any_of(input.strides.begin(), input.strides.begin() + last, std::identity());
  });
  const double work = static_cast<double>(out.size()) * inner;
  const int parts =
      static_cast<int>(std::clamp<double>(work / kWorkForAThread, 1, std::min(threads, rows)));

  const auto run_part = [&](int part) {
    thread_local Table vector, matrix;
    thread_local std::vector<ColumnRange> ranges;
    ranges.resize(inner);
    matrix.resize(size_t(inner) * columns);
    const int first = static_cast<int>(int64_t{rows} * part / parts),
              end = static_cast<int>(int64_t{rows} * (part + 1) / parts);
    for (int row = first; row < end; ++row) {
      vector.assign(unary, unary + inner);
      SmallVector<std::tuple<const double*, size_t, size_t>, 4> terms;  // Start, along and down.
      for (int i = 0; i < step.inputs.size(); ++i) {
        const auto& strides = step.inputs[i].strides;
        const double* start = inputs[i];
        for (int j = last - 1, rest = row; j >= 0; --j) {
          const int size = problem_.variable(step.scope[j]).size;
          start += size_t(rest % size) * strides[j];
          rest /= size;
        }
        if (strides[last]) terms.push_back({start, strides[last], strides.back()});
        for (int k = 0; k < inner && !strides[last]; ++k) {
          vector[k] += start[size_t(k) * strides.back()];
        }
      }
      for (int k = 0; k < inner && (matrix_varies || row == first); ++k) {
        if (matrix_varies && vector[k] >= kImpossible) continue;
        double* entries = &matrix[size_t(k) * columns];
        ColumnRange& range = ranges[k] = {0, columns};
        for (int i = 0; i < terms.size(); ++i) {
          const auto [start, along, down] = terms[i];
          const double* term = start + k * down;
          while (range.first < range.end && term[range.first * along] >= kImpossible) ++range.first;
          while (range.first < range.end && term[(range.end - 1) * along] >= kImpossible) {
            --range.end;
          }
          for (int j = range.first; j < range.end; ++j) {
            entries[j] = term[j * along] + (i ? entries[j] : 0);
          }
        }
      }
      MinPlusRow(vector.data(), matrix.data(), ranges.data(), inner, columns,
                 &out[size_t(row) * columns]);
    }
  };
  parts == 1 ? run_part(0) : InParallel(parts, run_part);
  return work;
}

double Elimination::Minimize(const Table& costs, Assignment& choices,
                             const std::function<void()>& poll, int threads) const {
  std::unordered_map<uint64_t, Table> tables;  // By a digest of how they were made.
  std::vector<std::pair<uint64_t, const double*>> results(steps_.size());
  const auto data_of = [&](const Input& input) {
    return input.is_result ? results[input.index].second : problem_.table(input.index).data();
  };
  Table unaries;
  double work = 0, polled = 0;
  for (size_t index = 0; index < steps_.size(); ++index) {
    const Step& step = steps_[index];
    const Problem::Variable& own = problem_.variable(step.variable);
    unaries.insert(unaries.end(), &costs[own.offset], &costs[own.offset] + own.size);
    const std::span<double> unary = std::span(unaries).last(own.size);
    for (int held : step.held_edges) {
      const Problem::Edge& edge = problem_.edges()[held];
      const int width = problem_.variable(edge.second).size;
      const bool is_first = edge.first == step.variable;
      const double* start = problem_.table(edge.table).data() +
                            (is_first ? choices[edge.second] : choices[edge.first] * width);
      for (int k = 0; k < own.size; ++k) unary[k] += start[is_first ? k * width : k];
    }
    // A cost that no choice escapes would drown the others' digits.
    if (const double least = std::ranges::min(unary); least >= kForbidden && least < kImpossible) {
      for (double& cost : unary) cost -= least;
    }
    work += kWorkOfAStep;
    if (step.scope.empty()) continue;

    Hasher hasher;
    hasher.Add(unary);
    SmallVector<const double*, 4> inputs;
    for (const Input& input : step.inputs) {
      hasher.Add(input.is_result ? results[input.index].first : input.index);
      for (int stride : input.strides) hasher.Add(stride);
      inputs.push_back(data_of(input));
    }
    for (int variable : step.scope) hasher.Add(problem_.variable(variable).size);
    const auto [table, is_new] = tables.try_emplace(hasher.digest());
    if (is_new) work += Run(step, unary.data(), inputs, table->second, threads);
    results[index] = {hasher.digest(), table->second.data()};
    if (work > polled + kWorkForAThread) {
      poll();
      polled = work;
    }
  }

  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    const std::span<double> totals =
        std::span(unaries).last(problem_.variable(step->variable).size);
    for (const Input& input : step->inputs) {
      const double* start = data_of(input);
      for (int i = 0; i < step->scope.size(); ++i) {
        start += size_t(choices[step->scope[i]]) * input.strides[i];
      }
      for (size_t k = 0; k < totals.size(); ++k) totals[k] += start[k * input.strides.back()];
    }
    // Of choices that differ only by rounding, the first wins, so that equal layers choose alike.
    const double least = std::ranges::min(totals) * (1 + 1e-13);
    choices[step->variable] = static_cast<int>(
        std::ranges::find_if(totals, [&](double total) { return total <= least; }) -
        totals.begin());
    unaries.resize(unaries.size() - totals.size());
  }
  return work;
}

}  // namespace spmd
