"""The solver's problem as an integer program for HiGHS."""

import time

import highspy
import numpy as np

IMPOSSIBLE = 1e30


def solve(problem, seconds=600.0, gap=0.0):
    """(the best cost or None, whether HiGHS finished, its seconds without building the model).

    Each variable has a binary for each choice, and each edge a fraction for each possible pair,
    whose sums by row and by column must equal those binaries.
    """
    costs, edges, usages, tables = problem.tables()
    tables = {key: np.array(table) for key, table in tables.items()}
    sizes = [len(own) for own in costs]
    starts = np.concatenate([[0], np.cumsum(sizes)])
    objective, entries = (
        [np.concatenate(costs)],
        [(np.repeat(np.arange(len(sizes)), sizes), np.arange(starts[-1]), 1.0)],
    )
    rows, columns = len(sizes), starts[-1]
    for first, second, table in edges:
        (possible,) = np.nonzero(tables[table] < IMPOSSIBLE)
        for end, choices in zip((first, second), np.divmod(possible, sizes[second]), strict=True):
            own = np.arange(sizes[end])
            entries += [
                (rows + choices, columns + np.arange(len(possible)), 1.0),
                (rows + own, starts[end] + own, -1.0),
            ]
            rows += sizes[end]
        objective.append(tables[table][possible])
        columns += len(possible)
    times = max((end for _, _, end, _ in usages), default=0) if problem.limit < np.inf else 0
    unit = max(1.0, problem.limit / 1e6)
    for variable, begin, end, table in usages if times else ():
        own = starts[variable] + np.arange(sizes[variable])
        entries += [
            (np.full(len(own), rows + t), own, tables[table] / unit) for t in range(begin, end)
        ]

    row, column, value = (
        np.concatenate([np.broadcast_to(e[i], len(e[0])) for e in entries]) for i in range(3)
    )
    order, objective = np.argsort(column, kind="stable"), np.concatenate(objective)
    scale = (
        1e6 if objective[objective < 1e18].max(initial=0) < 100 and (objective % 1).any() else 1.0
    )  # Seconds.
    model = highspy.HighsLp()
    model.num_col_, model.num_row_ = int(columns), rows + times
    model.col_cost_, model.col_lower_, model.col_upper_ = (
        objective * scale,
        np.zeros(columns),
        np.ones(columns),
    )
    equal = np.arange(rows) < len(sizes)
    model.row_lower_ = np.concatenate([equal, np.full(times, -np.inf)])
    model.row_upper_ = np.concatenate([equal, np.full(times, problem.limit / unit)])
    model.a_matrix_.start_ = np.searchsorted(column[order], np.arange(columns + 1))
    model.a_matrix_.index_, model.a_matrix_.value_ = row[order], value[order]
    kinds = highspy.HighsVarType
    model.integrality_ = [kinds.kInteger] * int(starts[-1]) + [kinds.kContinuous] * int(
        columns - starts[-1]
    )

    highs = highspy.Highs()
    for option, setting in {
        "output_flag": False,
        "time_limit": float(seconds),
        "mip_rel_gap": gap,
    }.items():
        highs.setOptionValue(option, setting)
    highs.passModel(model)
    start = time.perf_counter()
    highs.run()
    elapsed, best = time.perf_counter() - start, highs.getInfo().objective_function_value / scale
    has_finished = highs.getModelStatus() != highspy.HighsModelStatus.kTimeLimit
    return (best if highs.getInfo().primal_solution_status == 2 else None), has_finished, elapsed
