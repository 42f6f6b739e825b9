// What Paddle's callers may be answered for an op, beyond what its signature says.
//
// They run a stock kernel on the shards. So by default they keep every cut except one of a stat or
// lookup factor, or one that calls for a sharded kernel. A policy lists the exceptions, and how
// conflicts are settled. Only `rule/precedence.h` reads it.
#pragma once

#include <string_view>

namespace spmd {

struct Op;

struct PaddlePolicy {
  enum Action {
    kKeep,     // Paddle's kernel can run the cut.
    kReshard,  // It cannot, so the operands are asked for without it.
    kRefuse,   // It cannot, and an input that has the cut is an error.
  };

  // What becomes of a cut of the factors with this name.
  struct Row {
    std::string_view factor;
    Action action = kKeep;
    bool (*when)(const Op&) = nullptr;  // If set, the row holds only for the calls that pass.
    int precedence = 0;                 // The higher wins a mesh axis that two factors claim.
    const char* reason = "";            // Why the cut is refused.
  };

  Row cuts[4] = {};  // For each factor, the first row that holds decides.
  // Of two axes that claim factors of equal precedence. Otherwise the first that is seen wins.
  bool larger_axis_wins = false;
  bool last_output_first = false;  // The order in which reverse inference sees the outputs.
  bool keeps_partial = false;      // Otherwise a partial input is reduced first.
};

inline constexpr PaddlePolicy kDefaultPaddlePolicy;

}  // namespace spmd
