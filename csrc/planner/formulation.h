// Planning as the solver's problem. Its variables are:
//
//   a node      its strategy, and whether its block is recomputed          AddNode
//   a source    how it is stored                                           AddSource
//   a hub       the layout, and gradient layout, that a tensor's users     AddHub
//               share, so that q, k and v pay for one gather; for a
//               parameter, also whether it is gathered, and then kept
//
// An edge costs the move of a tensor one way and of its gradient the other (Connect). Memory is
// limited at a few moments, each of which is one of the problem's times (SetMoments).
#pragma once

#include "planner/candidates.h"
#include "planner/ports.h"
#include "solver/problem.h"

namespace spmd {

// What the formulations of one request share.
struct Setting {
  std::shared_ptr<const Graph> graph;
  MeshPtr mesh;
  bool training;
  const Pinned& pins;
  const Dataflow& flow;
  const Candidates& candidates;
  CostModel& costs;
  LayoutTables& layouts;
  const std::function<void()>& poll;
};

// When a node runs, in backward if there is one, or else when the optimizer does.
struct Moment {
  static constexpr int kUpdate = -1;
  int node;
  double reserve = 0;  // Bytes set aside for what the variables' usages leave out.
};

class Formulation {
 public:
  // `blocks` are those that may be recomputed.
  Formulation(const Setting& setting, std::vector<Block> blocks);

  Problem& problem() { return problem_; }
  // Leaves out the choices that give a value this layout.
  void RuleOut(int value, const Layout& layout);
  void SetMoments(std::span<const Moment> moments);
  Plan Decode(const Assignment& choices) const;

 private:
  enum Role : uint8_t { kNode, kSource, kHub, kGathering };
  // A gathering's choices come in these modes, and those of a block's variables in two: not
  // recomputed, and recomputed. The mode is the outer index.
  enum Mode { kInPlace, kGatheredAgain, kKept };
  struct Ports {
    std::vector<Port> ports;
    uint64_t key;
  };
  using PortsPtr = std::shared_ptr<const Ports>;
  struct Variable {
    Role role;
    int subject;  // A node or a value.
    int block, modes, count;
    PortsPtr ports;  // Null for a node.
  };
  struct End {
    int variable = -1;
    PortsPtr ports;
  };
  // What an edge lets the tensor do on its way forward. Along some, only a gradient travels.
  enum Freedom { kAny, kLocal, kUnchanged, kUnread };

  static PortsPtr MakePorts(const LayoutTable& table, std::vector<Port> ports);
  int AddVariable(Variable variable, const Table& costs = {});
  void AddNode(int node);
  PortsPtr PortsOf(int node, int operand, bool is_output);
  End AddSource(int value);
  End AddHub(int value, const End& giver);
  void Share(int value, const End& giver);
  void Connect(int value, const End& giver, const End& taker, Freedom freedom);
  bool IsReadByBackward(int value) const;
  bool IsParameter(int value) const;

  void FindRoots();
  Table NodeUsage(const Variable& variable, int moment);
  Table TensorUsage(const Variable& variable, int moment);

  void LayOutBookkeeping(Plan& plan) const;

  const Setting& setting_;
  const Graph& graph_;
  const Dataflow& flow_;
  const std::vector<Block> blocks_;
  const std::vector<int> block_of_;
  Problem problem_;
  std::vector<Variable> variables_;
  std::vector<End> givers_;  // By value: where its users take it from.
  // Each value's root is the first in its chain of views, and the last to have its size.
  std::vector<int> roots_, savers_, last_uses_;
  int largest_parameter_ = -1;
  int reserve_variable_;
  std::unordered_map<uint64_t, Table> node_costs_, node_usages_;
  std::unordered_map<uint64_t, PortsPtr> ports_;
  std::unordered_map<uint64_t, int> edge_tables_;
};

}  // namespace spmd
