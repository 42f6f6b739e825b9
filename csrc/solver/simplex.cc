#include "solver/simplex.h"

#include <numeric>

namespace spmd {

LinearOptimum MaximizeFirst(std::vector<Table> rows) {
  constexpr double kTiny = 1e-11;
  const int height = static_cast<int>(rows.size()), width = static_cast<int>(rows[0].size()) - 1;
  rows.emplace_back(width + 1)[0] = -1;
  // Unknowns are numbered with x first, and then the rows' slacks.
  std::vector<int> of_column(width), of_row(height);
  std::iota(of_column.begin(), of_column.end(), 0);
  std::iota(of_row.begin(), of_row.end(), width);

  for (int pivots = 0; pivots < 20 * (height + width); ++pivots) {  // Bland's rule.
    int column = -1, row = -1;
    for (int j = 0; j < width; ++j) {
      if (rows[height][j] < -kTiny && (column < 0 || of_column[j] < of_column[column])) column = j;
    }
    if (column < 0) break;
    const auto room = [&](int i) { return std::pair(rows[i][width] / rows[i][column], of_row[i]); };
    for (int i = 0; i < height; ++i) {
      if (rows[i][column] > kTiny && (row < 0 || room(i) < room(row))) row = i;
    }
    if (row < 0) break;

    const double inverse = 1 / rows[row][column];
    rows[row][column] = 1;
    for (double& entry : rows[row]) entry *= inverse;
    for (int i = 0; i <= height; ++i) {
      const double factor = rows[i][column];
      if (i == row || factor == 0) continue;
      rows[i][column] = 0;
      for (int j = 0; j <= width; ++j) rows[i][j] -= factor * rows[row][j];
    }
    std::swap(of_row[row], of_column[column]);
  }

  LinearOptimum optimum = {Table(width), Table(height)};
  for (int i = 0; i < height; ++i) {
    if (of_row[i] < width) optimum.x[of_row[i]] = std::max(0.0, rows[i][width]);
  }
  for (int j = 0; j < width; ++j) {
    if (of_column[j] >= width) optimum.duals[of_column[j] - width] = rows[height][j];
  }
  return optimum;
}

}  // namespace spmd
