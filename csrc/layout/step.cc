#include "layout/step.h"

#include <cmath>

#include "layout/geometry.h"

namespace spmd {
namespace {

constexpr int64_t kAssumedSize = 1024;
constexpr int kAssumedItemSize = 4;

int64_t DivideUp(int64_t a, int64_t b) { return CeilDiv(a, b); }
double DivideUp(double a, int64_t b) { return std::ceil(a / static_cast<double>(b)); }
int64_t DivideDown(int64_t a, int64_t b) { return a / b; }
double DivideDown(double a, int64_t b) { return std::floor(a / static_cast<double>(b)); }

// The bytes of the largest shard, were it whole along `whole`.
template <class Number>
Number BufferBytes(const TensorType& type, const Layout& layout, AxisSet whole, const Mesh& mesh) {
  Number bytes = type.dtype == DType::kUnknown ? kAssumedItemSize : ItemSize(type.dtype);
  const Cut* cut = layout.cuts.begin();
  for (int dim = 0; dim < type.rank(); ++dim) {
    int64_t size = type.shape[dim] < 0 ? kAssumedSize : type.shape[dim];
    for (; cut != layout.cuts.end() && cut->dim == dim; ++cut) {
      if (!whole.contains(cut->axis)) size = CeilDiv(size, mesh.size(cut->axis));
    }
    bytes *= static_cast<Number>(size);
  }
  return bytes;
}

// What each of n ranks sends in one pass round a ring: (n - 1) / n of the buffer.
template <class Number>
Number RingPass(Number buffer, int64_t ranks) {
  return buffer - DivideDown(buffer, ranks);
}

template <class Number>
Number Sent(StepKind kind, AxisSet axes, const Layout& from, const TensorType& type,
            const Mesh& mesh) {
  if (!IsCollective(kind)) return 0;
  if (kind == StepKind::kPermute) return BufferBytes<Number>(type, from, {}, mesh);
  const Number buffer = BufferBytes<Number>(type, from, axes, mesh);
  const int64_t ranks = mesh.size(axes);
  if (kind == StepKind::kAllReduce) return RingPass(2 * buffer, ranks);
  if (kind == StepKind::kAllToAll) return DivideUp(RingPass(buffer, ranks), ranks);
  return RingPass(buffer, ranks);
}

}  // namespace

std::string_view NameOf(StepKind kind) {
  constexpr std::string_view kNames[] = {"slice",          "pad",        "all_reduce", "all_gather",
                                         "reduce_scatter", "all_to_all", "permute"};
  return kNames[static_cast<int>(kind)];
}

std::optional<int64_t> BytesSent(const Step& step, const TensorType& type, const Mesh& mesh) {
  if (type.dtype == DType::kUnknown || type.shape.contains(kUnknownSize)) return std::nullopt;
  return Sent<int64_t>(step.kind, step.axes, step.from, type, mesh);
}

double EstimateBytes(StepKind kind, AxisSet axes, const Layout& from, const TensorType& type,
                     const Mesh& mesh) {
  return Sent<double>(kind, axes, from, type, mesh);
}

double EstimateShardBytes(const TensorType& type, const Layout& layout, const Mesh& mesh) {
  return BufferBytes<double>(type, layout, {}, mesh);
}

}  // namespace spmd
