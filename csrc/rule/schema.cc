#include "rule/schema.h"

#include <charconv>

#include "base/scanner.h"

namespace spmd {
namespace {

struct TypeName {
  std::string_view text, description;
};

// Indexed by ParamType.
constexpr TypeName kTypeNames[] = {
    {"Tensor", "a tensor (a DistTensorSpec)"},
    {"Tensor[]", "a list of tensors (DistTensorSpecs)"},
    {"Operand", "a tensor (a DistTensorSpec) or a number"},
    {"bool", "a bool"},
    {"int", "an int"},
    {"float", "a float"},
    {"Scalar", "a number"},
    {"str", "a str"},
    {"dtype", "a dtype"},
    {"int[]", "a list of ints"},
    {"float[]", "a list of floats"},
    {"any", "a number, a str, a dtype, a list of numbers or None"},
};

Attr ReadDefault(Scanner& in) {
  if (in.Take("[")) {
    Ints values;
    in.ReadList("]", [&] { values.push_back(in.TakeInteger().value()); });
    return values;
  }
  if (const std::optional<int64_t> whole = in.TakeInteger()) {
    if (in.Take("e")) return std::stod(Cat(*whole, "e", in.TakeInteger().value()));
    return *whole;
  }
  const std::string_view word = in.TakeWord();
  if (word == "None") return {};
  if (word == "True" || word == "False") return word == "True";
  return std::string(word);
}

Param ReadParam(Scanner& in) {
  Param param;
  std::string type(in.TakeWord());
  param.takes_none = in.Take("?");
  if (in.Take("[]")) type += "[]";
  param.takes_none |= in.Take("?");
  const auto known = std::ranges::find(kTypeNames, type, &TypeName::text);
  if (known == std::end(kTypeNames)) in.FailExpected("a known type before the name");
  param.type = ParamType(known - kTypeNames);

  do {
    param.names.emplace_back(in.TakeWord());
  } while (in.Take("|"));
  if (param.names[0] == "self" || param.names[0] == "input") {
    param.names.insert(param.names.begin(), "x");
  }

  if (in.Take("=")) {
    param.default_value = ReadDefault(in);
    if (!Coerce(*param.default_value, param)) in.FailExpected("a default of the right type");
  } else if (param.takes_none && param.type != ParamType::kTensorList) {
    param.default_value = Attr();
  }
  return param;
}

std::string FormatFloat(double value) {
  char digits[32];
  std::string text(digits, std::to_chars(digits, std::end(digits), value).ptr);
  return text.find_first_of(".en") == text.npos ? text + ".0" : text;
}

struct AttrFormatter {
  std::string operator()(std::monostate) { return "None"; }
  std::string operator()(bool value) { return value ? "True" : "False"; }
  std::string operator()(double value) { return FormatFloat(value); }
  std::string operator()(Complex z) {
    return Cat("complex(", FormatFloat(z.real), ", ", FormatFloat(z.imag), ")");
  }
  std::string operator()(const std::string& text) { return Quote(text); }
  std::string operator()(const Floats& values) {
    SmallVector<std::string, 4> texts;
    for (double value : values) texts.push_back(FormatFloat(value));
    return Cat(texts);
  }
  std::string operator()(const auto& value) { return Cat(value); }
};

template <class... Types>
bool Holds(const Attr& value) {
  return (std::holds_alternative<Types>(value) || ...);
}

}  // namespace

std::string FormatAttr(const Attr& value) { return std::visit(AttrFormatter(), value); }

Schema Schema::Parse(std::string_view text) {
  Scanner in(text, "a list of parameters");
  Schema schema;
  while (!in.AtEnd()) {
    schema.Add(ReadParam(in));
    if (!in.AtEnd()) in.Expect(",");
  }
  return schema;
}

void Schema::Add(Param param) {
  keys_.push_back(ParamName(param.names[0]).key);
  params.push_back(std::move(param));
}

void AppendTo(std::string& out, const Schema& schema) {
  std::vector<std::string> texts;
  for (const Param& param : schema.params) {
    texts.push_back(Cat(param.shown_name(), param.type == ParamType::kTensorList ? "[]" : "",
                        param.default_value ? Cat("=", FormatAttr(*param.default_value)) : ""));
  }
  out += Cat("(", Join(texts), ")");
}

std::string_view NameOf(ParamType type) { return kTypeNames[static_cast<int>(type)].text; }

bool Coerce(Attr& value, const Param& param) {
  using enum ParamType;
  if (param.type == kAny) return true;
  if (Holds<std::monostate>(value)) return param.takes_none && param.type != kTensorList;
  const int64_t* whole = std::get_if<int64_t>(&value);
  switch (param.type) {
    case kBool:
      return Holds<bool>(value);
    case kInt:
      return whole;
    case kFloat:
      if (whole) value = static_cast<double>(*whole);
      return Holds<double>(value);
    case kScalar:
    case kOperand:
      return Holds<bool, int64_t, double, Complex>(value);
    case kStr:
      return Holds<std::string>(value);
    case kDType:
      if (Holds<std::string>(value)) value = ParseDType(std::get<std::string>(value));
      return Holds<DType>(value);
    case kInts:
      if (whole) value = Ints{*whole};
      return Holds<Ints>(value);
    case kFloats:
      if (const Ints* ints = std::get_if<Ints>(&value)) value = Floats(ints->begin(), ints->end());
      return Holds<Floats>(value);
    default:
      return false;
  }
}

std::string DescribeType(const Param& param) {
  return Cat(kTypeNames[static_cast<int>(param.type)].description,
             param.takes_none ? " or None" : "");
}

}  // namespace spmd
