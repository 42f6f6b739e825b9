#include "layout/text.h"

#include "base/scanner.h"

namespace spmd {
namespace {

class LayoutReader {
 public:
  LayoutReader(Scanner& in, const Mesh& mesh) : in_(in), mesh_(mesh) {}

  // Reads one dim's cuts, or the mark of a whole dim.
  void ReadDim() {
    if (in_.Take("(")) {
      ReadCutList();
    } else if (!in_.Take("-")) {
      const std::string_view word = in_.TakeWord();
      if (word != "_" && word != "None") layout_.cuts.push_back({layout_.rank, UseAxis(word)});
    }
    EndDim();
  }

  void EndDim() {
    if (++layout_.rank > kMaxRank) Fail("a tensor's rank is at most ", kMaxRank, ".");
  }

  Layout Finish() {
    if (in_.Take("{")) {
      const std::string_view name = in_.TakeWord();
      if (name.empty() || !in_.Take(":")) {
        in_.FailExpected("a reduction and its axes, as in {sum:tp},");
      }
      const ReduceOp op = ParseReduceOp(name);
      AxisSet axes;
      if (in_.Sees("}")) in_.FailExpected("a mesh axis");
      in_.ReadList("}", [&] { axes.add(UseAxis(in_.TakeWord(), /*as_partial=*/true)); });
      layout_.SetPartial(axes, op);
    }
    in_.ExpectEnd();
    return layout_;
  }

 private:
  void ReadCutList() {
    int64_t blocks = 1;
    bool ends_in_axis = true;
    in_.ReadList(")", [&] {
      const std::optional<int64_t> count = in_.TakeInteger();
      ends_in_axis = !count;
      if (count) {
        if (*count < 1) Fail("a strided cut needs 1 block or more, got ", *count, ".");
        blocks = MulSizes(blocks, *count);
      } else {
        const int axis = UseAxis(in_.TakeWord());
        layout_.cuts.push_back({layout_.rank, axis, blocks});
        blocks = MulSizes(blocks, mesh_.size(axis));
      }
    });
    if (!ends_in_axis) Fail("a number of blocks must come before a mesh axis, as in (3,tp).");
  }

  int UseAxis(std::string_view name, bool as_partial = false) {
    if (name.empty()) in_.FailExpected(Cat("an axis of mesh ", mesh_));
    const int axis = mesh_.AxisNamed(name);
    if (as_partial && layout_.Find(axis)) {
      Fail("mesh axis ", Quote(name), " both cuts a dim and is partial; it can do only one.");
    }
    if (used_.contains(axis)) {
      Fail("mesh axis ", Quote(name), " is used twice; a layout uses each axis once at most.");
    }
    used_.add(axis);
    return axis;
  }

  Scanner& in_;
  const Mesh& mesh_;
  Layout layout_;
  AxisSet used_;
};

bool HasAxis(const Mesh* mesh, int axis) { return mesh && axis < mesh->ndim(); }

std::string AxisName(const Mesh* mesh, int axis) {
  return HasAxis(mesh, axis) ? mesh->name(axis) : Cat("#", axis);
}

std::string Tuple(const std::vector<std::string>& items) {
  return items.size() == 1 ? items[0] : Cat("(", Join(items, ","), ")");
}

std::string FormatCuts(std::span<const Cut> cuts, const Mesh* mesh) {
  std::vector<std::string> items;
  int64_t pieces = 1;
  for (const Cut& cut : cuts) {
    if (cut.blocks != pieces) items.push_back(Cat(cut.blocks / pieces));
    items.push_back(AxisName(mesh, cut.axis));
    pieces = cut.blocks * (HasAxis(mesh, cut.axis) ? mesh->size(cut.axis) : 1);
  }
  return Tuple(items);
}

std::string FormatPartial(const Layout& layout, const Mesh* mesh) {
  std::vector<std::string> names;
  for (int axis : layout.partial) names.push_back(AxisName(mesh, axis));
  return names.empty() ? "" : Cat("{", layout.op, ":", Join(names, ","), "}");
}

}  // namespace

Spec ParseSpec(std::string_view text, const MeshPtr& mesh) {
  Scanner in(text, "a spec like \"f32[8@dp, 16]\"");
  TensorType type;
  if (!in.Take("?")) {
    const std::string_view dtype = in.TakeWord();
    if (dtype.empty()) in.FailExpected("a dtype");
    type.dtype = ParseDType(dtype);
  }
  LayoutReader reader(in, *mesh);
  in.Expect("[");
  in.ReadList("]", [&] {
    const std::optional<int64_t> size = in.Take("?") ? kUnknownSize : in.TakeInteger();
    if (!size) in.FailExpected("a size");
    type.shape.push_back(*size);
    in.Take("@") ? reader.ReadDim() : reader.EndDim();
  });
  Layout layout = reader.Finish();
  CheckShape(type.shape);
  CheckLayout(layout, type.shape, *mesh);
  return {std::move(type), std::move(layout), mesh};
}

Layout ParseLayout(std::string_view text, const Mesh& mesh) {
  Scanner in(text, "a layout like \"[dp, _]\"");
  LayoutReader reader(in, mesh);
  in.Expect("[");
  in.ReadList("]", [&] { reader.ReadDim(); });
  return reader.Finish();
}

std::string FormatLayout(const Layout& layout, const Mesh* mesh) {
  SmallVector<std::string, 6> dims;
  for (int dim = 0; dim < layout.rank; ++dim) {
    const std::span<const Cut> cuts = layout.CutsOf(dim);
    dims.push_back(cuts.empty() ? "_" : FormatCuts(cuts, mesh));
  }
  return Cat(dims, FormatPartial(layout, mesh));
}

std::string FormatSpec(const TensorType& type, const Layout& layout, const Mesh* mesh) {
  if (layout.rank != type.rank()) return Cat(type, " with layout ", FormatLayout(layout, mesh));
  SmallVector<std::string, 6> dims;
  for (int dim = 0; dim < type.rank(); ++dim) {
    const std::span<const Cut> cuts = layout.CutsOf(dim);
    dims.push_back(type.shape[dim] < 0 ? "?" : Cat(type.shape[dim]));
    if (!cuts.empty()) dims.back() += Cat("@", FormatCuts(cuts, mesh));
  }
  return Cat(type.dtype, dims, FormatPartial(layout, mesh));
}

std::string FormatAxes(AxisSet axes, const Mesh& mesh) { return Tuple(mesh.names(axes)); }

}  // namespace spmd
