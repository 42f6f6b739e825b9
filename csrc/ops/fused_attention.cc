// PyTorch's attention kernels and their backwards, for q of shape [batch, heads, queries,
// features].
#include "ops/attention.h"

namespace spmd {
namespace {

enum Backend { kCpu, kFlash, kEfficient, kCudnn };

// Binds q, k, v and the mask. `kind` is that of the factors along which an operand may be shared,
// whose gradient then sums over them.
struct Fused {
  Fused(const OpCall& op, Backend backend, FactorKind kind) : sig(op) {
    const Operand &q = op.input("query", 4, 4), &k = op.input("key", 4, 4);
    // Backward draws again from the seed that forward returns, which describes one whole call.
    drops = op.Number("dropout_p") > 0;
    const Factor batch = sig.Add("batch", drops ? kWhole : kind, q.size(0));
    const auto [heads, kv_heads] =
        drops ? std::pair(sig.Whole(), sig.Whole()) : Heads(sig, q.size(1), k.size(1), kind);
    if (sig.info(kv_heads).kind == kMap) sig.info(kv_heads).kind = kind;
    // The efficient kernel pads each row of statistics to a multiple of 32.
    const int64_t length = q.size(2), unit = backend == kEfficient ? 32 : 1;
    const bool is_padded = length % unit != 0;
    queries = drops || is_padded || op.Bool("is_causal")
                  ? sig.Whole(length)
                  : sig.Product({sig.Add("queries", kind, length / unit), sig.Whole(unit)});
    const Factor keys = sig.Whole(), features = sig.Whole(), values = sig.Whole();
    query = {batch, heads, queries, features};
    key = {batch, kv_heads, keys, features};
    value = {batch, kv_heads, keys, values};
    out = {batch, heads, queries, values};
    scores = {batch, heads, queries, keys};
    statistics = {
        batch, heads,
        is_padded ? sig.Whole(length < 0 ? length : CeilDiv(length, unit) * unit) : queries};
    if (backend == kCudnn) statistics.push_back(sig.Whole(1));
    if (!op.Bool("compute_log_sumexp", true) && backend == kEfficient) statistics[2] = sig.Whole(0);
    sig.Input(q, query);
    sig.Input(k, key);
    sig.Input("value", value);
    if (op.has_input("mask")) sig.BroadcastInput("mask", scores);
  }

  SignatureBuilder sig;
  bool drops;
  Factor queries;
  Factors query, key, value, out, scores, statistics;
};

Signature Forward(const OpCall& op, Backend backend) {
  if (op.Bool("return_debug_mask"))
    Fail("the debug mask has no rule; pass return_debug_mask=False.");
  const DType dtype = op.input("query").dtype();
  const bool keeps_rows = backend != kEfficient || op.Bool("compute_log_sumexp");
  Fused f(op, backend, keeps_rows ? kMap : kStat);  // Empty statistics lack the queries.
  SignatureBuilder& sig = f.sig;
  sig.Output("out", f.out, dtype);
  sig.Output("logsumexp", f.statistics, StatisticType(dtype));
  const bool takes_ragged = backend == kFlash || backend == kCudnn;
  if (takes_ragged) {
    for (const char* name : {"cum_seq_q", "cum_seq_k"}) sig.Placeholder(name, {0}, DType::kI32);
    for (const char* name : {"max_q", "max_k"}) sig.Placeholder(name, {}, DType::kI64);
  }
  const auto random_state = [&](const char* name, const Shape& shape) {
    const DType type = backend == kFlash ? DType::kU64 : DType::kI64;
    f.drops ? sig.Output(name, sig.Whole(shape), type) : sig.Placeholder(name, shape, type);
  };
  if (backend != kCpu) {
    random_state("seed", backend == kFlash ? Shape{2} : Shape());
    random_state("offset", {});
  }
  if (takes_ragged) sig.Placeholder("debug_mask", {0}, dtype);
  for (Factor width : {f.query[3], f.out[3]}) sig.Multiplies({f.scores, width});
  sig.cost().result = OpCost::kNewTransposed;
  sig.cost().saves = OpCost::kInputsAndOutput;
  if (f.drops) sig.Random();
  return sig.Build();
}

Signature Backward(const OpCall& op, Backend backend) {
  Fused f(op, backend, kReduce);
  SignatureBuilder& sig = f.sig;
  const DType dtype = op.input("query").dtype();
  for (const char* name : {"grad_out", "out"}) sig.Input(name, f.out);
  sig.Input("logsumexp", f.statistics);
  for (const char* name : {"cum_seq_q", "cum_seq_k", "philox_seed", "philox_offset"}) {
    if (op.has_input(name)) sig.WholeInput(name);
  }
  sig.Output("grad_query", f.query, dtype);
  sig.Output("grad_key", f.key, dtype);
  sig.Output("grad_value", f.value, dtype);
  if (const Ints wanted = op.IntList("grad_input_mask");
      wanted.size() == 4 && wanted[3] && op.has_input("mask")) {
    const Operand& mask = op.input("mask");
    sig.Output("grad_bias", AsBroadcast(sig, f.scores, mask.shape()), mask.dtype());
  } else if (backend == kEfficient) {
    sig.Placeholder("grad_bias", {0}, dtype);
  }
  sig.LinearIn({"grad_out"});
  sig.Bind("max_q", [](const Shard& shard) { return shard.output_shape(0)[2]; });
  sig.Multiplies({f.scores, f.query[3]}, 3);  // The scores again, and q's and k's gradients.
  sig.Multiplies({f.scores, f.out[3]}, 2);    // The scores' and v's gradients.
  return sig.Build();
}

// Attention whose scores and mask are functions of a position's four indices and of `captured`.
// Each rank is told where its indices start. `blocks` lists the blocks of keys that each block of
// `block_size` queries sees, in tensors that start [batch, heads, blocks of queries].
Signature FlexAttention(const OpCall& op) {
  const Operand &q = op.input("query", 4, 4), &k = op.input("key", 4, 4);
  const int64_t length = q.size(2), block = IntAtLeast(op, "block_size", 1),
                group = k.size(1) > 0 ? q.size(1) / k.size(1) : 1;
  SignatureBuilder sig(op);
  const Factor batch = sig.Map("batch", q.size(0));
  const auto [heads, kv_heads] = Heads(sig, q.size(1), k.size(1), k.size(1) == 1 ? kMap : kWhole);
  const bool is_one_block = length >= 0 && length <= block;
  const Factor outer = is_one_block          ? sig.Map("queries", length)
                       : length % block == 0 ? sig.Map("queries", length / block)
                                             : sig.Whole(length);
  const int64_t unit = !is_one_block && length % block == 0 ? block : 1;
  const Factor queries = sig.Product({outer, sig.Whole(unit)});
  const Factor keys = sig.Whole(k.size(2)), features = sig.Whole(q.size(3)),
               values = sig.Whole(op.input("value", 4, 4).size(3));
  sig.Input(q, {batch, heads, queries, features});
  sig.BroadcastInput(k, {batch, kv_heads, keys, features}, 1);
  sig.BroadcastInput("value", {batch, kv_heads, keys, values}, 1);
  for (const Operand& table : op.inputs("blocks")) {
    if (table.rank() < 3) Fail(op.NameOf(table), " must have rank 3 or 4, got ", table.rank(), ".");
    const Factor rows = length == block * table.size(2) && !is_one_block ? outer : sig.Whole();
    sig.BroadcastInput(table, {batch, heads, rows, sig.Whole(table.shape().from(3))}, 2);
  }
  for (const Operand& input : op.inputs("captured")) sig.WholeInput(input);
  sig.Output("out", {batch, heads, queries, values}, q.dtype());
  for (const char* name : {"logsumexp", "max_scores"}) {
    sig.Output(name, {batch, heads, queries}, StatisticType(q.dtype()));
  }
  const auto starts_at = [&](const char* param, Factor factor, int64_t scale) {
    sig.info(factor).needs_contiguous = true;
    sig.Bind(param, [=, first = IntAtLeast(op, param, 0)](const Shard& shard) {
      return first + scale * shard.offset(factor);
    });
  };
  starts_at("first_batch", batch, 1);
  k.size(1) == 1 ? starts_at("first_head", heads, 1) : starts_at("first_head", kv_heads, group);
  starts_at("first_query", outer, unit);
  for (Factor width : {features, values}) sig.Multiplies({batch, heads, queries, keys, width});
  sig.cost().saves = OpCost::kInputsAndOutput;
  return sig.Build();
}

}  // namespace

void AddFusedAttentionRules(Registry& rules) {
  const auto add = [&](const char* name, Backend backend, const std::string& forward,
                       const std::string& backward) {
    const std::string op = Cat("_scaled_dot_product_", name),
                      qkv = "Tensor query, Tensor key, Tensor value, ";
    const char* grad = backend == kEfficient ? "Tensor grad_out|grad_out_, " : "Tensor grad_out, ";
    rules.Aten(op, qkv + forward + ", float? scale", With(Forward, backend));
    rules.Aten(op + "_backward", grad + qkv + backward + ", float? scale", With(Backward, backend));
  };
  const std::string options = "float dropout_p=0, bool is_causal=False",
                    debug = ", bool return_debug_mask=False", bias = "Tensor? mask|attn_bias, ",
                    biased = bias + "bool compute_log_sumexp, " + options,
                    results = "Tensor out, Tensor logsumexp, ",
                    seeds = "Tensor? philox_seed, Tensor? philox_offset",
                    ragged = "Tensor? cum_seq_q, Tensor? cum_seq_k, int max_q, int max_k, ",
                    masked = options + ", Tensor? mask|attn_mask";
  add("flash_attention_for_cpu", kCpu, masked, results + masked);
  add("flash_attention", kFlash, options + debug, results + ragged + options + ", " + seeds);
  add("efficient_attention", kEfficient, biased,
      bias + results + seeds + ", float dropout_p=0, int[] grad_input_mask, bool is_causal=False");
  add("cudnn_attention", kCudnn, biased + debug, results + seeds + ", " + bias + ragged + options);

  for (const char* captured : {"Tensor[] captured, ", ""}) {
    rules.Add("flex_attention",
              Cat("Tensor query, Tensor key, Tensor value, Tensor[] blocks, ", captured,
                  "int block_size=128, int first_batch=0, int first_head=0, int first_query=0"),
              FlexAttention);
  }
}

}  // namespace spmd
