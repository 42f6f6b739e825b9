// Rules by name, as Paddle's callers use them.
#include "bindings/answer_cache.h"
#include "bindings/call.h"
#include "bindings/fast.h"
#include "ops/builtin.h"
#include "rule/precedence.h"

namespace spmd::python {
namespace {

// Follows the registry, so that a rule that is replaced later is replaced here too.
class PyRule {
 public:
  explicit PyRule(std::string_view name)
      : version_(DefaultRegistry().version()), rule_(DefaultRegistry().Get(name)) {}

  const RulePtr& rule() {
    if (version_ != DefaultRegistry().version()) *this = PyRule(std::string(rule_->name));
    return rule_;
  }

  uint64_t version() const { return version_; }

 private:
  uint64_t version_;
  RulePtr rule_;
};

using Handles = SmallVector<py::handle, 8>;

void AppendItems(Handles& out, py::handle list) {
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(list.ptr()); ++i) {
    out.push_back(PySequence_Fast_GET_ITEM(list.ptr(), i));
  }
}

bool HoldsSpecs(py::handle value) {
  if (!IsListOrTuple(value)) return As<PySpec>(value);
  return PySequence_Fast_GET_SIZE(value.ptr()) > 0 &&
         As<PySpec>(PySequence_Fast_GET_ITEM(value.ptr(), 0));
}

// `replicated` stands for any op, so it is told the outputs in both directions.
bool TakesOutputs(const Schema& schema) { return !schema.is_custom && schema.Find("outputs") >= 0; }

// Sorts the arguments of either call style into the op's own and the outputs:
//   (x, y, [out,] attr, attr)     ([x, y], [[out],] {"attr": value})
class PaddleCall : public SpecCall {
 public:
  PaddleCall(const Rule& rule, bool is_backward, const FastArguments& args)
      : schema_(rule.overloads[0].schema) {
    Handles& given = positional_;
    given.append(args.positional);
    py::handle attrs;
    if (!given.empty() && PyDict_Check(given.back().ptr())) {
      attrs = given.back();
      given.pop_back();
    }
    const bool is_variadic =
        !schema_.params.empty() && schema_.params[0].type == ParamType::kTensorList;
    if (given.size() == 1 + is_backward && IsListOrTuple(given[0]) && IsListOrTuple(given.back())) {
      if (is_backward) AppendItems(outputs_, given[1]);
      const py::handle inputs = given[0];
      given.clear();
      const bool is_flat = PySequence_Fast_GET_SIZE(inputs.ptr()) == 0 ||
                           !IsListOrTuple(PySequence_Fast_GET_ITEM(inputs.ptr(), 0));
      if (is_variadic && is_flat) {
        positional_.push_back(inputs);
      } else {
        AppendItems(positional_, inputs);
      }
    } else if (is_backward) {
      TakeOutputs();
    }
    for (int i = 0; i < positional_.size(); ++i) Add(IsAbsent(i) ? Py_None : positional_[i]);
    if (attrs) AddKeywords(py::reinterpret_borrow<py::dict>(attrs));
    for (size_t i = 0; i < args.names.size(); ++i) AddKeyword(args.names[i], args.values[i]);
  }

  SmallVector<const Layout*, 4> OutputLayouts(const Op& op) {
    for (const Operand& input : op.call.inputs())
      JoinMesh(op, spec(input), [&] { return op.call.NameOf(input); });
    Handles flat;
    for (py::handle output : outputs_) {
      IsListOrTuple(output) ? AppendItems(flat, output) : flat.push_back(output);
    }
    if (flat.size() != op.sig.outputs.size()) {
      Fail(op.call.name(), ": infer_backward takes the inputs and then ",
           Count(op.sig.outputs.size(), "output"), ", but got ", flat.size(), " after ",
           Count(std::ssize(op.call.inputs()), "input"), ".");
    }
    SmallVector<const Layout*, 4> layouts;
    for (int i = 0; i < flat.size(); ++i) {
      const OperandInfo& output = op.sig.outputs[i];
      layouts.push_back(nullptr);
      const PySpec* given = As<PySpec>(flat[i]);
      const bool is_absent = given && i > 0 && given->type.shape.empty() && output.type.rank() > 0;
      if (is_absent) absent_outputs_.push_back(i);
      if (is_absent || output.is_placeholder) continue;
      InContext([&] { return Cat(op.call.name(), ": output ", output.name); },
                [&] {
                  given = &ToSpec(flat[i], "it");
                  given->Check();
                  if (!ShapesAgree(given->type.shape, output.type.shape)) {
                    Fail("its shape is ", given->type.shape, ", but the inputs make it ",
                         output.type.shape, ".");
                  }
                });
      JoinMesh(op, *given, [&] { return Cat(output.name); });
      layouts.back() = &given->attr.layout;
    }
    return layouts;
  }

  // The inputs' attrs, nested and spaced as the inputs were, and the outputs' attrs.
  Answer Reply(const Op& op, const Strategy& strategy) const {
    Answer answer;
    answer.mesh = mesh(op);
    const std::span<const Operand> operands = op.call.inputs();
    const bool takes_outputs = TakesOutputs(schema_);
    auto next = operands.begin();
    for (int i = 0; i < std::ssize(op.call.schema().params); ++i) {
      const ParamType type = op.call.schema().params[i].type;
      const auto first = next;
      for (; next != operands.end() && next->param == i; ++next) {
        answer.layouts.push_back(InputLayout(op.sig, next->index, strategy));
      }
      if (takes_outputs) {  // Paddle lists these inputs one by one, and nothing else.
        answer.nesting.resize(answer.layouts.size(), Answer::kSingle);
        if (type == ParamType::kTensorList) break;
      } else if (type == ParamType::kTensorList) {
        answer.nesting.push_back(static_cast<int>(next - first));
      } else if (next != first) {
        answer.nesting.push_back(Answer::kSingle);
      } else if (type == ParamType::kTensor && i < positional_.size()) {
        const PySpec* stand_in = As<PySpec>(positional_[i]);
        answer.layouts.push_back(Layout::Replicated(stand_in ? stand_in->attr.layout.rank : 0));
        answer.nesting.push_back(Answer::kSingle);
      }
    }
    for (int i = 0; i < op.sig.outputs.size(); ++i) {
      answer.layouts.push_back(absent_outputs_.contains(i) ? Layout()
                                                           : OutputLayout(op.sig, i, strategy));
    }
    return answer;
  }

 private:
  // The outputs follow the last tensor parameter.
  void TakeOutputs() {
    int first = static_cast<int>(schema_.params.size());
    while (first > 0 && !schema_.params[first - 1].takes_tensors()) --first;
    while (first < positional_.size() && HoldsSpecs(positional_[first])) {
      outputs_.push_back(positional_[first]);
      positional_.erase(first);
    }
  }

  // Paddle passes an optional tensor that is absent as one of shape [] or [0].
  bool IsAbsent(int i) const {
    if (schema_.is_aten || i >= std::ssize(schema_.params)) return false;
    if (schema_.params[i].type != ParamType::kTensor || !schema_.params[i].takes_none) return false;
    const PySpec* spec = As<PySpec>(positional_[i]);
    return spec && (spec->type.shape.empty() || spec->type.shape == Shape{0});
  }

  const Schema& schema_;
  Handles positional_, outputs_;
  SmallVector<int, 2> absent_outputs_;
};

Answer Solve(const RulePtr rule, bool is_backward, const FastArguments& args) {
  is_backward = is_backward && !TakesOutputs(rule->overloads[0].schema);
  PaddleCall call(*rule, is_backward, args);
  const Op op(rule, call.arguments());
  const auto layouts = is_backward ? call.OutputLayouts(op) : call.Layouts(op);
  const Mesh& mesh = *call.mesh(op);
  return call.Reply(op, is_backward ? InferBackward(op.sig, mesh, layouts)
                                    : InferForward(op.call, op.sig, mesh, layouts));
}

template <bool kIsBackward>
py::object Infer(PyObject* object, const FastArguments& args) {
  static AnswerCache& cache = *new AnswerCache;
  PyRule* self = As<PyRule>(object);
  if (!self) Fail<TypeError>("a rule comes from spmd.get_spmd_rule.");
  const RulePtr& rule = self->rule();
  CallKey key;
  key.AddWord(reinterpret_cast<intptr_t>(rule.get()) + kIsBackward);
  key.AddWord(self->version() << 16 |
              args.names.size());  // A new rule may get an old one's address.
  const auto add = [&](PyObject* value) { return key.Add(value); };
  // A rule in Python always runs: nothing makes it pure.
  const bool is_cacheable =
      !rule->overloads[0].schema.is_custom && std::ranges::all_of(args.positional, add) &&
      std::ranges::all_of(args.names, add) && std::ranges::all_of(args.values, add);
  key.Seal();
  if (const auto known = is_cacheable ? cache.Find(key) : nullptr) return known->ToPython();
  Answer answer = Solve(rule, kIsBackward, args);
  py::tuple result = answer.ToPython();
  if (is_cacheable) cache.Offer(key, std::move(answer));
  return result;
}

std::string_view OpName(std::string_view function, const py::args& args, const py::kwargs& kwargs) {
  return ToText(Unpack(function, {"name"}, 1, args, kwargs)[0], "an op's name");
}

}  // namespace

void BindPaddleRules(py::module_& module) {
  auto cls = PublicClass<PyRule>(module, "SpmdRule", "An op's rule, as get_spmd_rule returns it.");
  cls.def_property_readonly("name", [](PyRule& self) { return self.rule()->name; })
      .def_property_readonly("_forms",
                             [](PyRule& self) {
                               py::list forms;
                               for (const Overload& overload : self.rule()->overloads) {
                                 forms.append(Cat(self.rule()->name, overload.schema));
                               }
                               return forms;
                             })
      .def_property_readonly(
          "_is_custom", [](PyRule& self) { return self.rule()->overloads[0].schema.is_custom; })
      .def_property_readonly("_params",
                             [](PyRule& self) {
                               py::list params;
                               for (const Param& param : self.rule()->overloads[0].schema.params) {
                                 params.append(py::make_tuple(
                                     param.shown_name(), NameOf(param.type), !param.default_value));
                               }
                               return params;
                             })
      .def("__repr__",
           [](PyRule& self) { return Cat("SpmdRule(", Quote(self.rule()->name), ")"); });
  DefFast<Infer<false>>(cls, "infer_forward",
                        R"(The layouts that the inputs need and the outputs get, from the inputs'.

Call it as (x, y, attr, ...) or as ([x, y], {"attr": value}). Returns two lists of TensorDistAttr.)");
  DefFast<Infer<true>>(cls, "infer_backward", R"(The same two lists, from the outputs' layouts.

Call it as (x, y, out, attr, ...) or as ([x, y], [out], {"attr": value}).)");

  module.def(
      "get_spmd_rule",
      [](const py::args& args, const py::kwargs& kwargs) {
        return PyRule(OpName("get_spmd_rule", args, kwargs));
      },
      "The rule for an op name. Raises UnknownOpError if there is none.");
  module.def(
      "contains_spmd_rule",
      [](const py::args& args, const py::kwargs& kwargs) {
        return DefaultRegistry().Find(OpName("contains_spmd_rule", args, kwargs)) != nullptr;
      },
      "Whether an op name has a rule.");
  module.def(
      "rule_names",
      [](const py::args& args, const py::kwargs& kwargs) {
        UnpackInto("rule_names", {}, 0, args, kwargs, nullptr);
        return ToList(DefaultRegistry().Names());
      },
      "The names of all ops that have a rule, sorted.");
}

}  // namespace spmd::python
