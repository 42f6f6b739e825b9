// What the spellings of attention share.
#pragma once

#include "ops/common.h"

namespace spmd {

// The head dim of the queries and of the keys and values. With fewer key heads, each serves a group
// of query heads: [kv_heads, group] against [kv_heads].
std::pair<Factor, Factor> Heads(SignatureBuilder& sig, int64_t heads, int64_t kv_heads,
                                FactorKind group_kind = kMap);

}  // namespace spmd
