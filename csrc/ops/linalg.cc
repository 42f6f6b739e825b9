// Linear algebra on batches of matrices. Ranks work apart on the batch, and on the right-hand sides
// of a system; a matrix that is factorised stays whole. Costs are the leading terms of the usual
// algorithms' multiply-adds.
#include "ops/common.h"

namespace spmd {
namespace {

constexpr DType kLapackInt = DType::kI32;

// Binds a batch of m x n matrices. k is the smaller of m and n.
struct Matrices {
  // `work` is the multiply-adds for each matrix, in units of m n k.
  Matrices(const OpCall& op, bool is_square, double work) : sig(op) {
    const Operand& x = op.input("x", 2);
    dtype = x.dtype();
    batch = sig.Map("batch", x.shape().drop_back(2));
    m = sig.Whole(x.size(-2));
    n = is_square ? m : sig.Whole(x.size(-1));
    k = sig.Whole(std::min(x.size(-2), x.size(-1)));
    sig.Input(x, {batch, m, n});
    if (work > 0) sig.Multiplies({batch, m, n, k}, work);
    sig.cost().saves = OpCost::kInputsAndOutput;
  }

  // An output that is not asked for is an empty vector.
  void Gives(const char* name, const Factors& dims, DType type, bool is_wanted = true) {
    is_wanted ? sig.Output(name, {batch, dims}, type) : sig.Placeholder(name, {0}, type);
  }

  SignatureBuilder sig;
  DType dtype;
  Factors batch;
  Factor m, n, k;
};

// A matrix of the same shape, and perhaps a code for each that says whether the op failed.
Signature MatrixFunction(const OpCall& op, double work, bool gives_info) {
  Matrices a(op, true, work);
  a.Gives("out", {a.n, a.n}, a.dtype);
  if (gives_info) a.Gives("info", {}, kLapackInt);
  return a.sig.Build();
}

Signature Determinant(const OpCall& op, bool takes_log) {
  Matrices a(op, true, 1.0 / 3);
  a.Gives(takes_log ? "sign" : "out", {}, a.dtype);
  if (takes_log) a.Gives("logabsdet", {}, RealPart(a.dtype));
  a.Gives("LU", {a.n, a.n}, a.dtype);
  a.Gives("pivots", {a.n}, kLapackInt);
  return a.sig.Build();
}

Signature PivotedFactors(const OpCall& op, bool is_symmetric) {
  Matrices a(op, is_symmetric, is_symmetric ? 1.0 / 6 : 1.0 / 3);
  a.Gives("factors", {a.m, a.n}, a.dtype);
  a.Gives("pivots", {a.k}, kLapackInt);
  a.Gives("info", {}, kLapackInt);
  return a.sig.Build();
}

// P, L and U of a matrix, or of its packed factors and their pivots.
Signature Lu(const OpCall& op) {
  Matrices a(op, false, op.has_input("pivots") ? 0 : 1.0 / 3);
  if (op.has_input("pivots")) a.sig.Input("pivots", {a.batch, a.k});
  const bool gives_factors = op.Bool("unpack_data", true);
  if (!gives_factors && !op.Bool("pivot")) Fail("unpack_data or unpack_pivots must be True.");
  a.Gives("P", {a.m, a.m}, a.dtype, op.Bool("pivot"));
  a.Gives("L", {a.m, a.k}, a.dtype, gives_factors);
  a.Gives("U", {a.k, a.n}, a.dtype, gives_factors);
  return a.sig.Build();
}

Signature Eigen(const OpCall& op, bool is_hermitian, bool gives_vectors) {
  const bool computes_vectors = gives_vectors && op.Bool("compute_v", true);
  Matrices a(op, true,
             is_hermitian ? (computes_vectors ? 4.5 : 2.0 / 3) : (computes_vectors ? 12.5 : 5));
  const DType vectors = is_hermitian ? a.dtype : ComplexOf(a.dtype);
  a.Gives("eigenvalues", {a.n}, is_hermitian ? RealPart(a.dtype) : vectors);
  if (gives_vectors) a.Gives("eigenvectors", {a.n, a.n}, vectors, computes_vectors);
  return a.sig.Build();
}

constexpr double kSvdWork = 10;

Signature Svd(const OpCall& op) {
  const bool is_full = op.Bool("full_matrices"), gives_vectors = op.Bool("compute_uv");
  Matrices a(op, false, gives_vectors ? kSvdWork : 2);
  a.Gives("U", {a.m, is_full ? a.m : a.k}, a.dtype, gives_vectors);
  a.Gives("S", {a.k}, RealPart(a.dtype));
  a.Gives("Vh", {is_full ? a.n : a.k, a.n}, a.dtype, gives_vectors);
  return a.sig.Build();
}

Signature PseudoInverse(const OpCall& op) {
  Matrices a(op, false, kSvdWork + 1);
  for (const Operand& tolerance : op.inputs().subspan(1)) a.sig.BroadcastInput(tolerance, a.batch);
  a.Gives("out", {a.n, a.m}, a.dtype);
  return a.sig.Build();
}

Signature Qr(const OpCall& op) {
  const std::string mode = op.Str("mode");
  if (mode != "reduced" && mode != "complete" && mode != "r") {
    Fail("mode must be \"reduced\", \"complete\" or \"r\", got ", Quote(mode), ".");
  }
  Matrices a(op, false, mode == "r" ? 1 : 2);
  const Factor inner = mode == "complete" ? a.m : a.k;
  a.Gives("Q", {a.m, inner}, a.dtype, mode != "r");
  a.Gives("R", {inner, a.n}, a.dtype);
  return a.sig.Build();
}

// Finds Householder reflectors and their scales `tau`, or, given those, multiplies them out.
Signature Reflectors(const OpCall& op) {
  Matrices a(op, false, 1);
  a.Gives("out", {a.m, a.n}, a.dtype);
  op.has_input("tau") ? a.sig.Input("tau", {a.batch, a.sig.Whole()})
                      : a.Gives("tau", {a.k}, a.dtype);
  return a.sig.Build();
}

// The product of reflectors times the matrix `other`, from the left or the right.
Signature Reflect(const OpCall& op) {
  Matrices a(op, false, 0);
  const Factor vectors = a.sig.Map("vectors");
  const Factors dims = op.Bool("left") ? Factors{a.m, vectors} : Factors{vectors, a.m};
  a.sig.Input("tau", {a.batch, a.sig.Whole()});
  a.sig.Input("other", {a.batch, dims});
  a.Gives("out", dims, a.dtype);
  a.sig.LinearIn({"other"});
  a.sig.Multiplies({a.batch, a.m, a.k, vectors}, 2);
  return a.sig.Build();
}

// What a solver is given for A, and what it returns beside the solution.
enum Solver { kFactors, kTriangle, kTriangleAndCopy, kGeneral };

// Solves A X = B, or X A = B. The batches broadcast.
Signature Solve(const OpCall& op, Solver solver) {
  const Operand &a = op.input("A", 2), &b = op.input("B", solver == kGeneral ? 1 : 2);
  const bool may_be_vectors = solver == kGeneral && b.rank() + 1 == a.rank();
  const bool has_vectors = b.rank() == 1 || (may_be_vectors && b.shape() == a.shape().drop_back());
  const bool gives_more = solver == kGeneral || solver == kTriangleAndCopy;
  SignatureBuilder sig(op);
  const Factors batch =
      sig.Map("batch", Broadcast(a.shape().drop_back(2), b.shape().drop_back(has_vectors ? 1 : 2)));
  const Factor n = sig.Whole(a.size(-1));
  // Ranks that solve for different right-hand sides each make all of the other outputs.
  const Factors sides =
      has_vectors
          ? Factors()
          : Factors{sig.Add("sides", gives_more ? kStat : kMap, SignatureBuilder::kUnsized)};
  const Factors dims = op.Bool("left", true) ? Factors{batch, n, sides} : Factors{batch, sides, n};
  sig.BroadcastInput(a, {batch, n, n}, batch.size());
  sig.BroadcastInput(b, dims, batch.size());
  if (op.has_input("pivots")) sig.BroadcastInput("pivots", {batch, n}, batch.size());
  sig.Output("out", dims, b.dtype());
  sig.Multiplies({batch, n, n, sides}, solver == kTriangle || solver == kTriangleAndCopy ? 0.5 : 1);
  sig.cost().saves = OpCost::kInputsAndOutput;
  if (!gives_more) sig.LinearIn({b});
  if (solver == kTriangleAndCopy) sig.Output("A", {batch, n, n}, a.dtype());
  if (solver == kGeneral) {
    const Factors own = AsBroadcast(sig, batch, a.shape().drop_back(2));
    for (Factor factor : batch) sig.info(factor).kind = own.contains(factor) ? kMap : kStat;
    sig.Output("LU", {own, n, n}, a.dtype());
    sig.Output("pivots", {own, n}, kLapackInt);
    sig.Output("info", own, kLapackInt);
    sig.Multiplies({own, n, n, n}, 1.0 / 3);
    if (may_be_vectors && !has_vectors) sig.Kernel("solve_for_matrices", {batch, sides});
  }
  return sig.Build();
}

// Raises an error if a matrix has a code other than zero. The result is the codes.
Signature CheckErrors(const OpCall& op) {
  SignatureBuilder sig(op);
  sig.Output("info", BroadcastAll(sig, op));
  sig.cost().result = OpCost::kView;
  return sig.Build();
}

Signature Cross(const OpCall& op) {
  SignatureBuilder sig(op);
  const Factors dims = BroadcastAll(sig, op);
  if (dims.empty()) Fail("the operands need a dim of size 3, but are scalars.");
  sig.info(dims[op.Dim("dim", dims.size())]).kind = kWhole;
  sig.Output("out", dims);
  for (const Operand& input : op.inputs()) sig.LinearIn({input});
  return sig.Build();
}

}  // namespace

void AddLinalgRules(Registry& rules) {
  const std::string checked = ", bool check_errors=False", upper = "Tensor self, bool upper=False";
  rules.Aten("cholesky", upper, With(MatrixFunction, 1.0 / 6, false));
  rules.Aten("linalg_cholesky_ex", upper + checked, With(MatrixFunction, 1.0 / 6, true));
  rules.Aten("cholesky_inverse", upper, With(MatrixFunction, 1.0 / 3, false));
  rules.Aten("linalg_inv_ex", "Tensor x|A" + checked, With(MatrixFunction, 1.0, true));
  rules.Aten("linalg_matrix_exp", "Tensor self", With(MatrixFunction, 6.0, false));
  rules.Aten("_linalg_det", "Tensor x|A", With(Determinant, false));
  rules.Aten("_linalg_slogdet", "Tensor x|A", With(Determinant, true));
  rules.Aten("linalg_lu_factor_ex", "Tensor x|A, bool pivot=True" + checked,
             With(PivotedFactors, false));
  rules.Aten("linalg_ldl_factor_ex", "Tensor self, bool hermitian=False" + checked,
             With(PivotedFactors, true));
  rules.Aten("linalg_lu", "Tensor x|A, bool pivot=True", Lu);
  rules.Aten("lu_unpack",
             "Tensor x|LU_data, Tensor pivots|LU_pivots, bool unpack_data=True, bool "
             "pivot|unpack_pivots=True",
             Lu);
  rules.Aten("_linalg_eigh", "Tensor x|A, str UPLO=L, bool compute_v=True",
             With(Eigen, true, true));
  rules.Aten("linalg_eig", "Tensor self", With(Eigen, false, true));
  rules.Aten("_linalg_eigvals", "Tensor self", With(Eigen, false, false));
  rules.Aten("_linalg_svd",
             "Tensor x|A, bool full_matrices=False, bool compute_uv=True, str? driver", Svd);
  rules.Aten("linalg_pinv", "Tensor self, Operand? atol, Operand? rtol, bool hermitian=False",
             PseudoInverse);
  rules.Aten("linalg_pinv", "Tensor self, Operand rcond, bool hermitian=False", PseudoInverse);
  rules.Aten("linalg_qr", "Tensor x|A, str mode=reduced", Qr);
  rules.Aten("geqrf", "Tensor self", Reflectors);
  rules.Aten("linalg_householder_product", "Tensor input, Tensor tau", Reflectors);
  rules.Aten(
      "ormqr",
      "Tensor self, Tensor tau|input2, Tensor other|input3, bool left=True, bool transpose=False",
      Reflect);

  rules.Aten("_linalg_solve_ex", "Tensor A, Tensor B, bool left=True" + checked,
             With(Solve, kGeneral));
  rules.Aten("cholesky_solve", "Tensor B|self, Tensor A|input2, bool upper=False",
             With(Solve, kFactors));
  rules.Aten("linalg_lu_solve",
             "Tensor A|LU, Tensor pivots, Tensor B, bool left=True, bool adjoint=False",
             With(Solve, kFactors));
  rules.Aten("linalg_ldl_solve", "Tensor A|LD, Tensor pivots, Tensor B, bool hermitian=False",
             With(Solve, kFactors));
  rules.Aten("linalg_solve_triangular",
             "Tensor A|self, Tensor B, bool upper, bool left=True, bool unitriangular=False",
             With(Solve, kTriangle));
  rules.Aten(
      "triangular_solve",
      "Tensor B|self, Tensor A, bool upper=True, bool transpose=False, bool unitriangular=False",
      With(Solve, kTriangleAndCopy));
  rules.Aten("_linalg_check_errors", "Tensor info, str api_name, bool is_matrix", CheckErrors);
  rules.Aten("linalg_cross", "Tensor self, Tensor other, int dim=-1", Cross);
}

}  // namespace spmd
