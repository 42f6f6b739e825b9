#include "layout/step.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "layout/geometry.h"

namespace spmd {
namespace {

constexpr int64_t kAssumedSize = 1024;
constexpr int kAssumedItemSize = 4;

int64_t DivideDown(int64_t a, int64_t b) { return a / b; }
double DivideDown(double a, int64_t b) { return std::floor(a / static_cast<double>(b)); }

int64_t AssumedSize(const TensorType& type, int dim) {
  return type.shape[dim] < 0 ? kAssumedSize : type.shape[dim];
}

int AssumedItemSize(const TensorType& type) {
  return type.dtype == DType::kUnknown ? kAssumedItemSize : ItemSize(type.dtype);
}

template <class Number>
Number LargestShardBytes(const TensorType& type, const Layout& layout, const Mesh& mesh) {
  Number bytes = AssumedItemSize(type);
  const Cut* cut = layout.cuts.begin();
  for (int dim = 0; dim < type.rank(); ++dim) {
    int64_t size = AssumedSize(type, dim);
    for (; cut != layout.cuts.end() && cut->dim == dim; ++cut) {
      size = CeilDiv(size, mesh.size(cut->axis));
    }
    bytes *= static_cast<Number>(size);
  }
  return bytes;
}

// All but one of n equal parts.
template <class Number>
Number AllButOwn(Number bytes, int64_t ranks) {
  return bytes - DivideDown(bytes, ranks);
}

// In an all-to-all nothing is padded: a rank sends what it holds, less the piece that it keeps.
template <class Number>
class AllToAll {
 public:
  AllToAll(AxisSet axes, const Layout& from, const Layout& to, const TensorType& type,
           const Mesh& mesh)
      : axes_(axes), from_(from), to_(to), type_(type), mesh_(mesh) {}

  Number MostSent() const {
    if (AreEven(from_) && AreEven(to_)) {
      return AllButOwn(LargestShardBytes<Number>(type_, from_, mesh_), mesh_.size(axes_));
    }
    return MostSent(0, Coords(mesh_.ndim(), 0));
  }

 private:
  bool AreEven(const Layout& layout) const {
    return std::ranges::all_of(layout.cuts, [&](const Cut& cut) {
      return !axes_.contains(cut.axis) || IsEven({&cut, 1}, AssumedSize(type_, cut.dim), mesh_);
    });
  }

  // Of ranks that hold equally much, the last keeps least. So each cut, from `index` on, has two
  // to try: the last with a full chunk, and the one with the remainder.
  Number MostSent(int index, Coords coords) const {
    if (index == from_.cuts.size()) return SentBy(coords);
    const Cut& cut = from_.cuts[index];
    if (!axes_.contains(cut.axis)) return MostSent(index + 1, coords);
    const std::span<const Cut> outer(from_.CutsOf(cut.dim).data(), &cut);
    const int64_t size = LocalSize(AssumedSize(type_, cut.dim), outer, mesh_, coords);
    if (size == 0) return 0;
    const int64_t chunk = CeilDiv(size, mesh_.size(cut.axis));
    coords[cut.axis] = size / chunk - 1;
    const Number most = MostSent(index + 1, coords);
    ++coords[cut.axis];
    return size % chunk == 0 ? most : std::max(most, MostSent(index + 1, coords));
  }

  Number SentBy(const Coords& coords) const {
    Number held = AssumedItemSize(type_), kept = held;
    for (int dim = 0; dim < type_.rank(); ++dim) {
      int64_t size = LocalSize(AssumedSize(type_, dim), from_.CutsOf(dim), mesh_, coords);
      held *= static_cast<Number>(size);
      for (const Cut& cut : to_.CutsOf(dim)) {
        if (axes_.contains(cut.axis)) size = LocalSize(size, {&cut, 1}, mesh_, coords);
      }
      kept *= static_cast<Number>(size);
    }
    return held - kept;
  }

  const AxisSet axes_;
  const Layout &from_, &to_;
  const TensorType& type_;
  const Mesh& mesh_;
};

template <class Number>
Number Sent(StepKind kind, AxisSet axes, const Layout& from, const Layout& to,
            const TensorType& type, const Mesh& mesh) {
  const auto shard = [&](const Layout& layout) {
    return LargestShardBytes<Number>(type, layout, mesh);
  };
  switch (kind) {
    case StepKind::kAllReduce:
      return AllButOwn(2 * shard(from), mesh.size(axes));
    case StepKind::kAllGather:
      return shard(from) * static_cast<Number>(mesh.size(axes) - 1);
    case StepKind::kReduceScatter:
      return shard(to) * static_cast<Number>(mesh.size(axes) - 1);
    case StepKind::kAllToAll:
      return AllToAll<Number>(axes, from, to, type, mesh).MostSent();
    case StepKind::kPermute:
      return shard(from);
    default:
      return 0;
  }
}

}  // namespace

std::string_view NameOf(StepKind kind) {
  constexpr std::string_view kNames[] = {"slice",          "to_partial", "all_reduce", "all_gather",
                                         "reduce_scatter", "all_to_all", "permute"};
  return kNames[static_cast<int>(kind)];
}

std::optional<int64_t> BytesSent(const ReshardStep& step, const TensorType& type,
                                 const Mesh& mesh) {
  if (type.dtype == DType::kUnknown || type.shape.contains(kUnknownSize)) return std::nullopt;
  // With its padding, the count can exceed the size of any tensor.
  constexpr int64_t kMostBytes = std::numeric_limits<int64_t>::max();
  if (EstimateBytes(step.kind, step.axes, step.from, step.to, type, mesh) >=
      static_cast<double>(kMostBytes)) {
    return kMostBytes;
  }
  return Sent<int64_t>(step.kind, step.axes, step.from, step.to, type, mesh);
}

double EstimateBytes(StepKind kind, AxisSet axes, const Layout& from, const Layout& to,
                     const TensorType& type, const Mesh& mesh) {
  return Sent<double>(kind, axes, from, to, type, mesh);
}

double EstimateAllReduceBytes(AxisSet axes, const Layout& layout, const TensorType& type,
                              const Mesh& mesh) {
  return Sent<double>(StepKind::kAllReduce, axes, layout, layout, type, mesh);
}

double EstimateShardBytes(const TensorType& type, const Layout& layout, const Mesh& mesh) {
  return LargestShardBytes<double>(type, layout, mesh);
}

}  // namespace spmd
