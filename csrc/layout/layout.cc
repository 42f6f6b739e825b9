#include "layout/layout.h"

#include "base/hash.h"

namespace spmd {
namespace {

constexpr std::string_view kReduceOpNames[] = {"sum", "max", "min", "prod"};

}  // namespace

ReduceOp ParseReduceOp(std::string_view name) {
  for (const std::string_view& known : kReduceOpNames) {
    if (name == known) return ReduceOp(&known - kReduceOpNames);
  }
  const bool is_mean = name == "avg" || name == "mean";
  Fail("unknown reduction ", Quote(name), ". Use one of ", Join(kReduceOpNames), ".",
       is_mean ? " A mean is a sum divided by the global count." : "");
}

std::string_view NameOf(ReduceOp op) { return kReduceOpNames[static_cast<int>(op)]; }

void Layout::Insert(Cut cut, const Mesh& mesh) {
  // An axis of size 1 has as many blocks as the cut that follows it.
  const auto comes_before = [&](const Cut& other) {
    if (other.dim != cut.dim) return other.dim < cut.dim;
    return other.blocks < cut.blocks || (other.blocks == cut.blocks && mesh.size(other.axis) == 1);
  };
  int index = 0;
  while (index < cuts.size() && comes_before(cuts[index])) ++index;
  cuts.insert(index, cut);
}

void Layout::Uncut(AxisSet axes, const Mesh& mesh) {
  int dim = -1;
  for (const Cut& cut : cuts) {
    if (cut.dim == dim) axes.add(cut.axis);
    if (axes.contains(cut.axis) && mesh.size(cut.axis) > 1) dim = cut.dim;
  }
  Erase(axes);
}

uint64_t HashOf(const Layout& layout) {
  Hasher hasher;
  hasher.Add(uint64_t{layout.partial.bits()} << 8 | static_cast<uint64_t>(layout.op));
  for (const Cut& cut : layout.cuts) {
    hasher.Add(cut.dim << 8 | cut.axis);
    hasher.Add(cut.blocks);
  }
  return hasher.digest();
}

bool IsContiguous(std::span<const Cut> cuts, const Mesh& mesh) {
  int64_t pieces = 1;
  for (const Cut& cut : cuts) {
    if (cut.blocks != pieces) return false;
    pieces *= mesh.size(cut.axis);
  }
  return true;
}

bool Fits(std::span<const Cut> cuts, int64_t size, const Mesh& mesh) {
  int64_t pieces = 1;
  bool contiguous = true;
  for (const Cut& cut : cuts) {
    if (cut.blocks != pieces) {
      if (cut.blocks % pieces != 0) return false;
      contiguous = false;
    }
    if (__builtin_mul_overflow(cut.blocks, mesh.size(cut.axis), &pieces)) return false;
  }
  return contiguous || (size > 0 ? size % pieces == 0 : pieces <= kMaxElements);
}

void CheckLayout(const Layout& layout, const Shape& shape, const Mesh& mesh) {
  if (layout.rank != shape.size()) {
    Fail("the layout (dims_mapping) has length ", layout.rank, ", but shape ", shape, " has rank ",
         shape.size(), ". Give one entry for each dim.");
  }
  for (int axis : layout.used_axes() - mesh.axes()) {
    Fail(layout.partial.contains(axis) ? "the partial dims name" : "dims_mapping names",
         " mesh dim ", axis, ", but mesh ", mesh, " has only ", Count(mesh.ndim(), "dim"),
         ", counted from 0.");
  }
  AxisSet seen;
  for (const Cut& cut : layout.cuts) {
    if (seen.contains(cut.axis)) {
      Fail("mesh axis ", Quote(mesh.name(cut.axis)), " is used twice; an axis cuts one dim, once.");
    }
    if (layout.partial.contains(cut.axis)) {
      Fail("mesh axis ", Quote(mesh.name(cut.axis)), " both cuts dim ", cut.dim,
           " and is partial; it can do only one.");
    }
    seen.add(cut.axis);
    if (cut.blocks > 1 && !Fits(layout.CutsOf(cut.dim), shape[cut.dim], mesh)) {
      Fail("a strided cut must divide its dim evenly, but dim ", cut.dim, " has size ",
           shape[cut.dim], " and the cut makes ", Pieces(layout.CutsOf(cut.dim), mesh), " pieces.");
    }
  }
}

AxisSet DifferingAxes(const Layout& a, const Layout& b) {
  AxisSet same = a.op == b.op ? a.partial & b.partial : AxisSet();
  AxisSet used = a.partial | b.used_axes();
  for (const Cut& cut : a.cuts) {
    used.add(cut.axis);
    for (const Cut& other : b.cuts) {
      if (cut == other) same.add(cut.axis);
    }
  }
  return used - same;
}

Layout Rebase(Layout layout, const Mesh* from, const Mesh* to) {
  const auto size = [](const Mesh* mesh, int axis) {
    return mesh && axis < mesh->ndim() ? mesh->size(axis) : 1;
  };
  int dim = -1;
  int64_t old_pieces = 1, new_pieces = 1;
  for (Cut& cut : layout.cuts) {
    if (std::exchange(dim, cut.dim) != cut.dim) old_pieces = new_pieces = 1;
    const int64_t stride = cut.blocks / old_pieces;
    old_pieces = cut.blocks * size(from, cut.axis);
    cut.blocks = MulSizes(new_pieces, stride);
    new_pieces = MulSizes(cut.blocks, size(to, cut.axis));
  }
  return layout;
}

}  // namespace spmd
