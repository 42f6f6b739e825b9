#pragma once

#include <cstdint>
#include <span>

#include "layout/mesh.h"

namespace spmd {

enum class ReduceOp : uint8_t { kSum, kMax, kMin, kProd };

ReduceOp ParseReduceOp(std::string_view name);
std::string_view NameOf(ReduceOp op);
inline void AppendTo(std::string& out, ReduceOp op) { out += NameOf(op); }

// Dim `dim` is seen as `blocks` equal blocks, and each block is cut over mesh axis `axis`.
//
// With dp=2 and tp=4:   8@tp         tp has 1 block
//                       8@(dp,tp)    dp has 1 block, tp has 2: the halves that dp made
//                       24@(3,tp)    tp has 3 blocks, so each rank holds three runs (strided)
//
// Since `blocks` counts everything outside the cut, a cut means the same whichever other cuts are
// present, and moving it to a merged or split dim is one multiplication or division.
struct Cut {
  int32_t dim;
  int32_t axis;
  int64_t blocks = 1;

  friend bool operator==(const Cut&, const Cut&) = default;
};

// How a tensor lies on a mesh: each mesh axis cuts one dim, holds a pending reduction, or
// replicates. The form is canonical, so equal layouts compare equal.
struct Layout {
  SmallVector<Cut, 4> cuts;  // By dim, then outermost first.
  int32_t rank = 0;
  AxisSet partial;
  ReduceOp op = ReduceOp::kSum;  // kSum whenever `partial` is empty.

  static Layout Replicated(int rank) {
    Layout layout;
    layout.rank = rank;
    return layout;
  }

  std::span<const Cut> CutsOf(int dim) const {
    const Cut* first = cuts.begin();
    while (first != cuts.end() && first->dim < dim) ++first;
    const Cut* last = first;
    while (last != cuts.end() && last->dim == dim) ++last;
    return {first, last};
  }
  // The cut that `axis` makes, or null.
  const Cut* Find(int axis) const {
    for (const Cut& cut : cuts) {
      if (cut.axis == axis) return &cut;
    }
    return nullptr;
  }
  AxisSet cut_axes() const {
    AxisSet axes;
    for (const Cut& cut : cuts) axes.add(cut.axis);
    return axes;
  }
  AxisSet used_axes() const { return cut_axes() | partial; }

  void Insert(Cut cut, const Mesh& mesh);
  void SetPartial(AxisSet axes, ReduceOp reduce_op) {
    partial = axes;
    op = axes.empty() ? ReduceOp::kSum : reduce_op;
  }
  // Makes `axes` replicate.
  void Erase(AxisSet axes) {
    for (int i = cuts.size() - 1; i >= 0; --i) {
      if (axes.contains(cuts[i].axis)) cuts.erase(i);
    }
    SetPartial(partial - axes, op);
  }
  // The same, along with the cuts inside theirs, which would be left strided.
  void Uncut(AxisSet axes, const Mesh& mesh);

  friend bool operator==(const Layout&, const Layout&) = default;
};

uint64_t HashOf(const Layout& layout);

// The number of equal pieces that one dim's cuts need it to have.
inline int64_t Pieces(std::span<const Cut> cuts, const Mesh& mesh) {
  return cuts.empty() ? 1 : cuts.back().blocks * mesh.size(cuts.back().axis);
}

// Whether each rank holds one run of the dim.
bool IsContiguous(std::span<const Cut> cuts, const Mesh& mesh);

// Whether all ranks are known to hold equally much of the dim.
inline bool IsEven(std::span<const Cut> cuts, int64_t size, const Mesh& mesh) {
  const int64_t pieces = Pieces(cuts, mesh);
  return pieces == 1 || (size >= 0 && size % pieces == 0);
}

// Whether the cuts nest, and, if strided, divide the dim. Contiguous cuts fit any size.
bool Fits(std::span<const Cut> cuts, int64_t size, const Mesh& mesh);

// Fails, saying why, unless the layout suits the shape and the mesh.
void CheckLayout(const Layout& layout, const Shape& shape, const Mesh& mesh);

// The axes that the two layouts use differently.
AxisSet DifferingAxes(const Layout& a, const Layout& b);

// The same axis order and strides under other axis sizes. A missing mesh or axis counts as size 1.
Layout Rebase(Layout layout, const Mesh* from, const Mesh* to);

// A tensor's type and where its elements are.
struct Spec {
  TensorType type;
  Layout layout;
  MeshPtr mesh;

  friend bool operator==(const Spec&, const Spec&) = default;
};

}  // namespace spmd
