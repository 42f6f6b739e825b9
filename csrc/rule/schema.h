#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/shape.h"

namespace spmd {

struct Complex {
  double real, imag;
  friend bool operator==(const Complex&, const Complex&) = default;
};

using Floats = std::vector<double>;

// An argument that is not a tensor. The default is None.
using Attr =
    std::variant<std::monostate, bool, int64_t, double, Complex, DType, std::string, Ints, Floats>;

// As Python would show it.
std::string FormatAttr(const Attr& value);

// clang-format off
enum class ParamType : uint8_t {
  kTensor, kTensorList, kOperand,  // An operand is a tensor or a number.
  kBool, kInt, kFloat, kScalar, kStr, kDType, kInts, kFloats, kAny,
};
// clang-format on

struct Param {
  // Rules read the first name, and messages show the last. Each serves as a keyword.
  std::vector<std::string> names;
  ParamType type = ParamType::kAny;
  bool takes_none = false;  // For a tensor list: its elements do.
  std::optional<Attr> default_value;

  const std::string& shown_name() const { return names.back(); }
  bool takes_tensors() const { return type <= ParamType::kOperand; }
};

// A parameter's name, with its first 8 letters packed into an integer so that a lookup compares
// integers. For a literal, the compiler does the packing.
struct ParamName {
  [[gnu::always_inline]] ParamName(const char* name) : ParamName(std::string_view(name)) {}
  ParamName(const std::string& name) : ParamName(std::string_view(name)) {}
  [[gnu::always_inline]] ParamName(std::string_view name) : text(name) {
    const auto letter = [&](size_t i) {
      return i < name.size() ? uint64_t{static_cast<uint8_t>(name[i])} << 8 * i : 0;
    };
    key = letter(0) | letter(1) | letter(2) | letter(3) | letter(4) | letter(5) | letter(6) |
          letter(7);
  }
  bool fits_key() const { return text.size() < sizeof(key); }

  std::string_view text;
  uint64_t key;
};

// An op's parameters, in the order that its callers pass them.
struct Schema {
  std::vector<Param> params;  // Append with `Add`, which also indexes the name.
  // Keywords that callers may pass, and that have no bearing on layout.
  std::span<const std::string_view> ignored_keywords;
  // Whether Paddle-style calls may pass a tensor of shape [] or [0] for an absent optional one.
  bool takes_empty_as_absent = true;
  bool is_custom = false;  // Registered from Python.
  // Whether attrs that it does not list pass, for a rule that depends on none.
  bool takes_any_attrs = false;

  // Reads "Tensor x, Tensor? bias, int[] dim|axis=[], bool keepdim=False". A type followed by `?`
  // takes None, which is then the default. Rules read ATen's `self` and `input` as `x`.
  static Schema Parse(std::string_view text);

  void Add(Param param);
  // The position of the parameter that rules know by this name, or -1.
  int Find(const ParamName& name) const {
    for (int i = 0; i < keys_.size(); ++i) {
      if (keys_[i] == name.key && (name.fits_key() || params[i].names[0] == name.text)) return i;
    }
    return -1;
  }

 private:
  SmallVector<uint64_t, 8> keys_;
};

// "(x, y, trans_x=False)".
void AppendTo(std::string& out, const Schema& schema);

// "Tensor", "int[]": the type as `Parse` reads it.
std::string_view NameOf(ParamType type);

// Converts `value` to the parameter's type if no meaning is lost, and says whether it could.
bool Coerce(Attr& value, const Param& param);

// "a bool", "a list of ints or None".
std::string DescribeType(const Param& param);

}  // namespace spmd
