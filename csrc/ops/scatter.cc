// Ops that write elements by index. Where writes accumulate, the indices can be cut: each rank
// accumulates its own, and x is counted once.
#include "ops/indexing.h"

namespace spmd {
namespace {

// How writes to one element combine, if in a way that ranks can share.
std::optional<ReduceOp> Accumulation(const OpCall& op, std::string_view fallback) {
  const std::string name = op.has_attr("reduce") ? op.Str("reduce") : std::string(fallback);
  if (!op.Bool("include_self", true) || op.input("x").dtype() == DType::kBool) return std::nullopt;
  if (name == "add" || name == "sum") return kSum;
  if (name == "multiply" || name == "mul" || name == "prod") return kProd;
  if (name == "amax" || name == "amin") return name == "amax" ? kMax : kMin;
  return std::nullopt;
}

// Binds x and the result, and says what may be partial.
Signature Finish(SignatureBuilder& sig, const OpCall& op, const Factors& dims,
                 std::optional<ReduceOp> accumulation, bool overwrites) {
  accumulation ? sig.Addend("x", dims) : sig.Input("x", dims);
  sig.Output("out", dims, op.input("x").dtype());
  if (op.has_input("src") && accumulation) sig.LinearIn({"src"}, *accumulation);
  if (op.has_input("src") && overwrites) sig.LinearIn({"x", "src"}, ReduceOps::Any());
  return sig.Build();
}

// out[i, index[i, j]] = src[i, j], for dim 1.
Signature Scatter(const OpCall& op, const char* fallback) {
  const Operand &x = op.input("x"), &index = op.input("index");
  CheckIndices(op, index);
  const int dim = op.Dim("dim", x.rank());
  const std::optional<ReduceOp> accumulation = Accumulation(op, fallback);
  const bool has_src = op.has_input("src");
  const bool lines_up = !has_src || (op.input("src").rank() == index.rank() && dim < index.rank() &&
                                     op.input("src").size(dim) == index.size(dim));
  SignatureBuilder sig(op);
  const Factors dims = Paired(sig, x, dim, op.inputs().subspan(1));
  const Factor writes = accumulation && lines_up ? sig.Reduce("index", *accumulation) : sig.Whole();
  sig.Input(index, PairedWith(sig, dims, index, dim, writes));
  if (has_src) {
    sig.Input("src", PairedWith(sig, dims, op.input("src"), dim, lines_up ? writes : sig.Whole()));
  }
  const std::string reduce = op.has_attr("reduce") ? op.Str("reduce") : fallback;
  return Finish(sig, op, dims, accumulation, reduce == "assign");
}

// out[i, index[j], k] = src[i, j, k], for dim 1.
Signature IndexWrite(const OpCall& op, const char* mode) {
  const Operand &x = op.input("x"), &index = op.input("index", 0, 2);
  CheckIndices(op, index);
  const int dim = op.Dim("dim", x.rank());
  const std::optional<ReduceOp> accumulation = Accumulation(op, mode);
  SignatureBuilder sig(op);
  const Factors dims = WholeAlong(sig, x.shape(), {dim});
  const bool lines_up = op.has_input("src") && x.rank() > 0 && index.rank() == 1 &&
                        op.input("src").rank() == x.rank();
  const Factor writes = accumulation && lines_up ? sig.Reduce("index", *accumulation) : sig.Whole();
  index.rank() == 1 && accumulation ? sig.Input(index, {writes}) : sig.WholeInput(index);
  if (op.has_input("value")) sig.WholeInput("value");
  if (op.has_input("src")) {
    const Operand& src = op.input("src");
    if (x.rank() == 0) {
      sig.WholeInput(src);
    } else {
      sig.Input(src, src.rank() + 1 == x.rank() && index.rank() == 0 ? dims.Without(dim)
                                                                     : dims.With(dim, writes));
    }
  }
  return Finish(sig, op, dims, accumulation,
                !accumulation && op.Bool("overwrite", true) && std::string_view(mode) == "assign");
}

// x[indices] = src.
Signature IndexPut(const OpCall& op) {
  const std::optional<ReduceOp> accumulation =
      Accumulation(op, op.Bool("accumulate") ? "add" : "assign");
  SignatureBuilder sig(op);
  const AdvancedIndex index(sig, op, accumulation ? kReduce : kWhole);
  const int extra = std::max(0, op.input("src").rank() - index.result.size());
  sig.BroadcastInput("src", {sig.Whole(Shape(extra, 1)), index.result});
  return Finish(sig, op, index.x, accumulation, !op.Bool("accumulate"));
}

}  // namespace

void AddScatterRules(Registry& rules) {
  rules.Add("scatter", "Tensor x, Tensor index, Tensor src|updates, bool overwrite=True",
            With(IndexWrite, "assign"));
  rules.Add("put_along_axis",
            "Tensor x|arr, Tensor index|indices, Tensor src|values, int dim|axis, "
            "str reduce=assign, bool include_self=True",
            With(Scatter, "assign"));
  rules.Add("index_put", "Tensor x, Tensor[] indices, Tensor src|value, bool accumulate=False",
            IndexPut);

  const std::string indexed = "Tensor self, int dim, Tensor index, ";
  rules.Aten("scatter", indexed + "Tensor src, str? reduce", With(Scatter, "assign"));
  rules.Aten("scatter", indexed + "Scalar value, str? reduce", With(Scatter, "assign"));
  rules.Aten("scatter_add", indexed + "Tensor src", With(Scatter, "add"));
  rules.Aten("scatter_reduce", indexed + "Tensor src, str reduce, bool include_self=True",
             With(Scatter, ""));
  rules.Aten("index_add", indexed + "Tensor src|source, Scalar alpha=1", With(IndexWrite, "add"));
  rules.Aten("index_copy", indexed + "Tensor src|source", With(IndexWrite, "assign"));
  rules.Aten("index_fill", indexed + "Operand value", With(IndexWrite, "assign"));
  rules.Aten("index_reduce", indexed + "Tensor src|source, str reduce, bool include_self=True",
             With(IndexWrite, ""));
  const std::string put =
      "Tensor self, Tensor?[] indices, Tensor src|values, bool accumulate=False";
  rules.Aten("index_put _unsafe_index_put", put, IndexPut);
  rules.Aten("_index_put_impl_", put + ", bool unsafe=False",
             Marked(IndexPut, &Signature::is_in_place));
}

}  // namespace spmd
