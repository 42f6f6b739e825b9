// Ops on lists of tensors: the foreach ops and the fused optimizers.
//
// A mesh axis cuts one factor, so the tensors of a call share theirs: factor d is dim d of each,
// whatever its size there.
#include <cmath>

#include "ops/common.h"

namespace spmd {
namespace {

// The length of all the call's lists.
int ListLength(const OpCall& op) {
  int length = 0;
  for (const Operand& input : op.inputs()) length = std::max(length, input.element + 1);
  for (const Param& param : op.schema().params) {
    const std::string& name = param.names[0];
    int64_t given = length;
    if (param.type == ParamType::kTensorList) given = std::ssize(op.inputs(name));
    if (name == "scalars" && op.has_attr(name))
      given = op.IntList(name).size() + std::ssize(op.Get<Floats>(name));
    if (given != length) Fail(param.shown_name(), " needs ", length, " entries, got ", given, ".");
  }
  return length;
}

// Builds a signature whose factors have another size in each tensor.
class Lists {
 public:
  // A tensor that lacks a dim is whole on the ranks that cut it. A reduction would count such a
  // tensor several times, so any `kind` but a map covers only the dims that all the tensors have.
  Lists(const OpCall& op, const std::vector<Shape>& shapes, FactorKind kind = kMap,
        ReduceOp reduce_op = kSum)
      : sig(op) {
    int least = kMaxRank;
    for (const Shape& shape : shapes) {
      least = std::min(least, shape.size());
      for (int dim = 0; dim < shape.size(); ++dim) {
        if (dim == sizes_.size()) sizes_.push_back(shape[dim]);
        if (sizes_[dim] != shape[dim]) sizes_[dim] = kUnknownSize;
      }
    }
    for (int dim = 0; dim < sizes_.size(); ++dim) {
      factors.push_back(sig.Add("d",
                                dim < least    ? kind
                                : kind == kMap ? kStat
                                               : kWhole,
                                sizes_[dim], reduce_op));
      sig.info(factors[dim]).needs_contiguous = sizes_[dim] == kUnknownSize;
    }
  }

  // Binds an input that broadcasts to `shape`.
  void Input(const Operand& input, const Shape& shape) {
    for (int dim = 0; dim < shape.size(); ++dim) sig.info(factors[dim]).size = shape[dim];
    sig.BroadcastInput(input, factors.slice(0, shape.size()));
  }
  void Output(const TensorType& type) {
    sig.Output("out", factors.slice(0, type.rank()), type.dtype);
    results_.push_back(type.shape);
  }
  Signature Build(bool is_in_place = false) {
    for (int dim = 0; dim < sizes_.size(); ++dim) sig.info(factors[dim]).size = sizes_[dim];
    Signature built = sig.Build();
    for (int i = 0; i < built.outputs.size(); ++i) built.outputs[i].type.shape = results_[i];
    built.is_in_place = is_in_place;
    return built;
  }

  SignatureBuilder sig;
  Factors factors;

 private:
  Shape sizes_;  // Unknown where the tensors differ.
  std::vector<Shape> results_;
};

std::vector<Shape> ShapesOf(std::span<const Operand> tensors) {
  std::vector<Shape> shapes;
  for (const Operand& tensor : tensors) shapes.push_back(tensor.shape());
  return shapes;
}

// One entry of a foreach op, as a call of the op on single tensors.
struct Entry {
  Entry(const OpCall& op, const RulePtr& single, int index) {
    Arguments arguments;
    for (const Param& param : op.schema().params) {
      const std::string& name = param.names[0];
      if (name == "scalars") {
        const Floats* floats = std::get_if<Floats>(&op.attr(name));
        arguments.Add(floats              ? Attr((*floats)[index])
                      : op.has_attr(name) ? Attr(op.IntList(name)[index])
                                          : Attr(int64_t{1}));
      } else if (op.has_input(name)) {
        const Operand& input = op.inputs(name)[param.type == ParamType::kTensorList ? index : 0];
        arguments.Add(&input.type);
        inputs.push_back(&input);
      } else {
        arguments.Add(op.attr(name));
      }
    }
    sig = Op(single, arguments).sig;
  }

  SmallVector<const Operand*, 4> inputs;
  Signature sig;
};

// Applies the elementwise op `single` to each entry of the lists.
Signature ForEach(const OpCall& op, RulePtr single, bool is_in_place) {
  std::vector<Entry> entries;
  std::vector<Shape> shapes;
  for (int i = 0, length = ListLength(op); i < length; ++i) {
    shapes.push_back(entries.emplace_back(op, single, i).sig.outputs[0].type.shape);
  }
  Lists lists(op, shapes);
  for (const Operand& input : op.inputs()) {
    if (input.element >= 0) {
      lists.Input(input, shapes[input.element]);
    } else if (input.rank() == 0 || &input == op.inputs("scalars").data()) {
      lists.sig.WholeInput(input);
    } else {
      Fail(op.NameOf(input), " must have rank 0, got rank ", input.rank(), ".");
    }
  }
  for (const Entry& entry : entries) lists.Output(entry.sig.outputs[0].type);
  // A pending sum passes where it would pass through every entry.
  const auto& groups = entries[0].sig.linear_groups;
  for (int group = 0; group < groups.size(); ++group) {
    SmallVector<SignatureBuilder::InputRef, 4> members;
    ReduceOps ops = kSum;
    for (const Entry& entry : entries) {
      if (entry.sig.linear_groups.size() != groups.size()) return lists.Build(is_in_place);
      ops = ops & entry.sig.linear_groups[group].ops;
      for (int input : entry.sig.linear_groups[group].inputs)
        members.push_back(*entry.inputs[input]);
    }
    lists.sig.LinearIn(members, ops);
  }
  return lists.Build(is_in_place);
}

enum Measure { kLargestElement, kNorm, kPowerSum };

// One number for each tensor.
Signature MeasureEach(const OpCall& op, Measure measure) {
  const double order = op.Number("ord");
  const bool is_extreme = measure == kLargestElement || (measure == kNorm && std::isinf(order));
  const bool takes_root = measure == kNorm && !is_extreme && order != 0 && order != 1;
  Lists lists(op, ShapesOf(op.inputs()), takes_root ? kStat : kReduce,
              !is_extreme ? kSum
              : order < 0 ? kMin
                          : kMax);
  DType widest = DType::kF32;
  for (const Operand& input : op.inputs()) {
    const DType dtype = RealPart(op.Get("dtype", input.dtype()));
    widest = Promote(widest, dtype);
    lists.Input(input, input.shape());
    lists.Output({{}, dtype});
  }
  if (is_extreme) lists.sig.Kernel("extreme_of_each", lists.factors);
  if (takes_root) {
    lists.sig.AllReduce("the sums of powers", lists.factors, {}, kSum, widest, ListLength(op));
    lists.sig.Kernel("norm_of_each", lists.factors);
  }
  return lists.Build();
}

// Updates parameters, gradients and the optimizer's state, element by element.
Signature Optimizer(const OpCall& op, bool is_in_place) {
  ListLength(op);
  if (!op.IntList("unused").empty()) Fail(op.ShownName("unused"), " must be a list of tensors.");
  const std::vector<Shape> shapes = ShapesOf(op.inputs("x"));
  Lists lists(op, shapes);
  const Operand* steps = op.inputs("state_steps").data();
  for (const Operand& input : op.inputs()) {
    if (input.element < 0 || (steps && input.param == steps->param)) {
      lists.sig.WholeInput(input);
      continue;
    }
    if (input.shape() != shapes[input.element]) {
      Fail(op.NameOf(input), " must have its parameter's shape ", shapes[input.element], ", got ",
           input.shape(), ".");
    }
    lists.Input(input, input.shape());
    lists.Output(input.type);
  }
  return lists.Build(is_in_place);
}

// `before` and `after` surround the list of state that only some settings use.
void AddOptimizer(Registry& rules, std::string_view name, std::string_view before,
                  std::string_view state, std::string_view after) {
  for (const char* type : {"Tensor[] ", "int[] unused|"}) {  // An empty list holds no tensor.
    const std::string schema = Cat("Tensor[] self, Tensor[] grads, ", before, type, state, ", ",
                                   after, ", Tensor? grad_scale, Tensor? found_inf");
    rules.Aten(name, schema, With(Optimizer, false));
    rules.Aten(Cat(name, "_"), schema, With(Optimizer, true));
  }
}

}  // namespace

void AddForeachRules(Registry& rules) {
  // "maximum:clamp_min" gives _foreach_maximum the meaning of clamp_min, which takes numbers too.
  const auto add = [&](std::string_view names, std::string_view rest) {
    for (const std::string& entry : Split(names, ' ')) {
      const std::vector<std::string> parts = Split(entry, ':');
      const std::string name = "_foreach_" + parts[0], single = "aten." + parts.back();
      const std::string schema = Cat("Tensor[] self", rest);
      rules.Aten(name, schema, With(ForEach, rules.Get(single), false));
      if (const RulePtr in_place = rules.Find(single + "_")) {
        rules.Aten(name + "_", schema, With(ForEach, in_place, true));
      }
    }
  };
  add("abs acos asin atan ceil clone cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p "
      "log2 neg reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc zero",
      "");
  const std::string bounds = "clamp_min clamp_max maximum:clamp_min minimum:clamp_max";
  add("add sub", ", Tensor[] other, Scalar alpha=1");
  add("add sub", ", Operand other|scalar, Scalar alpha=1");
  add("mul div " + bounds, ", Tensor[] other");
  add("mul div " + bounds, ", Operand other|scalar");
  add("pow", ", Tensor[] exponent");
  add("pow", ", Scalar exponent");
  add("copy", ", Tensor[] src, bool non_blocking=False");
  add("lerp", ", Tensor[] tensors1, Tensor[] weights");
  add("lerp", ", Tensor[] tensors1, Scalar weight");
  add("addcdiv addcmul", ", Tensor[] tensor1, Tensor[] tensor2, Scalar value=1");
  add("addcdiv addcmul", ", Tensor[] tensor1, Tensor[] tensor2, Tensor scalars");
  for (const char* numbers : {"int[]", "float[]"}) {
    add("add sub mul div " + bounds, Cat(", ", numbers, " scalars"));
    add("pow", Cat(", ", numbers, " scalars|exponent"));
    add("lerp", Cat(", Tensor[] tensors1, ", numbers, " scalars|weight"));
    add("addcdiv addcmul", Cat(", Tensor[] tensor1, Tensor[] tensor2, ", numbers, " scalars"));
  }
  rules.Aten("_foreach_pow", "Scalar self, Tensor[] exponent",
             With(ForEach, rules.Get("aten.pow"), false));

  rules.Aten("_foreach_max", "Tensor[] self", With(MeasureEach, kLargestElement));
  rules.Aten("_foreach_norm", "Tensor[] self, Scalar ord=2, dtype? dtype",
             With(MeasureEach, kNorm));
  rules.Aten("_foreach_powsum", "Tensor[] self, Scalar ord=2, dtype? dtype",
             With(MeasureEach, kPowerSum));

  for (const char* name : {"_fused_adam", "_fused_adamw"}) {
    AddOptimizer(rules, name, "Tensor[] exp_avgs, Tensor[] exp_avg_sqs, ", "max_exp_avg_sqs",
                 "Tensor[] state_steps, Operand lr, float beta1, float beta2, float weight_decay, "
                 "float eps, bool amsgrad, bool maximize");
  }
  AddOptimizer(rules, "_fused_sgd", "", "momentum_buffer_list",
               "float weight_decay, float momentum, Operand lr, float dampening, bool nesterov, "
               "bool maximize, bool is_first_step");
}

}  // namespace spmd
