#include "planner/estimate.h"

#include "layout/reshard.h"

namespace spmd {
namespace {

constexpr int kNone = -1;

class Walk {
 public:
  Walk(const ScheduledPlan& scheduled, CostModel& costs)
      : plan_(scheduled.plan),
        graph_(*plan_.graph),
        flow_(scheduled.flow),
        forward_(scheduled.forward),
        backward_(scheduled.backward),
        costs_(costs),
        slots_(forward_.slot_layouts.size(), kNone),
        gradient_slots_(backward_.slot_layouts.size(), kNone),
        saved_(graph_.nodes().size()) {
    estimate_.nodes.resize(graph_.nodes().size());
  }

  Estimate Run() {
    AddSources();
    std::vector<bool> is_replayed(forward_.instructions.size());
    for (const auto& instruction : backward_.instructions) {
      if (const auto* replay = std::get_if<BackwardProgram::Replay>(&instruction)) {
        for (int index : replay->instructions) is_replayed[index] = true;
      }
    }
    for (size_t i = 0; i < is_replayed.size(); ++i) {
      RunForward(forward_.instructions[i], !is_replayed[i]);
    }
    for (const auto& [name, value] : graph_.outputs()) Read(slots_[value]);
    turn_ = now();
    for (const auto& instruction : backward_.instructions) {
      std::visit([&](const auto& step) { RunBackward(step); }, instruction);
    }
    Update();
    Sum();
    return std::move(estimate_);
  }

 private:
  enum Kind { kActivation, kBuffer, kGradient };
  // Memory held over the moments from `first` to `last`.
  struct Storage {
    Kind kind;
    double bytes;
    int first, last;
    int successor = kNone;  // What a regather puts in its place.
  };

  int now() const { return static_cast<int>(moments_.size()) - 1; }
  const TensorType& TypeOf(int value) const { return graph_.values()[value].type; }

  int Allocate(Kind kind, double bytes) {
    storages_.push_back({kind, bytes, now(), now()});
    return static_cast<int>(storages_.size()) - 1;
  }
  void Read(int storage) {
    if (storage == kNone) return;
    const int successor = storages_[storage].successor;
    storages_[successor == kNone ? storage : successor].last = now();
  }

  void AddSources() {
    moments_.push_back(kNone);
    Memory& memory = estimate_.memory;
    for (int id = 0; id < std::ssize(graph_.values()); ++id) {
      const Value& value = graph_.values()[id];
      if (value.kind == ValueKind::kResult) continue;
      const double bytes = costs_.Bytes(value.type, plan_.layouts[id]);
      if (value.kind != ValueKind::kParameter) {
        lasting_.push_back(Allocate(kActivation, bytes));
        continue;
      }
      const double optimizer =
          flow_.has_gradient(id) ? costs_.OptimizerBytes(value.type, plan_.layouts[id]) : 0;
      const double gradient = flow_.has_gradient(id) ? bytes : 0;
      memory.parameters += bytes;
      memory.gradients += gradient;
      memory.optimizer += optimizer;
      if (flow_.has_gradient(id)) {
        largest_update_ =
            std::max(largest_update_, costs_.UpdateBytes(value.type, plan_.layouts[id]));
      }
      if (!flow_.uses(id).empty()) {
        estimate_.nodes[flow_.uses(id)[0].node].state += bytes + gradient + optimizer;
      }
    }
  }

  // A collective packs what it sends, and receives into a buffer that is then unpacked. The members
  // of a bucket are all held together; `bucket` has the storage that stands for their buffers.
  int Move(int node, int value, const Layout& from, const Layout& to, int source, Kind kind,
           int* bucket) {
    const std::vector<ReshardStep> steps = ReshardSteps(TypeOf(value), from, to, costs_.mesh());
    estimate_.nodes[node].seconds += costs_.Move(TypeOf(value), steps);
    Read(source);
    if (std::ranges::all_of(
            steps, [](const ReshardStep& step) { return step.kind == StepKind::kSlice; })) {
      return source;
    }
    double buffers = 0;
    for (const ReshardStep& step : steps) {
      if (!IsCollective(step.kind)) continue;
      const bool unpacks = step.kind == StepKind::kAllGather || step.kind == StepKind::kAllToAll;
      const double sent =
          step.kind == StepKind::kAllReduce ? 0 : costs_.Bytes(TypeOf(value), step.from);
      buffers = std::max(buffers, sent + unpacks * costs_.Bytes(TypeOf(value), step.to));
    }
    if (!bucket || *bucket == kNone) {
      const int storage = Allocate(kBuffer, buffers);
      if (bucket) *bucket = storage;
    } else {
      storages_[*bucket].bytes += buffers;
    }
    return Allocate(kind, costs_.Bytes(TypeOf(value), to));
  }

  int Gather(int node, int value, int from_slot, int to_slot, int bucket_id) {
    int* bucket = bucket_id == kNoBucket
                      ? nullptr
                      : &gather_buckets_.try_emplace(bucket_id, kNone).first->second;
    const Kind kind = graph_.values()[value].kind == ValueKind::kParameter ? kBuffer : kActivation;
    const int storage = Move(node, value, forward_.slot_layouts[from_slot],
                             forward_.slot_layouts[to_slot], slots_[from_slot], kind, bucket);
    if (bucket) storages_[storage].first = storages_[*bucket].first;
    return storage;
  }

  void RunForward(const Program::Instruction& instruction, bool records) {
    const int id = NodeOf(instruction);
    moments_.push_back(id);
    if (const auto* move = std::get_if<Program::Move>(&instruction)) {
      slots_[move->to_slot] = Gather(id, move->value, move->from_slot, move->to_slot, move->bucket);
      return;
    }
    const auto& run = std::get<Program::Run>(instruction);
    const Signature& sig = graph_.nodes()[id].op->sig;
    estimate_.nodes[id].seconds += costs_.Forward(graph_, flow_, id, plan_.strategies[id]);
    for (int i = 0; i < run.input_slots.size(); ++i) {
      Read(slots_[run.input_slots[i]]);
      if (records && flow_.saves_input(id, i)) saved_[id].push_back(slots_[run.input_slots[i]]);
    }
    for (int i = 0; i < run.output_slots.size(); ++i) {
      const int slot = run.output_slots[i];
      slots_[slot] = flow_.is_view(id)
                         ? slots_[run.input_slots[0]]
                         : Allocate(kActivation,
                                    costs_.Bytes(sig.outputs[i].type, forward_.slot_layouts[slot]));
      if (records && flow_.saves_output(id)) saved_[id].push_back(slots_[slot]);
    }
    const int copy = Allocate(kActivation, costs_.SavedCopyBytes(sig, plan_.strategies[id]));
    if (records && flow_.is_differentiated(id)) saved_[id].push_back(copy);
  }

  void RunBackward(const BackwardProgram::Replay& replay) {
    const std::map<int, int> regathers = std::exchange(gather_buckets_, {});
    for (int index : replay.instructions) RunForward(forward_.instructions[index], true);
    gather_buckets_ = regathers;
  }

  void RunBackward(const BackwardProgram::Regather& again) {
    moments_.push_back(again.node);
    // Its buckets are numbered apart from the forward pass's.
    const int storage = Gather(again.node, again.value, again.value, again.slot,
                               again.bucket == kNoBucket ? kNoBucket : -2 - again.bucket);
    storages_[slots_[again.slot]].successor = storage;
  }

  void AddTerm(int slot, int term) {
    int& sum = gradient_slots_[slot];
    Read(sum);
    sum = sum == kNone || term == kNone ? term
                                        : Allocate(storages_[term].kind, storages_[term].bytes);
  }

  void RunBackward(const BackwardProgram::Move& move) {
    moments_.push_back(move.node);
    const int source = gradient_slots_[move.from_slot];
    int* bucket = move.bucket == kNoBucket
                      ? nullptr
                      : &reduction_buckets_.try_emplace(move.bucket, kNone).first->second;
    AddTerm(move.to_slot, Move(move.node, move.value, backward_.slot_layouts[move.from_slot],
                               backward_.slot_layouts[move.to_slot], source, kBuffer, bucket));
    if (!bucket) return;
    storages_[*bucket].first = storages_[*bucket].last = now();
    SmallVector<int, 4>& waiting = waiting_[move.bucket];
    waiting.push_back(source);
    for (int member : waiting) Read(member);
  }

  void RunBackward(const BackwardProgram::Run& run) {
    const int id = run.node;
    moments_.push_back(id);
    const Node& node = graph_.nodes()[id];
    estimate_.nodes[id].seconds += costs_.Backward(graph_, flow_, id, plan_.strategies[id]);
    for (int storage : saved_[id]) Read(storage);
    for (int slot : run.output_slots) Read(slot == kNone ? kNone : gradient_slots_[slot]);
    if (node.op->sig.cost.needs_scratch) {
      Allocate(kActivation, costs_.SavedCopyBytes(node.op->sig, plan_.strategies[id]));
    }
    for (int i = 0; i < run.input_slots.size(); ++i) {
      const int slot = run.input_slots[i];
      if (slot == kNone) continue;
      const double bytes = costs_.Bytes(TypeOf(node.inputs[i]), backward_.slot_layouts[slot]);
      const int given = run.output_slots[0] == kNone ? kNone : gradient_slots_[run.output_slots[0]];
      const bool is_relabelled =
          flow_.is_view(id) && given != kNone && storages_[given].bytes == bytes;
      const bool is_parameter = graph_.values()[node.inputs[i]].kind == ValueKind::kParameter;
      AddTerm(slot, is_relabelled ? given : Allocate(is_parameter ? kBuffer : kActivation, bytes));
    }
  }

  void Update() {
    moments_.push_back(kNone);
    Allocate(kBuffer, largest_update_);
    for (int storage : lasting_) Read(storage);
    for (const auto& [value, slot] : backward_.gradients) {
      Read(gradient_slots_[slot]);
      if (graph_.values()[value].kind == ValueKind::kParameter && gradient_slots_[slot] != kNone) {
        storages_[gradient_slots_[slot]].kind = kGradient;
      }
    }
  }

  void Sum() {
    std::vector<std::array<double, 3>> changes(moments_.size() + 1);
    for (const Storage& storage : storages_) {
      changes[storage.first][storage.kind] += storage.bytes;
      changes[storage.last + 1][storage.kind] -= storage.bytes;
      const int maker = moments_[storage.first];
      if (maker != kNone && storage.first <= turn_ && storage.last > turn_) {
        estimate_.nodes[maker].saved += storage.bytes;
      }
    }
    Memory& memory = estimate_.memory;
    std::array<double, 3> held = {};
    double most = memory.gradients;
    for (size_t moment = 0; moment < moments_.size(); ++moment) {
      for (int kind = 0; kind < 3; ++kind) held[kind] += changes[moment][kind];
      const double total = held[kActivation] + held[kBuffer] + held[kGradient];
      double& peak = moments_[moment] == kNone ? estimate_.update_peak
                                               : estimate_.nodes[moments_[moment]].peak;
      peak = std::max(peak, memory.parameters + memory.optimizer + total);
      if (total <= most) continue;
      most = total;
      memory.buffers = std::min(held[kBuffer], total - memory.gradients);
      memory.activations = total - memory.gradients - memory.buffers;
    }
    for (const Estimate::OfNode& node : estimate_.nodes) estimate_.seconds += node.seconds;
  }

  const Plan& plan_;
  const Graph& graph_;
  const Dataflow& flow_;
  const Program& forward_;
  const BackwardProgram& backward_;
  CostModel& costs_;
  Estimate estimate_;
  std::vector<int> moments_;  // The node at work in each.
  int turn_ = 0;              // The last moment of the forward pass.
  std::vector<Storage> storages_;
  std::vector<int> slots_, gradient_slots_;  // The storage behind each. Sources have none.
  std::vector<SmallVector<int, 4>> saved_;   // By node.
  std::vector<int> lasting_;
  std::map<int, int> gather_buckets_, reduction_buckets_;
  std::map<int, SmallVector<int, 4>> waiting_;
  double largest_update_ = 0;
};

}  // namespace

Estimate EstimatePlan(const ScheduledPlan& scheduled, CostModel& costs) {
  return Walk(scheduled, costs).Run();
}

void CheckSizesAreKnown(const Graph& graph) {
  for (const Value& value : graph.values()) {
    const bool is_placeholder =
        value.node >= 0 && std::ranges::any_of(graph.nodes()[value.node].op->sig.outputs,
                                               &OperandInfo::is_placeholder);
    if (!is_placeholder &&
        (value.type.dtype == DType::kUnknown || value.type.shape.contains(kUnknownSize))) {
      Fail("costs need every size and dtype, but ", Quote(value.name), " is ", value.type,
           ". Trace or capture with the real ones.");
    }
  }
}

}  // namespace spmd
