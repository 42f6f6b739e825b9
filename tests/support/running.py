"""Checks of a training loop's surroundings, which every one of four gloo processes runs."""

import contextlib
import copy
import functools
import gc
import random
import warnings
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import spmd
from spmd._runtime.shards import Extent
from spmd.torch._exchange import follow, route
from spmd.torch._groups import Groups
from spmd.torch._verify import Traffic
from support import architectures
from support.distributed import (
    assert_same,
    assert_same_state,
    assert_same_step,
    descend,
    meshes,
    run_each,
)
from support.layouts import random_layout
from support.programs import HONOURED

DATA = {"x": "[dp, _]"}
TENSOR = {"up.weight": "[tp, _]", "down.weight": "[_, tp]"}
FSDP = {**DATA, "up.weight": "[dp, _]", "down.weight": "[dp, _]"}
MEGATRON = {"input_ids": "[dp, _]", "*.o_proj.weight": "[_, tp]", "*.down_proj.weight": "[_, tp]"}
SCHEDULE = {"scale": 1.0, "step": 0}
CHECKS = {}


def check(*variants):
    def add(function):
        for variant in variants or [None]:
            name = f"{function.__name__}-{variant}" if variants else function.__name__
            CHECKS[name] = functools.partial(function, variant) if variants else function

    return add


class Mlp(nn.Module):
    def __init__(self, seed=0, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.up, self.down, self.drop = nn.Linear(8, 12), nn.Linear(12, 8), nn.Dropout(dropout)
        self.offset, self.scale = torch.randn(8), 1.0
        torch.manual_seed(0)

    def forward(self, x):
        hidden = self.down(self.drop(self.up(x).tanh())) + self.offset
        return (hidden - x).square().mean() * self.scale * SCHEDULE["scale"]


def rows(seed=0, count=4):
    return {"x": torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))}


def shard(module, pins, batch=None, on=None):
    mesh, devices = on or meshes(dp=2, tp=2)
    graph = spmd.torch.capture(module, (), batch or rows())
    return spmd.torch.parallelize(module, spmd.propagate(graph, mesh, pins, training=True), devices)


@functools.cache
def captured(dropout, count):
    module = Mlp(dropout=dropout)
    return module, spmd.torch.capture(module, (), rows(count=count))


def sharded_mlp(pins, dropout=0.0, count=4):
    """As `shard` gives it, with one capture for many checks."""
    (module, graph), (mesh, devices) = captured(dropout, count), meshes(dp=2, tp=2)
    return spmd.torch.parallelize(module, spmd.propagate(graph, mesh, pins, training=True), devices)


def train(model, optimizer, batch, steps):
    losses = []
    for _ in range(steps):
        result = model(**batch)
        loss = result if torch.is_tensor(result) else result.loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, weight_decay=0.1)


# Replicas.


@check()
def ranks_built_from_different_seeds_take_the_first_ranks_weights(_):
    with pytest.warns(UserWarning, match="all take those of rank 0"):
        model = shard(Mlp(seed=dist.get_rank()), DATA | TENSOR)

    assert_same_step(model, Mlp(), [rows(), rows()])


@check()
def weights_that_only_the_first_rank_holds_are_sent(_):
    with torch.device("meta" if dist.get_rank() else "cpu"):
        module, batch = Mlp(), {"x": torch.empty(4, 8)}
    plain = Mlp()
    module.offset = plain.offset = 0

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "parallelize")
        model = shard(module, FSDP, batch)

    assert_same_step(model, plain, [rows(), rows()])


@check("loaded", "edited")
def weights_that_differ_on_one_rank_are_refused_on_all(how, _):
    model = sharded_mlp(DATA)
    if how == "loaded":
        model(**rows())
        model.load_state_dict(Mlp(seed=dist.get_rank() == 3).state_dict())
    elif dist.get_rank() == 3:
        model.down.bias.detach().to_local()[5] += 1e-6

    with pytest.raises(
        spmd.ShardingError, match=r'running\.py:\d+: the .*weight "down\.bias" differs'
    ):
        model(**rows())


@check()
def weights_that_part_in_training_give_a_warning(_):
    model = sharded_mlp(DATA)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1 + dist.get_rank()), rows(), 1)

    with pytest.warns(UserWarning, match='the trained weight "down.bias" differs between ranks'):
        model(**rows())


class Unordered(Mlp):
    """Makes two tables in an order that depends on the process, as a loop over a set does."""

    def forward(self, x):
        order = (2, 3) if dist.get_rank() % 2 else (3, 2)
        tables = {step: (torch.arange(8.0) * step).cos() for step in order}
        return (self.down(self.up(x * tables[2])) * tables[3]).sum()


@check()
def ranks_may_order_their_ops_differently_unless_they_would_exchange_other_tensors(_):
    (mesh, devices), module, batch = meshes(dp=2, tp=2), Unordered(), {"x": rows()["x"]}
    graph = spmd.torch.capture(module, (), batch)
    plan = spmd.propagate(graph, mesh, FSDP, training=True)
    gathered = {"mul": "[tp]", "mul_1": "[tp]", "cos": "[_]", "cos_1": "[_]"}

    assert_same_step(spmd.torch.parallelize(module, plan, devices), module, [batch, batch])
    with pytest.raises(spmd.ShardingError, match="has another plan"):
        spmd.torch.parallelize(module, spmd.propagate(graph, mesh, gathered), devices)


@check()
def a_constant_that_differs_in_python_is_refused(_):
    module = Mlp()
    module.scale = 1.0 + dist.get_rank()

    with pytest.raises(spmd.ShardingError, match="has another plan"):
        shard(module, DATA)


@check(0, 11)
def whole_inputs_that_differ_are_refused_in_that_very_call(good_calls, _):
    model, plain = sharded_mlp(DATA, count=4096), Mlp()
    for step in range(good_calls):
        model(**rows(step, 4096))
    shuffled = {"x": rows(count=4096)["x"].roll(int(dist.get_rank() == 2), 0)}

    with pytest.raises(
        spmd.ShardingError, match=r'running\.py:\d+: the input "x" differs.*DTensor'
    ):
        model(**shuffled)

    assert_same_step(model, plain, [rows(1, 4096), rows(1, 4096)])


@check()
def each_ranks_own_rows_go_in_as_a_dtensor(_):
    (_, devices), x = meshes(dp=2, tp=2), rows()["x"]
    model, placements = sharded_mlp(DATA | TENSOR), [Shard(0), Replicate()]
    own = x.chunk(2)[devices.get_local_rank("dp")]

    assert_same("the loss", model(DTensor.from_local(own, devices, placements)), Mlp()(x))
    with pytest.raises(spmd.ShardingError, match='the input "x" differs'):
        model(DTensor.from_local(own + dist.get_rank(), devices, placements))


@check()
def the_check_adds_no_traffic_and_leaves_the_store_as_it_was(_):
    model, store = sharded_mlp({}), dist.distributed_c10d._get_default_store()
    counts = []
    for _ in range(2):
        with Traffic() as traffic:
            for _ in range(10):
                model(**rows())
        dist.barrier()
        counts.append(store.num_keys())
        dist.barrier()

    assert (traffic.calls, counts[0]) == (0, counts[1])


# The loop.


@check()
def item_is_the_loss(_):
    loss, wanted = sharded_mlp(DATA)(**rows()), Mlp()(**rows()).item()

    if dist.get_rank() == 1:  # No other rank needs to take part.
        assert [loss.item(), (loss / 4).detach().item() * 4] == pytest.approx([wanted] * 2)


@check()
def dropout_continues_after_a_resume_though_ranks_are_seeded_apart(_):
    old, new = (sharded_mlp({"down.weight": "[tp, _]"}, dropout=0.5) for _ in range(2))
    torch.manual_seed(dist.get_rank())
    first, generator = [old(**rows()).item() for _ in range(2)], torch.get_rng_state()
    wanted = [old(**rows()).item() for _ in range(2)]

    torch.set_rng_state(generator)
    got, everyone = [new(**rows()).item() for _ in range(2)], [None] * 4
    dist.all_gather_object(everyone, got)

    assert everyone == [wanted] * 4 and len({*first, *wanted}) == 4


@check()
def a_module_that_draws_nothing_leaves_the_generator_alone(_):
    model, before = shard(Mlp(dropout=0.5).eval(), DATA), torch.get_rng_state()

    model(**rows())

    assert torch.equal(torch.get_rng_state(), before)


LAYOUTS = ["[(3,tp), _]", "[(3,tp), dp]", "[(tp,dp), _]", "[(3,dp,tp), _]", "[tp, _]{sum:dp}"]


@check(*LAYOUTS)
def optimizer_state_resumes_under_another_layout(layout, folder):
    with warnings.catch_warnings():  # DTensor cannot express one of them.
        warnings.simplefilter("ignore")
        models = [sharded_mlp({"up.weight": text}) for text in (layout, "[_, (2,tp)]", layout)]
    optimizers, plain, losses = list(map(adam, models)), Mlp(), []

    for index, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
        path = Path(folder, f"{LAYOUTS.index(layout)}-{index}")
        if index:
            weights, moments = get_state_dict(model, optimizer)
            dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=path)
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        losses += train(model, optimizer, rows(), 2)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=Path(folder, f"{LAYOUTS.index(layout)}-{index + 1}"))

    assert losses == pytest.approx(train(plain, adam(plain), rows(), 6), rel=1e-4)


@check("own", "whole")
def a_new_optimizer_loads_strided_state(kind, _):
    old, new, plain = *(sharded_mlp({"up.weight": "[(3,tp), _]"}) for _ in range(2)), Mlp()
    old_optimizer, new_optimizer = adam(old), adam(new)
    losses = train(old, old_optimizer, rows(), 2)

    if kind == "own":
        new.load_state_dict(old.state_dict())
        new_optimizer.load_state_dict(copy.deepcopy(old_optimizer.state_dict()))
    else:
        options = StateDictOptions(full_state_dict=True)
        weights, moments = get_state_dict(old, old_optimizer, options=options)
        set_state_dict(
            new, new_optimizer, model_state_dict=weights, optim_state_dict=moments, options=options
        )

    losses += train(new, new_optimizer, rows(), 2)
    assert losses == pytest.approx(train(plain, adam(plain), rows(), 4), rel=1e-4)


@check("data", "fsdp")
def a_saved_weight_may_not_change_before_backward(kind, _):
    model, plain = sharded_mlp({"data": DATA, "fsdp": FSDP}[kind]), Mlp()
    for module in (model, plain):
        losses = [module(**rows()) for _ in range(2)]
        with torch.no_grad():
            module.down.bias.mul_(2)  # Backward does not read it.
        losses[0].backward()
        with torch.no_grad():
            module.down.weight.mul_(2)

        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            losses[1].backward()

    assert_same_state(model, plain)


@check()
def two_calls_that_write_a_buffer_share_one_backward(_):
    program = HONOURED["buffer_overwritten_after_use"]
    model, plain = shard(program.build(), DATA), program.build()

    for module in (model, plain):
        module(**rows(1)).add_(1).backward(inputs=[module.a.bias])
        first, second = module(**rows(2)), module(**rows(3))
        (first + 2 * second).backward()

    assert_same_state(model, plain)


@check()
def create_graph_is_refused(_):
    model = sharded_mlp(DATA)

    with pytest.raises(spmd.ShardingError, match=r"running\.py:\d+: .*create_graph"):
        torch.autograd.grad(model(**rows()), model.up.weight, create_graph=True)


@check()
def arguments_that_share_written_memory_are_refused(_):
    program, x = HONOURED["argument_written_in_place"], torch.ones(8, 8)
    model = shard(program.build(), DATA, program.example())

    model(x[:4], x[4:])
    with pytest.raises(spmd.ShardingError, match=r"programs\.py:\d+: .* shares its memory"):
        model(x[:4], x[2:6])


@check()
def settings_changed_after_capture_are_honoured_or_refused(_):
    (mesh, devices), module = meshes(dp=2, tp=2), Mlp()
    plan = spmd.propagate(spmd.torch.capture(module, (), rows()), mesh, DATA, training=True)
    model = spmd.torch.parallelize(module, plan, devices)

    with mock.patch.dict(SCHEDULE, step=1):
        model.epoch = module.epoch = 1  # The module's code reads none of these.
        model(**rows())
    with mock.patch.dict(SCHEDULE, scale=2.0), pytest.raises(spmd.ShardingError) as refusal:
        model(**rows())
    refusal.match(r"running\.py:\d+: SCHEDULE\['scale'\] has changed")
    with pytest.raises(spmd.ShardingError, match=r'running\.py:\d+: "p" is set here'):
        model.drop.p = 0.1
    with mock.patch.object(module, "scale", 2.0), pytest.raises(spmd.ShardingError) as refusal:
        model(**rows())
    refusal.match(r"running\.py:\d+: self\.scale has changed")
    for register, owner in (
        (module.up.register_forward_hook, 'the original "up"'),
        (module.register_forward_pre_hook, "the original"),
        (module.up.register_full_backward_hook, 'the original "up"'),
        (module.up.weight.register_hook, 'the original "up.weight"'),
        (nn.modules.module.register_module_forward_hook, "every module"),
    ):
        with register(lambda *_: None), pytest.raises(spmd.ShardingError) as refusal:
            model(**rows())
        refusal.match(rf"running\.py:\d+: this hook on {owner} would not run")
    with FlopCounterMode(display=False):  # Its hooks only watch.
        model(**rows())
    model.up.register_forward_hook(lambda *_: None)
    with pytest.raises(spmd.ShardingError, match=r'running\.py:\d+: this hook on "up"'):
        model(**rows())
    module.scale = 3.0
    with pytest.raises(spmd.ShardingError, match="another graph"):
        spmd.torch.parallelize(module, plan, devices)


@check()
def a_hook_removed_after_parallelize_is_noticed(_):
    (mesh, devices), module = meshes(dp=2, tp=2), Mlp()
    with module.up.register_forward_hook(lambda _, __, y: 2 * y):
        plan = spmd.propagate(spmd.torch.capture(module, (), rows()), mesh, DATA, training=True)
        model = spmd.torch.parallelize(module, plan, devices)
        model(**rows())

    with pytest.raises(spmd.ShardingError, match='a hook on the original "up" has been removed'):
        model(**rows())


class Distilled(Mlp):
    def __init__(self):
        super().__init__()
        self.teachers = [nn.Linear(8, 8).requires_grad_(False)]  # A list hides it from PyTorch.

    def forward(self, x):
        return super().forward(x) + self.teachers[0](x).mean()


@check()
def a_constant_that_is_written_after_capture_is_refused(_):
    module = Distilled()
    model = shard(module, DATA)

    module.teachers[0].weight.mul_(0.9)

    with pytest.raises(spmd.ShardingError, match=r"running\.py:\d+: .* has changed since capture"):
        model(**rows())


@check()
def the_original_weights_can_be_freed(_):
    module = Mlp()
    model, weight = shard(module, FSDP), weakref.ref(module.up.weight)

    del module
    gc.collect()

    assert weight() is None
    with torch.autocast("cpu", torch.bfloat16):
        assert_same("the loss", model(**rows()), Mlp()(**rows()), 0.01)


# Modes around the call.


class Counting(Mlp):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        if torch.is_grad_enabled():
            self.steps.add_(1)
        return super().forward(x) * self.steps


@check()
def code_that_asks_for_the_grad_mode_gets_the_callers(_):
    model, plain = shard(Counting(), FSDP), Counting()

    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert_same("the loss", model(**rows()), plain(**rows()))


@check("kept", "changed")
def a_closure_over_the_module_never_gives_its_first_weights(original, _):
    module, plain = Mlp(), Mlp()
    for each in (module, plain):
        del each.drop
        each.drop = lambda hidden, each=each: hidden * each.up.bias
    model = shard(module, DATA)
    assert_same_step(model, plain, [rows(), rows()])
    descend(model, plain)

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        if original == "kept":
            assert_same("the loss", model(**rows()), plain(**rows()), 0.002)
        else:
            module.eval()
            with pytest.raises(spmd.ShardingError, match="through a closure"):
                model(**rows())


@check()
def a_plan_that_is_not_for_training_does_not_swallow_a_gradient(_):
    (mesh, devices), (module, graph) = meshes(dp=2, tp=2), captured(0.0, 4)
    model = spmd.torch.parallelize(module, spmd.propagate(graph, mesh, DATA), devices)

    assert not model(**rows()).requires_grad
    with pytest.raises(spmd.ShardingError, match="not for training"):
        model(rows()["x"].requires_grad_()).backward()


@check()
def autocast_around_the_call_is_followed(_):
    plain, batch = architectures.build("llama")
    model = shard(copy.deepcopy(plain), MEGATRON, batch)

    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = model(**batch), plain(**batch)
    got.loss.backward()
    wanted.loss.backward()

    assert_same("the logits", got.logits, wanted.logits, 0.05)
    assert_same_state(model, plain, 0.1)


@check()
def autocast_around_the_capture_is_not_kept(_):
    with torch.autocast("cpu", torch.bfloat16):
        model = shard(Mlp(), FSDP)

    assert_same_step(model, Mlp(), [rows(), rows()])


@check()
def autocast_inside_a_module_from_the_meta_device(_):
    program = HONOURED["autocast_inside_no_grad_inside_autocast"]
    with torch.device("meta"):
        ghost, batch = program.build(), {"x": torch.empty(4, 8)}
    model, plain = shard(ghost, DATA, batch), program.build()
    model.load_state_dict(plain.state_dict())

    assert_same("the loss", model(**rows()), plain(**rows()), 1e-6)


@check(False, True)
def checkpointed_layers_train_under_a_frozen_embedding(is_reentrant, _):
    (module, batch), (plain, _) = architectures.build("llama"), architectures.build("llama")
    for each in (module, plain):
        each.train().model.embed_tokens.requires_grad_(False)
        each.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        each.enable_input_require_grads()
    model = shard(module, MEGATRON, batch)

    for each in (model, plain):
        each(**batch).loss.backward()

    assert_same_state(model, plain)


@check()
def an_exported_program_trains(_):
    (mesh, devices), plain = meshes(dp=2, tp=2), Mlp()
    program = torch.export.export(Mlp(), (), rows())
    plan = spmd.propagate(spmd.torch.capture(program), mesh, DATA | TENSOR, training=True)

    assert plan["up.linear"] == mesh.spec("f32[4@dp, 12@tp]")
    assert_same("the loss", spmd.torch.simulate(program, plan, **rows()), plain(**rows()))
    assert_same_step(spmd.torch.parallelize(program, plan, devices), plain, [rows(), rows()])


# Process groups.


@contextlib.contextmanager
def no_new_groups():
    with mock.patch.object(
        dist.distributed_c10d, "_new_group_with_tag", side_effect=AssertionError
    ):
        yield


@check()
def slices_of_a_mesh_train_their_own_models(_):
    _, devices = meshes(pp=2, dp=2)
    stage = devices.get_local_rank("pp")
    on = spmd.make_mesh(dp=2), devices["dp"]

    with no_new_groups():
        for _ in range(1 + stage):  # The slices need not keep in step.
            model, plain = shard(Mlp(stage), FSDP if stage else DATA, on=on), Mlp(stage)
            for step in range(2 + stage):
                assert_same_step(model, plain, [rows(stage + step), rows(stage + step)])
                descend(model, plain)


@check("slice", "reversed")
def every_reshard_is_right_on_a_mesh_that_is_a(kind, _):
    """A slice is stood in for by a job that claims to be larger."""
    rng, mesh = random.Random(0), spmd.make_mesh(dp=2, tp=2)
    devices = meshes(dp=2, tp=2)[1]
    if kind == "reversed":
        devices = dist.DeviceMesh("cpu", [[3, 1], [2, 0]], mesh_dim_names=("dp", "tp"))
    groups, kinds = Groups(mesh, devices), set()
    with contextlib.ExitStack() as stack:
        if kind == "slice":
            stack.enter_context(no_new_groups())
            stack.enter_context(mock.patch.object(dist, "get_world_size", return_value=8))
        for index, shape in enumerate([(8, 12), (7, 3)] * 100):
            values = torch.arange(shape[0] * shape[1]).view(shape)
            plain = mesh.spec(f"i64{list(shape)}")
            before, after = (
                plain._placed(mesh, random_layout(rng, mesh, shape, partial, strided=True))
                for partial in ("sum", None)
            )
            if index == 0:
                before, after = mesh.spec("i64[8, 12]{sum:dp,tp}"), plain
            local = Extent(before, groups.rank).take_from(values)
            local = follow(route(groups, before._reduced, before), local)

            result = follow(route(groups, before, after), local)

            assert torch.equal(result, Extent(after, groups.rank).take_from(values)), (
                before,
                after,
            )
            kinds |= {c.kind for c in spmd.reshard_steps(before, after) if len(c.axes) == 2}
    assert kinds == {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute"}


class FirstCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.by_group, self.all = {}, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            self.by_group.setdefault(dist.ProcessGroup.unbox(boxed).group_name, op.__name__)
            self.all.append(op.__name__)
        return op(*args, **(kwargs or {}))


@check()
def all_of_a_group_join_its_first_call(_):
    """Swapping two axes leaves the ranks on the diagonal with nothing to send."""
    (mesh, devices), x = meshes(dp=2, tp=2), torch.zeros(2, 2)

    with FirstCalls() as calls:
        steps = route(
            Groups(mesh, devices), mesh.spec("f32[4@dp, 4@tp]"), mesh.spec("f32[4@tp, 4@dp]")
        )
        follow(steps, x)

    assert list(calls.by_group.values()) == ["allreduce_.default"]
    assert ("send.default" in calls.all) == (dist.get_rank() in (1, 2))


def distilgpt2_resumes_with_the_losses_of_a_run_that_never_stopped(folder):
    """Returns both runs' losses."""
    ids = torch.randint(50257, (4, 16), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    pins = {"input_ids": "[dp, _]", "*.c_proj.weight": "[tp, _]", "*.wte.weight": "[tp, _]"}
    module = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    mesh, devices = meshes(dp=2, tp=2)
    plan = spmd.propagate(spmd.torch.capture(module, (), batch), mesh, pins, training=True)

    def start():
        model = spmd.torch.parallelize(module, plan, devices)
        torch.manual_seed(0)
        return model, torch.optim.AdamW(model.parameters(), lr=1e-4)

    def state(model, optimizer):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "generator": torch.get_rng_state()}

    run = start()
    first = train(*run, batch, 2)
    dcp.save(state(*run), checkpoint_id=folder)
    unbroken = first + train(*run, batch, 2)

    run = start()
    saved = state(*run)
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(*run, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    torch.set_rng_state(saved["generator"])
    return unbroken, first + train(*run, batch, 2)


def run_all(folder):
    return run_each(CHECKS, folder)
