// Collectives fall into three streams: parameters, their gradients, and all else. Each collective
// is stretched over the compute between it and its neighbor in the stream, and no further. So while
// one layer runs, the next layer's gather and the last one's reduction are in flight.
//
//   before:  start A, wait A, compute a, start B, wait B, compute b
//   after:   start A, wait A, start B, compute a, wait B, compute b
#include <numeric>

#include "program/memory.h"
#include "program/passes.h"

namespace spmd {
namespace {

enum class Stream { kParameters, kParameterGradients, kActivations };

bool Intersect(const SlotIds& a, const SlotIds& b) {
  return std::ranges::any_of(a, [&](int slot) { return b.contains(slot); });
}

// Moves every start of one phase earlier, or every wait later.
class Stretcher {
 public:
  Stretcher(const Plan& plan, const Program& program, Instructions& phase,
            std::span<const HeldBytes> held, double most_bytes)
      : plan_(plan), program_(program), phase_(phase) {
    for (const HeldBytes& bytes : held) spare_.push_back(most_bytes - bytes.total());
  }

  void MoveAll(Opcode opcode) {
    const int direction = opcode == Opcode::kStart ? -1 : 1;
    // An instruction that moves comes to lie half a place beyond the last one that it passes.
    std::vector<double> places(phase_.size());
    for (int index = 0; index < std::ssize(phase_); ++index) {
      const int last = phase_[index].opcode == opcode ? Stretch(index, direction) : index;
      places[index] = last == index ? index : last + 0.5 * direction;
    }
    std::vector<int> order(phase_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int index) { return places[index]; });
    Instructions reordered;
    reordered.reserve(phase_.size());
    for (int index : order) reordered.push_back(std::move(phase_[index]));
    phase_ = std::move(reordered);
  }

 private:
  Stream StreamOf(const Instruction& collective) const {
    const Slot& slot = program_.slots[collective.reads[0]];
    if (!plan_.graph->values()[slot.value].is_parameter()) return Stream::kActivations;
    return slot.is_gradient ? Stream::kParameterGradients : Stream::kParameters;
  }

  bool IsWork(const Instruction& instruction) const {
    return (instruction.opcode == Opcode::kCompute || instruction.opcode == Opcode::kBackward) &&
           !plan_.flow->is_view(instruction.node());
  }

  // A start must follow what makes its inputs, and a wait must precede what reads its results.
  static bool DependsOn(const Instruction& moving, const Instruction& other) {
    return moving.opcode == Opcode::kStart ? Intersect(moving.reads, other.Definitions())
                                           : Intersect(moving.writes, other.Uses());
  }

  // The furthest compute that the instruction at `index` can pass, or `index` if there is none. The
  // collective's memory is set aside over that stretch.
  int Stretch(int index, int direction) {
    const Instruction& moving = phase_[index];
    const double bytes = InFlightBytes(plan_, program_, moving);
    int furthest = index;
    for (int next = index + direction; next >= 0 && next < std::ssize(phase_); next += direction) {
      const Instruction& other = phase_[next];
      const bool is_neighbor =
          furthest != index && other.collective != kNone && StreamOf(other) == StreamOf(moving);
      if (is_neighbor || DependsOn(moving, other) || spare_[next] < bytes) break;
      if (IsWork(other)) furthest = next;
    }
    for (int passed = furthest; passed != index; passed -= direction) spare_[passed] -= bytes;
    return furthest;
  }

  const Plan& plan_;
  const Program& program_;
  Instructions& phase_;
  std::vector<double> spare_;  // The bytes that are left while each instruction runs.
};

}  // namespace

// Prefetching has the first claim on spare memory.
void Overlap(const Plan& plan, Program& program, double most_bytes) {
  MemoryProfile profile = ProfileMemory(plan, program);
  most_bytes = std::max(most_bytes, profile.Peak());
  for (Opcode opcode : {Opcode::kStart, Opcode::kWait}) {
    Program moved = program;
    Stretcher(plan, moved, moved.forward, profile.forward, most_bytes).MoveAll(opcode);
    Stretcher(plan, moved, moved.backward, profile.backward, most_bytes).MoveAll(opcode);
    // A late wait may add its result to a gradient at a fuller moment, which a stretch cannot see.
    if (MemoryProfile after = ProfileMemory(plan, moved); after.Peak() <= most_bytes) {
      program = std::move(moved);
      profile = std::move(after);
    }
  }
}

}  // namespace spmd
