#include "layout/dist_attr.h"

#include "layout/text.h"

namespace spmd {

const char* NameOf(MappingKind kind) {
  return kind == MappingKind::kMulti ? "multi_dims_mapping" : "dims_mapping";
}

void DistAttr::SetMesh(MeshPtr new_mesh) {
  layout = Rebase(layout, mesh.get(), new_mesh.get());
  mesh = std::move(new_mesh);
}

void DistAttr::SetMapping(const DimsMapping& mapping, MappingKind kind) {
  Layout mapped;
  for (const auto& axes : mapping) {
    for (int axis : axes) {
      if (mapped.Find(axis)) {
        Fail(NameOf(kind), " uses mesh dim ", axis,
             " twice; a mesh dim cuts one tensor dim at most.");
      }
      mapped.cuts.push_back({mapped.rank, axis});
    }
    ++mapped.rank;
  }
  mapped.SetPartial(layout.partial, layout.op);
  layout = Rebase(std::move(mapped), nullptr, mesh.get());
}

DimsMapping DistAttr::Mapping(MappingKind kind) const {
  // With every axis of size 1, only a stride leaves a cut more than one block.
  const Layout plain = Rebase(layout, mesh.get(), nullptr);
  DimsMapping mapping(plain.rank);
  for (int dim = 0; dim < plain.rank; ++dim) {
    bool is_strided = false;
    for (const Cut& cut : plain.CutsOf(dim)) {
      mapping[dim].push_back(cut.axis);
      is_strided |= cut.blocks != 1;
    }
    if (is_strided || (mapping[dim].size() > 1 && kind == MappingKind::kSingle)) {
      Fail(NameOf(kind), " cannot show the layout ", FormatLayout(layout, mesh.get()), ": dim ",
           dim,
           is_strided ? " has a strided cut. Read the spec's layout."
                      : " is cut over several mesh axes. Read multi_dims_mapping.");
    }
  }
  return mapping;
}

void DistAttr::AddPartial(AxisSet axes, ReduceOp op) {
  if (axes.empty()) return;
  if (!(layout.partial - axes).empty() && layout.op != op) {
    Fail("the tensor is already partial by ", layout.op, ", and cannot also be by ", op,
         ": the two do not commute.");
  }
  layout.SetPartial(layout.partial | axes, op);
}

}  // namespace spmd
