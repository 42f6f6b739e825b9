// The Python types of graphs and plans. They are private: spmd.Graph and spmd.Plan wrap them.
#pragma once

#include "bindings/types.h"
#include "program/program.h"

namespace spmd::python {

struct PyGraph {
  GraphPtr graph;
};

// A value of a graph. One that a builder gave out stands for a tensor among an op's arguments.
struct PyValue {
  int id;
  Value value;
  std::shared_ptr<const void> builder;  // Tells one builder's values from another's.
};

struct PyProgram {
  Plan plan;
  Program program;
};

// From False, True for the usual ones, or a list of names.
std::vector<int> ToGradientOutputs(py::handle training, const Graph& graph);

}  // namespace spmd::python
