#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace spmd {

// clang-format off
enum class DType : uint8_t {
  kUnknown, kBool,
  kU8, kI8, kU16, kI16, kU32, kI32, kU64, kI64,
  kF8E4M3, kF8E5M2, kF16, kBF16, kF32, kF64,
  kC32, kC64, kC128,
};
// clang-format on

// Ordered as in type promotion: the result of mixing two classes is in the later one.
enum class DTypeClass : uint8_t { kUnknown, kBool, kInteger, kFloat, kComplex };

DType ParseDType(std::string_view name);  // Takes short and long names.
std::string_view ShortName(DType dtype);
std::string_view LongName(DType dtype);
int ItemSize(DType dtype);  // 0 if unknown.
DTypeClass ClassOf(DType dtype);

// Bool or integer. An unknown dtype is neither exact nor inexact, so it passes every check.
bool IsExact(DType dtype);
bool IsInexact(DType dtype);

// The dtype of an arithmetic result, by PyTorch's promotion rules.
DType Promote(DType a, DType b);
DType RealPart(DType dtype);
DType ComplexOf(DType dtype);

inline void AppendTo(std::string& out, DType dtype) { out += ShortName(dtype); }

}  // namespace spmd
