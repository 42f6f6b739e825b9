// Infers the cheapest way to run one matmul, with no Python.
#include <iostream>

#include "layout/text.h"
#include "ops/builtin.h"
#include "rule/cheapest.h"
#include "rule/explain.h"

int main() {
  const spmd::MeshPtr mesh = spmd::Mesh::Create({2, 4}, {"dp", "tp"});
  const spmd::Spec x = spmd::ParseSpec("bf16[8@dp, 1024@tp]", mesh);
  const spmd::Spec weight = spmd::ParseSpec("bf16[1024, 4096@tp]", mesh);

  spmd::Arguments arguments;
  arguments.Add(&x.type);
  arguments.Add(&weight.type);
  const auto op =
      std::make_shared<const spmd::Op>(spmd::DefaultRegistry().Get("matmul"), arguments);

  const spmd::Layout* given[] = {&x.layout, &weight.layout};
  const spmd::ShardedOp sharded = {op, mesh, spmd::Cheapest(op->sig, *mesh, {given})};
  std::cout << spmd::ExplainInference(sharded, std::array{x.layout, weight.layout}) << '\n';
}
