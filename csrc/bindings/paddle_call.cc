#include "bindings/paddle_call.h"

#include "bindings/call.h"
#include "rule/precedence.h"

namespace spmd::python {
namespace {

using Objects = SmallVector<py::object, 8>;

py::object Held(py::handle value) { return py::reinterpret_borrow<py::object>(value); }

void AppendItems(Objects& out, py::handle list) {
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(list.ptr()); ++i) {
    out.push_back(Held(PySequence_Fast_GET_ITEM(list.ptr(), i)));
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
    Objects& given = positional_;
    for (PyObject* value : args.positional) given.push_back(Held(value));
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
        positional_.push_back(Held(inputs));
      } else {
        AppendItems(positional_, inputs);
      }
    } else if (is_backward) {
      TakeOutputs();
    }
    for (int i = 0; i < positional_.size(); ++i) Add(IsAbsent(i) ? Py_None : positional_[i].ptr());
    if (attrs) AddKeywords(py::reinterpret_borrow<py::dict>(attrs));
    for (size_t i = 0; i < args.names.size(); ++i) AddKeyword(args.names[i], args.values[i]);
  }

  SmallVector<const Layout*, 4> OutputLayouts(const Op& op) {
    for (const Operand& input : op.call.inputs()) {
      JoinMesh(op, spec(input), [&] { return op.call.NameOf(input); });
    }
    Objects flat;
    for (const py::object& output : outputs_) {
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

  // The inputs' attrs, nested and spaced as the inputs were, and the outputs' attrs. `given` holds
  // the inputs' layouts, or nothing in reverse inference.
  Answer Reply(const Op& op, const Strategy& strategy, std::span<const Layout* const> given) const {
    Answer answer;
    answer.mesh = mesh(op);
    const std::span<const Operand> operands = op.call.inputs();
    const bool takes_outputs = TakesOutputs(schema_);
    auto next = operands.begin();
    const std::span<const Param> params = op.call.schema().params;
    for (int i = 0; i < std::ssize(params); ++i) {
      const ParamType type = params[i].type;
      const auto first = next;
      for (; next != operands.end() && next->param == i; ++next) {
        // A stock kernel has no stand-in, so an input that gives a shape must have the right one.
        const bool stays = !given.empty() && op.sig.inputs[next->index].reading == Reading::kDType;
        answer.layouts.push_back(stays ? *given[next->index]
                                       : InputLayout(op.sig, next->index, strategy));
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
    if (!schema_.takes_empty_as_absent || i >= std::ssize(schema_.params)) return false;
    if (schema_.params[i].type != ParamType::kTensor || !schema_.params[i].takes_none) return false;
    const PySpec* spec = As<PySpec>(positional_[i]);
    return spec && (spec->type.shape.empty() || spec->type.shape == Shape{0});
  }

  const Schema& schema_;
  Objects positional_, outputs_;
  SmallVector<int, 2> absent_outputs_;
};

}  // namespace

py::tuple Answer::ToPython() const {
  const Layout* next = layouts.begin();
  const auto next_attr = [&] { return Make<DistAttr>(mesh, *next++); };
  const auto next_attrs = [&](ptrdiff_t count) {
    py::list attrs(count);
    for (ptrdiff_t i = 0; i < count; ++i) {
      PyList_SET_ITEM(attrs.ptr(), i, next_attr().release().ptr());
    }
    return attrs;
  };
  py::list inputs(nesting.size());
  for (int i = 0; i < nesting.size(); ++i) {
    py::object input = nesting[i] == kSingle ? next_attr() : next_attrs(nesting[i]);
    PyList_SET_ITEM(inputs.ptr(), i, input.release().ptr());
  }
  py::list outputs = next_attrs(layouts.end() - next);
  py::tuple both(2);
  PyTuple_SET_ITEM(both.ptr(), 0, inputs.release().ptr());
  PyTuple_SET_ITEM(both.ptr(), 1, outputs.release().ptr());
  return both;
}

Answer AnswerCall(RulePtr rule, bool is_backward, const FastArguments& args) {
  is_backward = is_backward && !TakesOutputs(rule->overloads[0].schema);
  PaddleCall call(*rule, is_backward, args);
  const Op op(std::move(rule), call.arguments());
  const auto layouts = is_backward ? call.OutputLayouts(op) : call.Layouts(op);
  const Mesh& mesh = *call.mesh(op);
  if (is_backward) return call.Reply(op, InferBackward(op, mesh, layouts), {});
  return call.Reply(op, InferForward(op, mesh, layouts), layouts);
}

}  // namespace spmd::python
