#include "ops/common.h"

namespace spmd {
namespace {

// out[..., c] = weight[ids[...], c]. With the rows cut, a rank gives zero for ids that it lacks.
Signature Embedding(const OpCall& op) {
  const Operand &ids = op.input("ids"), &weight = op.input("weight", 2, 2);
  CheckIndices(op, ids);
  const int64_t padding = op.Int("padding_idx", -1);
  if (padding < -1 || (weight.size(0) >= 0 && padding >= weight.size(0))) {
    Fail("padding_idx must be -1, for none, or one of the ", weight.size(0),
         " rows of weight, got ", padding, ".");
  }
  SignatureBuilder sig(op);
  // Scaling gradients by frequency needs the count of each id over the whole batch.
  const Factors batch =
      sig.Add("batch", op.Bool("scale_grad_by_freq") ? kWhole : kMap, ids.shape());
  const Factor rows = Rows(sig, weight, 0), columns = sig.Map("columns");

  sig.Input(ids, batch);
  sig.Input(weight, {rows, columns});
  sig.Output("out", {batch, columns}, weight.dtype());
  sig.LinearIn({weight});
  if (op.has_attr("start_index")) {  // This kernel masks the ids itself.
    sig.Bind("start_index", [rows, start = IntAtLeast(op, "start_index", 0)](const Shard& shard) {
      return start + shard.offset(rows);
    });
  } else {
    LookupKernel(sig, rows, ids, 0);
    sig.Bind("padding_idx", [rows, padding](const Shard& shard) {
      const int64_t local = padding - shard.offset(rows);
      return local >= 0 && local < shard.size(rows) ? local : -1;
    });
  }
  return sig.Build();
}

bool IsSparse(const Op& op) { return op.call.Bool("sparse"); }
bool HasPaddingRow(const Op& op) { return op.call.Int("padding_idx", -1) != -1; }

// For cut rows, Paddle switches to c_embedding, which lacks two of the options.
constexpr PaddlePolicy kEmbeddingPolicy = {
    .cuts = {{.factor = "rows",
              .action = kRefuse,
              .when = IsSparse,
              .reason = "Paddle's kernel for cut rows cannot be sparse"},
             {.factor = "rows",
              .action = kRefuse,
              .when = HasPaddingRow,
              .reason = "Paddle's kernel for cut rows takes no padding_idx"},
             {.factor = "rows", .action = kKeep}},
};

// out[r, c] = sum of grad[..., c] where ids[...] is r.
Signature EmbeddingBackward(const OpCall& op) {
  SignatureBuilder sig(op);
  const Factors batch = sig.Add("batch", op.Bool("scale_grad_by_freq") ? kWhole : kReduce,
                                op.input("indices").shape());
  const Factor columns = sig.Map("columns");
  sig.Input("indices", batch);
  sig.Input("grad_output", {batch, columns});
  sig.Output("out", {sig.Whole(IntAtLeast(op, "num_weights", 0)), columns},
             op.input("grad_output").dtype());
  sig.LinearIn({"grad_output"});
  return sig.Build();
}

// As ATen numbers them.
enum BagMode { kSumMode, kMeanMode, kMaxMode };

// Sums, averages or takes the maximum of the rows in each bag. With the rows cut, a rank adds up
// those that it holds. The last three outputs are bookkeeping for backward.
Signature EmbeddingBag(const OpCall& op) {
  const Operand &weight = op.input("weight", 2, 2), &offsets = op.input("offsets", 1, 1);
  const int64_t count =
      offsets.size(0) > 0 ? offsets.size(0) - op.Bool("include_last_offset") : offsets.size(0);
  const bool adds = op.Int("mode") != kMaxMode && !op.Bool("scale_grad_by_freq");
  SignatureBuilder sig(op);
  const Factor bags = sig.Whole(count), columns = sig.Map("columns");
  const Factor rows = adds ? Rows(sig, weight, 0) : sig.Whole();
  sig.Input(weight, {rows, columns});
  sig.Kernel("bag_lookup", {rows}, {{"rows", rows}, {"takes_mean", op.Int("mode") == kMeanMode}});
  for (const Operand& input : op.inputs().subspan(1)) sig.WholeInput(input);
  sig.Output("out", {bags, columns}, weight.dtype());
  sig.Placeholder("offset2bag", {kUnknownSize}, offsets.dtype());
  sig.Placeholder("bag_size", {kUnknownSize}, offsets.dtype());
  if (op.Int("mode") == kMaxMode) {
    sig.Output("max_indices", {bags, columns}, offsets.dtype());
  } else {
    sig.Placeholder("max_indices", {kUnknownSize}, offsets.dtype());
  }
  return sig.Build();
}

}  // namespace

void AddEmbeddingRules(Registry& rules) {
  rules.Add("embedding lookup_table_v2",
            "Tensor ids|x, Tensor weight, int padding_idx=-1, bool sparse|is_sparse|sparse=False",
            Embedding, kEmbeddingPolicy);
  rules.Add("c_embedding", "Tensor weight, Tensor ids|x, int start_index=0, int vocab_size=-1",
            Embedding, kEmbeddingPolicy);
  rules.Aten("embedding",
             "Tensor weight, Tensor ids|indices, int padding_idx=-1, "
             "bool scale_grad_by_freq=False, bool sparse=False",
             Embedding, kEmbeddingPolicy);
  rules.Aten("embedding_dense_backward",
             "Tensor grad_output, Tensor indices, int num_weights, int padding_idx, "
             "bool scale_grad_by_freq",
             EmbeddingBackward);
  rules.Aten("_embedding_bag _embedding_bag_forward_only",
             "Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, "
             "int mode=0, bool sparse=False, Tensor? per_sample_weights, "
             "bool include_last_offset=False, int padding_idx=-1",
             EmbeddingBag);
}

}  // namespace spmd
