#include "program/passes.h"

namespace spmd {
namespace {

class Splitter {
 public:
  Splitter(const Plan& plan, Program& program) : plan_(plan), program_(program) {}

  void Split(Instructions& phase) {
    split_.reserve(2 * phase.size());
    for (Instruction& instruction : phase) {
      if (instruction.opcode == Opcode::kReshard) {
        AddSteps(std::move(instruction));
      } else {
        split_.push_back(std::move(instruction));
      }
    }
    phase = std::exchange(split_, {});
  }

 private:
  // Each tensor takes all but its last step alone, through slots of their own. A reshard that has
  // no steps, as along an axis of size 1, is a slice that keeps everything.
  void AddSteps(Instruction last) {
    for (int i = 0; i < last.reads.size(); ++i) {
      const std::vector<ReshardStep> steps =
          StepsBetween(plan_, program_, last.reads[i], last.writes[i]);
      for (const ReshardStep& step : steps) {
        last.step = step.kind;
        last.axes = step.axes;
        if (&step == &steps.back()) break;
        const Slot& source = program_.slots[last.reads[i]];
        const int between = program_.AddSlot({source.value, step.to, source.is_gradient});
        Instruction early = last;
        early.nodes = {last.nodes[i]};
        early.reads = {std::exchange(last.reads[i], between)};
        early.writes = {between};
        AddStep(std::move(early));
      }
    }
    AddStep(std::move(last));
  }

  void AddStep(Instruction step) {
    if (IsCollective(step.step)) {
      step.collective = collective_count_++;
      step.opcode = Opcode::kStart;
      split_.push_back(step);
      step.opcode = Opcode::kWait;
    }
    split_.push_back(std::move(step));
  }

  const Plan& plan_;
  Program& program_;
  Instructions split_;
  int collective_count_ = 0;
};

}  // namespace

void SplitReshards(const Plan& plan, Program& program) {
  Splitter splitter(plan, program);
  splitter.Split(program.forward);
  splitter.Split(program.backward);
}

}  // namespace spmd
