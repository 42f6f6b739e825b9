#include "graph/backward.h"

#include <set>

#include "layout/reshard.h"
#include "layout/text.h"

namespace spmd {
namespace {

constexpr int kNone = BackwardProgram::kNone;

class Differentiation {
 public:
  Differentiation(const Plan& plan, const Dataflow& flow, const Program& forward)
      : plan_(plan),
        training_(*plan.training),
        graph_(*plan.graph),
        mesh_(*plan.mesh),
        flow_(flow),
        forward_(forward),
        recomputed_(BlockOfEachNode(graph_, training_.recomputed)),
        kept_(training_.kept.begin(), training_.kept.end()),
        terms_(graph_.values().size()),
        gathers_(plan),
        reductions_(plan) {}

  BackwardProgram Run() {
    program_.instructions.reserve(2 * forward_.instructions.size());
    program_.slot_layouts.reserve(2 * forward_.slot_layouts.size());
    SlotFor(flow_.loss(), GradientLayout(plan_.layouts[flow_.loss()]));
    FindDroppedParameters();
    int replayed = -1;
    for (int index = static_cast<int>(forward_.instructions.size()) - 1; index >= 0; --index) {
      const auto* run = std::get_if<Program::Run>(&forward_.instructions[index]);
      if (!run) continue;
      if (flow_.is_differentiated(run->node)) {
        const int block = recomputed_[run->node];
        if (block >= 0 && std::exchange(replayed, block) != block) Replay(index);
        Visit(*run);
      }
      for (int value : graph_.nodes()[run->node].inputs) {
        if (graph_.values()[value].kind == ValueKind::kResult || terms_[value].empty() ||
            flow_.uses(value)[0].node != run->node) {
          continue;
        }
        program_.gradients[value] = Collect(run->node, value, GradientLayout(plan_.layouts[value]));
      }
    }
    return std::move(program_);
  }

 private:
  // A gathered parameter is dropped if backward reads it. Where a block is recomputed, its own
  // gathers are repeated with it.
  void FindDroppedParameters() {
    std::map<int, int> roots;
    std::set<int> read, needed_by_replay;
    for (const auto& instruction : forward_.instructions) {
      const int node = NodeOf(instruction);
      const ValueIds reads = Reads(instruction);
      const auto* move = std::get_if<Program::Move>(&instruction);
      for (int i = 0; i < reads.size(); ++i) {
        const auto root = roots.find(reads[i]);
        if (root == roots.end()) continue;
        if (recomputed_[node] >= 0) needed_by_replay.insert(root->second);
        if (!move && flow_.saves_input(node, i)) read.insert(root->second);
        if (move || i > 0 || !flow_.is_view(node)) continue;
        for (int slot : Writes(instruction)) roots[slot] = root->second;
      }
      if (!move || graph_.values()[move->value].kind != ValueKind::kParameter ||
          kept_.contains(move->value) || recomputed_[node] >= 0) {
        continue;
      }
      const auto steps = ReshardSteps(graph_.values()[move->value].type, plan_.layouts[move->value],
                                      forward_.slot_layouts[move->to_slot], mesh_);
      if (std::ranges::none_of(steps, IsCollective, &ReshardStep::kind)) continue;
      roots[move->to_slot] = move->to_slot;
      to_regather_[move->to_slot] = move->value;
    }
    for (const auto& [slot, root] : roots) {
      if (read.contains(root) && !needed_by_replay.contains(root)) program_.dropped[slot] = root;
    }
  }

  // Repeats what the differentiated nodes of a block need, up to its instruction `last`.
  void Replay(int last) {
    const int block = recomputed_[NodeOf(forward_.instructions[last])];
    BackwardProgram::Replay replay;
    std::set<int> needed;
    for (int index = last; index >= 0; --index) {
      const Program::Instruction& instruction = forward_.instructions[index];
      if (recomputed_[NodeOf(instruction)] != block) break;
      const auto* move = std::get_if<Program::Move>(&instruction);
      const bool is_read =
          std::ranges::any_of(Writes(instruction), [&](int slot) { return needed.contains(slot); });
      if (move ? !is_read || kept_.contains(move->value)
               : !is_read && !flow_.is_differentiated(NodeOf(instruction))) {
        continue;
      }
      for (int slot : Reads(instruction)) needed.insert(slot);
      replay.instructions.push_back(index);
    }
    std::ranges::reverse(replay.instructions);
    program_.instructions.push_back(std::move(replay));
  }

  int SlotFor(int value, const Layout& layout) {
    for (int slot : terms_[value]) {
      if (program_.slot_layouts[slot] == layout) return slot;
    }
    terms_[value].push_back(static_cast<int>(program_.slot_layouts.size()));
    program_.slot_layouts.push_back(layout);
    return terms_[value].back();
  }

  // Adds up the terms of a value's gradient in `goal`, by way of its meeting layout if it has one.
  int Collect(int node, int value, const Layout& goal) {
    if (const auto meeting = training_.meetings.find(value);
        meeting != training_.meetings.end() && meeting->second != goal) {
      terms_[value] = {AddUp(node, value, meeting->second, false)};
    }
    return AddUp(node, value, goal, graph_.values()[value].kind != ValueKind::kResult);
  }

  // A term that can join another for free does so first, and they travel together.
  int AddUp(int node, int value, const Layout& goal, bool may_wait) {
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
      program_.instructions.push_back(BackwardProgram::Move{node, value, term, *host});
      terms.erase(i);
    }
    for (int term : terms) {
      program_.instructions.push_back(BackwardProgram::Move{
          node, value, term, result,
          may_wait ? reductions_.Add(value, program_.slot_layouts[term], goal) : kNoBucket});
    }
    return result;
  }

  // The axes that the op does not use, along which its gradients stay partial.
  AxisSet StillPartial(int id) const {
    const Node& node = graph_.nodes()[id];
    const Signature& sig = node.op->sig;
    const Strategy& strategy = plan_.strategies[id];
    if (sig.has_opaque_backward) return {};
    if (const auto given = training_.pending.find(id); given != training_.pending.end()) {
      return given->second;
    }
    AxisSet partial;
    double growth = 0;
    for (int i = 0; i < node.outputs.size(); ++i) {
      if (terms_[node.outputs[i]].empty()) continue;
      for (int slot : terms_[node.outputs[i]]) partial |= program_.slot_layouts[slot].partial;
      growth -= EstimateShardBytes(sig.outputs[i].type, OutputLayout(sig, i, strategy), mesh_);
    }
    for (int i = 0; i < node.inputs.size(); ++i) {
      if (flow_.gives_gradient(id, i)) {
        growth += EstimateShardBytes(sig.inputs[i].type, InputLayout(sig, i, strategy), mesh_);
      }
    }
    return growth <= 0 ? partial : AxisSet();
  }

  // Only a plan file that has been edited can fail this.
  void CheckGradientsPass(const Node& node, const Strategy& strategy) const {
    const AxisSet axes = AxesThatBlockGradients(node.op->sig, strategy, mesh_);
    if (axes.empty()) return;
    Fail("node ", Quote(node.name), " works on a pending max, min or prod over ",
         FormatAxes(axes, mesh_),
         ", and gradients pass only through pending sums. Make the plan again, for training.");
  }

  void Visit(const Program::Run& forward) {
    const int id = forward.node;
    const Node& node = graph_.nodes()[id];
    const Signature& sig = node.op->sig;
    const Strategy& strategy = plan_.strategies[id];
    const AxisSet differing = strategy.factors.used_axes() | StillPartial(id);
    const auto gradient = [&](const Layout& layout) { return GradientLayout(layout, differing); };
    CheckGradientsPass(node, strategy);

    BackwardProgram::Run run = {id, {}, {}};
    for (int i = 0; i < node.outputs.size(); ++i) {
      const int value = node.outputs[i];
      run.output_slots.push_back(flow_.has_gradient(value)
                                     ? Collect(id, value, gradient(OutputLayout(sig, i, strategy)))
                                     : kNone);
    }
    for (int i = 0; i < node.inputs.size(); ++i) {
      run.input_slots.push_back(
          flow_.gives_gradient(id, i)
              ? SlotFor(node.inputs[i], gradient(InputLayout(sig, i, strategy)))
              : kNone);
      const auto dropped = program_.dropped.find(forward.input_slots[i]);
      if (dropped == program_.dropped.end() || !to_regather_.contains(dropped->second)) continue;
      const int slot = dropped->second, value = to_regather_.extract(slot).mapped();
      program_.instructions.push_back(BackwardProgram::Regather{
          id, value, slot, gathers_.Add(value, plan_.layouts[value], forward_.slot_layouts[slot])});
    }
    program_.instructions.push_back(std::move(run));
  }

  const Plan& plan_;
  const Training& training_;
  const Graph& graph_;
  const Mesh& mesh_;
  const Dataflow& flow_;
  const Program& forward_;
  const std::vector<int> recomputed_;  // Each node's block, if that is recomputed.
  const std::set<int> kept_;
  BackwardProgram program_;
  std::vector<ValueIds> terms_;     // The slots that hold parts of each value's gradient.
  std::map<int, int> to_regather_;  // The parameter in each forward slot, until it is.
  Buckets gathers_, reductions_;
};

}  // namespace

BackwardProgram Differentiate(const Plan& plan, const Dataflow& flow, const Program& forward) {
  return Differentiation(plan, flow, forward).Run();
}

}  // namespace spmd
