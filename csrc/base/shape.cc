#include "base/shape.h"

namespace spmd {

int64_t AddSizes(int64_t a, int64_t b) {
  if (a < 0 || b < 0) return kUnknownSize;
  if (a > kMaxElements - b) {
    Fail("the size ", a, " + ", b, " overflows: a tensor holds at most 2^57 elements.");
  }
  return a + b;
}

int64_t NumElements(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) count = MulSizes(count, size);
  return count;
}

bool ShapesAgree(const Shape& a, const Shape& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), SizesAgree);
}

void CheckShape(const Shape& shape) {
  if (shape.size() > kMaxRank) {
    Fail("a tensor's rank is at most ", kMaxRank, ", got ", shape.size(), ".");
  }
  int64_t count = 1;
  for (int64_t size : shape) {
    if (size < kUnknownSize) {
      Fail("shape ", shape, " has the negative size ", size,
           "; only -1, for an unknown size, is allowed.");
    }
    if (size > 0 && (__builtin_mul_overflow(count, size, &count) || count > kMaxElements)) {
      Fail("shape ", shape, " is too large and overflows: a tensor holds at most 2^57 elements.");
    }
  }
}

Shape Broadcast(const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape result = a.size() < b.size() ? b : a;
  int dim = result.size() - shorter.size();
  for (int64_t other : shorter) {
    int64_t& size = result[dim++];
    if (other == 1) continue;
    if (size != 1 && !SizesAgree(size, other)) {
      Fail("shapes ", a, " and ", b, " do not broadcast: sizes ", size, " and ", other,
           " differ, and neither is 1.");
    }
    if (size == 1 || size == kUnknownSize) size = other;
  }
  return result;
}

void AppendTo(std::string& out, const TensorType& type) {
  SmallVector<std::string, 6> sizes;
  for (int64_t size : type.shape) sizes.push_back(size < 0 ? "?" : Cat(size));
  out += Cat(type.dtype, sizes);
}

}  // namespace spmd
