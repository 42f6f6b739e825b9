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

// `order` lists the present index of each item, in the order wanted.
template <class Item>
void Reorder(std::vector<Item>& items, std::span<const int> order) {
  std::vector<Item> reordered;
  reordered.reserve(items.size());
  for (int index : order) reordered.push_back(std::move(items[index]));
  items = std::move(reordered);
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
    Reorder(phase_, order);
    Reorder(spare_, order);
    last_order_ = std::move(order);
  }

  void UndoLastMoves() {
    std::vector<int> inverse(last_order_.size());
    for (int index = 0; index < std::ssize(inverse); ++index) inverse[last_order_[index]] = index;
    Reorder(phase_, inverse);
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
  std::vector<int> last_order_;
};

}  // namespace

// Prefetching has the first claim on spare memory.
void Overlap(const Plan& plan, Program& program, double most_bytes) {
  const MemoryProfile profile = ProfileMemory(plan, program);
  most_bytes = std::max(most_bytes, profile.Peak());
  Stretcher phases[] = {{plan, program, program.forward, profile.forward, most_bytes},
                        {plan, program, program.backward, profile.backward, most_bytes}};
  for (Opcode opcode : {Opcode::kStart, Opcode::kWait}) {
    for (Stretcher& phase : phases) phase.MoveAll(opcode);
  }
  // An early start holds just the bytes that its stretch set aside. But a late wait may add its
  // result to a gradient at a fuller moment, which a stretch cannot see.
  if (ProfileMemory(plan, program).Peak() > most_bytes) {
    for (Stretcher& phase : phases) phase.UndoLastMoves();
  }
}

}  // namespace spmd
