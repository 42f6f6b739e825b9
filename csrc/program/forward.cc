#include "layout/reshard.h"
#include "program/passes.h"

namespace spmd {
namespace {

class ForwardLowering {
 public:
  explicit ForwardLowering(const Plan& plan)
      : plan_(plan), graph_(*plan.graph), copies_(graph_.values().size()) {}

  Program Run() {
    program_.slots.reserve(3 * plan_.layouts.size());
    program_.forward.reserve(2 * graph_.nodes().size());
    for (int value = 0; value < std::ssize(plan_.layouts); ++value) {
      program_.AddSlot({value, plan_.layouts[value]});
    }
    for (int node = 0; node < std::ssize(graph_.nodes()); ++node) AddNode(node);
    AddReturn();
    return std::move(program_);
  }

 private:
  void AddReshard(int node, int operand, int from, int to) {
    program_.forward.push_back({.opcode = Opcode::kReshard,
                                .nodes = {node},
                                .reads = {from},
                                .writes = {to},
                                .operand = operand});
  }

  // The slot that holds `value` in the layout that a node needs.
  int SlotFor(int node, int operand, int value, Layout needed) {
    if (plan_.layouts[value] == needed) return value;
    const auto traffic = [&](int slot) {
      return ReshardTraffic(graph_.values()[value].type, program_.slots[slot].layout, needed,
                            *plan_.mesh);
    };
    int source = value;
    for (int copy : copies_[value]) {
      if (program_.slots[copy].layout == needed) return copy;
      if (traffic(copy) < traffic(source)) source = copy;
    }
    const int target = program_.AddSlot({value, std::move(needed)});
    copies_[value].push_back(target);
    AddReshard(node, operand, source, target);
    return target;
  }

  void AddNode(int id) {
    const Node& node = graph_.nodes()[id];
    const Signature& sig = node.op->sig;
    const Strategy& strategy = plan_.strategies[id];
    Instruction compute = {.opcode = Opcode::kCompute, .nodes = {id}};
    compute.is_recorded = plan_.flow->is_differentiated(id);
    for (int i = 0; i < node.inputs.size(); ++i) {
      const int value = node.inputs[i];
      compute.reads.push_back(
          SlotFor(id, i, value, NeededLayout(sig, i, strategy, plan_.layouts[value])));
      if (plan_.flow->saves_input(id, i)) compute.saves.push_back(compute.reads.back());
    }
    // A pin may ask for a result in another layout than the node makes.
    for (int i = 0; i < node.outputs.size(); ++i) {
      const int value = node.outputs[i];
      Layout made = OutputLayout(sig, i, strategy);
      compute.writes.push_back(
          made == plan_.layouts[value] ? value : program_.AddSlot({value, std::move(made)}));
    }
    if (plan_.flow->saves_output(id)) compute.saves.append(compute.writes);
    const SlotIds made = compute.writes;
    program_.forward.push_back(std::move(compute));
    for (int i = 0; i < made.size(); ++i) {
      if (made[i] != node.outputs[i]) AddReshard(id, kNone, made[i], node.outputs[i]);
    }
  }

  // A source is never stored as a pending sum, so its new value is reduced too.
  void AddReturn() {
    Instruction handover = {.opcode = Opcode::kReturn};
    for (const NamedValue& output : graph_.outputs()) handover.reads.push_back(output.value);
    for (const auto& [source, value] : graph_.updates()) {
      const int maker = graph_.values()[value].node;
      Layout stored = plan_.layouts[source];
      stored.SetPartial({}, ReduceOp::kSum);
      handover.reads.push_back(maker == kNone ? value
                                              : SlotFor(maker, kNone, value, std::move(stored)));
    }
    program_.forward.push_back(std::move(handover));
  }

  const Plan& plan_;
  const Graph& graph_;
  Program program_;
  std::vector<SlotIds> copies_;  // By value: the slots that hold it in other layouts.
};

}  // namespace

Program LowerForward(const Plan& plan) { return ForwardLowering(plan).Run(); }

}  // namespace spmd
