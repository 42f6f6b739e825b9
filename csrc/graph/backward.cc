#include "graph/backward.h"

#include <ranges>

#include "layout/reshard.h"
#include "layout/text.h"

namespace spmd {
namespace {

constexpr int kNone = BackwardProgram::kNone;

int FindLoss(const Graph& graph) {
  std::vector<std::string> names;
  for (const auto& [name, value] : graph.outputs()) {
    if (name == "loss" || graph.outputs().size() == 1) return value;
    names.push_back(Quote(name));
  }
  Fail("training starts from the output named \"loss\", or the only output, but the outputs are ",
       Join(names), ". Return a loss; a Hugging Face model does when it is given labels.");
}

// Whether the input is in a linear group that passes `test`.
bool InGroup(const Signature& sig, int input, const auto& test) {
  return std::ranges::any_of(sig.linear_groups, [&](const LinearGroup& group) {
    return group.inputs.contains(input) && test(group);
  });
}

bool IsUnread(const Signature& sig, int input) {
  return InGroup(sig, input, [](const LinearGroup& group) { return group.is_unread; });
}

// The layout with its cuts, and a pending sum along `axes` alone.
Layout Summed(Layout layout, AxisSet axes) {
  layout.SetPartial(axes, ReduceOp::kSum);
  return layout;
}

class Differentiation {
 public:
  Differentiation(const Plan& plan, const Program& forward)
      : plan_(plan),
        graph_(*plan.graph),
        mesh_(*plan.mesh),
        forward_(forward),
        terms_(graph_.values().size()) {}

  BackwardProgram Run() {
    FindDependents();
    const int loss = program_.loss = FindLoss(graph_);
    if (!varies_[loss]) Fail("the loss depends on nothing that takes a gradient.");
    SlotFor(loss, Summed(plan_.layouts[loss], {}));
    FindGatheredParameters();
    std::vector<int> first_user(terms_.size(), kNone);
    for (int id = static_cast<int>(graph_.nodes().size()) - 1; id >= 0; --id) {
      for (int value : graph_.nodes()[id].inputs) first_user[value] = id;
    }
    for (const auto& instruction : std::views::reverse(forward_.instructions)) {
      const auto* run = std::get_if<Program::Run>(&instruction);
      if (!run) continue;
      Visit(*run);
      for (int value : graph_.nodes()[run->node].inputs) {
        const bool is_source = graph_.values()[value].kind != ValueKind::kResult;
        if (!is_source || first_user[value] != run->node || terms_[value].empty()) continue;
        program_.gradients[value] =
            Collect(run->node, value, Summed(plan_.layouts[value], {}), true);
      }
    }
    return std::move(program_);
  }

 private:
  void FindDependents() {
    for (const Value& value : graph_.values()) varies_.push_back(value.takes_gradient);
    for (const Node& node : graph_.nodes()) {
      bool varies = false;
      for (int i = 0; i < node.inputs.size(); ++i) varies |= Varies(node, i);
      for (int i = 0; i < node.outputs.size(); ++i) {
        const OperandInfo& output = node.op->sig.outputs[i];
        varies_[node.outputs[i]] =
            varies && !node.stops_gradient && !output.is_placeholder && !IsExact(output.type.dtype);
      }
    }
  }

  bool Varies(const Node& node, int input) const {
    return varies_[node.inputs[input]] && !IsUnread(node.op->sig, input);
  }

  void FindGatheredParameters() {
    for (const auto& instruction : forward_.instructions) {
      const auto* move = std::get_if<Program::Move>(&instruction);
      if (!move || graph_.values()[move->value].kind != ValueKind::kParameter) continue;
      const auto steps = ReshardSteps(graph_.values()[move->value].type, plan_.layouts[move->value],
                                      forward_.slot_layouts[move->to_slot], mesh_);
      if (std::ranges::find(steps, StepKind::kAllGather, &Step::kind) == steps.end()) continue;
      gathered_[move->to_slot] = *move;
      gathered_[move->to_slot].from_slot = move->value;
      program_.dropped_slots.push_back(move->to_slot);
    }
  }

  int SlotFor(int value, const Layout& layout) {
    for (int slot : terms_[value]) {
      if (program_.slot_layouts[slot] == layout) return slot;
    }
    terms_[value].push_back(static_cast<int>(program_.slot_layouts.size()));
    program_.slot_layouts.push_back(layout);
    return terms_[value].back();
  }

  // Adds up the terms of a value's gradient in `goal`. A term that can join another for free does
  // so first, and they travel together.
  int Collect(int node, int value, const Layout& goal, bool is_source) {
    const auto is_free = [&](int from, int to) {
      return ReshardTraffic(graph_.values()[value].type, program_.slot_layouts[from],
                            program_.slot_layouts[to], mesh_) == Traffic();
    };
    const int result = SlotFor(value, goal);
    ValueIds terms = std::exchange(terms_[value], {});
    terms.erase(static_cast<int>(std::ranges::find(terms, result) - terms.begin()));
    for (int i = terms.size() - 1; i >= 0; --i) {
      const int term = terms[i];
      const auto host = std::ranges::find_if(terms, [&](int other) {
        return other != term && !is_free(term, result) && !is_free(other, result) &&
               is_free(term, other);
      });
      if (host == terms.end()) continue;
      program_.instructions.push_back(BackwardProgram::Move{node, value, term, *host, false});
      terms.erase(i);
    }
    for (int term : terms)
      program_.instructions.push_back(BackwardProgram::Move{node, value, term, result, is_source});
    return result;
  }

  // Along an axis that the op does not use, a partial gradient may stay partial. It does if that
  // leaves no more to reduce.
  AxisSet StillPartial(const Node& node, const Strategy& strategy) const {
    const Signature& sig = node.op->sig;
    AxisSet partial;
    double growth = 0;
    for (int i = 0; i < node.outputs.size(); ++i) {
      for (int slot : terms_[node.outputs[i]]) partial |= program_.slot_layouts[slot].partial;
      if (!terms_[node.outputs[i]].empty())
        growth -= EstimateShardBytes(sig.outputs[i].type, OutputLayout(sig, i, strategy), mesh_);
    }
    for (int i = 0; i < node.inputs.size(); ++i) {
      if (Varies(node, i))
        growth += EstimateShardBytes(sig.inputs[i].type, InputLayout(sig, i, strategy), mesh_);
    }
    return growth <= 0 ? partial - strategy.factors.used_axes() : AxisSet();
  }

  // An op's gradients do not depend on an addend, on the terms of a sum, or on the one input that
  // varies if the op is linear in it.
  bool BackwardReads(const Node& node, int input) const {
    const Signature& sig = node.op->sig;
    return !sig.inputs[input].is_addend && !InGroup(sig, input, [&](const LinearGroup& group) {
      for (int i = 0; i < node.inputs.size(); ++i) {
        if (Varies(node, i) && !group.inputs.contains(i) && !sig.inputs[i].is_addend) return false;
      }
      return group.is_unread || group.ops.contains(ReduceOp::kSum);
    });
  }

  void CheckIsSum(const Node& node, const Layout& layout) const {
    if ((layout.partial - mesh_.unit_axes()).empty() || layout.op == ReduceOp::kSum) return;
    Fail("node ", Quote(node.name), " works on a pending ", layout.op, " over ",
         FormatAxes(layout.partial, mesh_),
         ", and gradients pass only through pending sums. Pin its input so that the reduced dim is "
         "whole.");
  }

  void Visit(const Program::Run& forward) {
    const Node& node = graph_.nodes()[forward.node];
    if (std::ranges::all_of(node.outputs, [&](int value) { return terms_[value].empty(); })) return;
    const Signature& sig = node.op->sig;
    const Strategy& strategy = plan_.strategies[forward.node];
    const AxisSet differing = strategy.factors.used_axes() | StillPartial(node, strategy);
    const auto gradient = [&](const Layout& layout) {
      CheckIsSum(node, layout);
      return Summed(layout, differing - layout.used_axes());
    };

    BackwardProgram::Run run = {forward.node, {}, {}};
    for (int i = 0; i < node.outputs.size(); ++i) {
      const int value = node.outputs[i];
      run.output_slots.push_back(
          terms_[value].empty()
              ? kNone
              : Collect(forward.node, value, gradient(OutputLayout(sig, i, strategy)), false));
    }
    for (int i = 0; i < node.inputs.size(); ++i) {
      run.input_slots.push_back(
          Varies(node, i) ? SlotFor(node.inputs[i], gradient(InputLayout(sig, i, strategy)))
                          : kNone);
      const auto gathered = gathered_.find(forward.input_slots[i]);
      if (gathered != gathered_.end() && BackwardReads(node, i)) {
        program_.instructions.push_back(BackwardProgram::Regather{forward.node, gathered->second});
        gathered_.erase(gathered);
      }
    }
    program_.instructions.push_back(std::move(run));
  }

  const Plan& plan_;
  const Graph& graph_;
  const Mesh& mesh_;
  const Program& forward_;
  BackwardProgram program_;
  std::vector<bool> varies_;     // Whether each value depends on one that takes a gradient.
  std::vector<ValueIds> terms_;  // The slots that hold parts of each value's gradient.
  std::map<int, Program::Move> gathered_;  // By slot, until gathered again.
};

}  // namespace

BackwardProgram Differentiate(const Plan& plan, const Program& forward) {
  return Differentiation(plan, forward).Run();
}

std::vector<Collective> ListCollectives(const Plan& plan, const Program& forward,
                                        const BackwardProgram& backward) {
  const Graph& graph = *plan.graph;
  const Mesh* mesh = plan.mesh.get();
  std::vector<Collective> collectives;
  const auto add_move = [&](int node, int id, const Layout& from, const Layout& to,
                            const std::string& reason) {
    const TensorType& type = graph.values()[id].type;
    AppendCollectives(collectives, ReshardSteps(type, from, to, *mesh), type, *mesh, reason,
                      graph.nodes()[node].name);
  };
  for (const auto& instruction : backward.instructions) {
    if (const auto* move = std::get_if<BackwardProgram::Move>(&instruction)) {
      const Layout &from = backward.slot_layouts[move->from_slot],
                   &to = backward.slot_layouts[move->to_slot];
      add_move(move->node, move->value, from, to,
               Cat("the gradient of ", graph.values()[move->value].name, " arrives as ",
                   FormatLayout(from, mesh), " and is needed as ", FormatLayout(to, mesh)));
    } else if (const auto* again = std::get_if<BackwardProgram::Regather>(&instruction)) {
      const int value = again->move.value;
      add_move(
          again->node, value, plan.layouts[value], forward.slot_layouts[again->move.to_slot],
          Cat(graph.values()[value].name, " is stored cut, and was not kept whole after forward"));
    } else if (const auto& run = std::get<BackwardProgram::Run>(instruction);
               !run.input_slots.empty() && run.input_slots[0] != kNone) {
      plan.sharded_op(run.node).AppendStatistics(collectives, graph.nodes()[run.node].name,
                                                 /*is_backward=*/true);
    }
  }
  for (Collective& collective : collectives) collective.is_backward = true;
  return collectives;
}

}  // namespace spmd
