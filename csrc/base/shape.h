#pragma once

#include <cstdint>

#include "base/dtype.h"
#include "base/error.h"
#include "base/small_vector.h"

namespace spmd {

using Ints = SmallVector<int64_t, 6>;
using Shape = Ints;

inline constexpr int64_t kUnknownSize = -1;
inline constexpr int kMaxRank = 64;
// At 16 bytes an element, twice a tensor's bytes (an all-reduce) still fit in 64 bits.
inline constexpr int64_t kMaxElements = int64_t{1} << 57;

// Arithmetic on sizes: an unknown operand gives an unknown result, and overflow is an error.
inline int64_t MulSizes(int64_t a, int64_t b) {
  if (a == 0 || b == 0) return 0;
  if (a < 0 || b < 0) return kUnknownSize;
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxElements) {
    Fail("the size ", a, " x ", b, " overflows: a tensor holds at most 2^57 elements.");
  }
  return product;
}
int64_t AddSizes(int64_t a, int64_t b);
int64_t NumElements(const Shape& shape);

inline int64_t CeilDiv(int64_t a, int64_t b) { return a / b + (a % b != 0); }

// Whether two sizes can be the same one.
inline bool SizesAgree(int64_t a, int64_t b) { return a == b || a < 0 || b < 0; }
bool ShapesAgree(const Shape& a, const Shape& b);

// Fails on a negative size other than -1, too high a rank or too many elements.
void CheckShape(const Shape& shape);

// NumPy's broadcasting. An unknown size is taken to match the other operand's, not to be 1.
Shape Broadcast(const Shape& a, const Shape& b);

struct TensorType {
  Shape shape;
  DType dtype = DType::kUnknown;

  int rank() const { return shape.size(); }
  friend bool operator==(const TensorType&, const TensorType&) = default;
};

// "f32[8, ?]".
void AppendTo(std::string& out, const TensorType& type);

}  // namespace spmd
