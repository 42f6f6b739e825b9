// A layout as Paddle's callers build and read it: a mesh and a `dims_mapping`, set one at a time.
#pragma once

#include <vector>

#include "layout/layout.h"

namespace spmd {

// For each tensor dim, the mesh axes that cut it, outermost first.
using DimsMapping = std::vector<SmallVector<int, 2>>;

// `dims_mapping` holds at most one mesh axis for each dim, and `multi_dims_mapping` any number.
enum class MappingKind { kSingle, kMulti };
const char* NameOf(MappingKind kind);

// Its parts need not fit together until a rule reads it.
struct DistAttr {
  MeshPtr mesh;  // Null until set.
  Layout layout;

  // Keeps the order of the cuts, whatever the sizes of the new mesh's axes.
  void SetMesh(MeshPtr new_mesh);
  // Keeps any pending reduction. Fails if an axis is used twice.
  void SetMapping(const DimsMapping& mapping, MappingKind kind);
  // Fails if a mapping of this kind cannot show the layout.
  DimsMapping Mapping(MappingKind kind) const;
  // Fails if another reduction is pending along other axes.
  void AddPartial(AxisSet axes, ReduceOp op);

  friend bool operator==(const DistAttr&, const DistAttr&) = default;
};

}  // namespace spmd
