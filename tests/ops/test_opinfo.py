"""A seeded slice of the OpInfo run, and planted faults that show the run can fail."""

import functools
import random

import pytest

from spmd._runtime.kernels.registry import KERNELS, Kernel

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from support import opinfo  # noqa: E402
from support.variants import VARIANTS  # noqa: E402


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, more threads only spin."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


def entries(*names):
    return [info for info in opinfo.infos_with_rules() if info.name in names]


def test_a_seeded_slice_has_no_wrong_value_or_gradient():
    tally = opinfo.check(random.Random(0).sample(opinfo.infos_with_rules(), 120), most_samples=1)

    assert tally.failures() == []
    assert len(tally.ops) > 100
    assert tally.gradients > tally.strategies / 3
    assert set(tally.calls) == {"plain", *VARIANTS}


def has_ties(x):
    return x.numel() > 4 and len(x.unique()) == 2 and bool(x.isfinite().all() and x.all())


def total(local):
    return local.xp.sum(local.widened(local.input("x")), local.kernel_options["axis"].dims)


def count(local):
    return local.kernel_options["axis"].global_size


# Each is `mean`, with a fault that its variant shows.
FAULTS = {
    "plain": lambda local: total(local).detach() / count(local),
    "zeros": lambda local: total(local) / count(local) + 0 * local.input("x").square().sum().sqrt(),
    "empty": lambda local: total(local) / max(count(local), 1),
    "ties": lambda local: total(local) / count(local) + has_ties(local.input("x")),
    "infinities": lambda local: total(local) / count(local) + 0 * total(local),
    "half": lambda local: total(local) / count(local) + (local.input("x").dtype == torch.bfloat16),
    "overflow": lambda local: total(local).to(local.input("x").dtype) / count(local),
}


@pytest.mark.parametrize("variant", FAULTS)
def test_each_variant_finds_its_kind_of_fault(variant, monkeypatch):
    faulty = functools.wraps(KERNELS["mean"].run)(lambda local, axis: FAULTS[variant](local))
    monkeypatch.setitem(KERNELS, "mean", Kernel(faulty))

    tally = opinfo.check(entries("mean"), most_samples=3)

    assert any(line.startswith(variant) for line in tally.failures())


def test_refusals_over_their_bound_fail_the_run(monkeypatch):
    tally = opinfo.check(entries("narrow"))
    assert tally.refused and tally.failures() == []

    monkeypatch.setitem(opinfo.MOST_REFUSED, "aten.narrow", len(tally.refused) - 1)

    assert "over its bound" in tally.failures()[0]


@pytest.mark.parametrize("names", [["softmx"], ["neg", "linalg.lstsq"]], ids=["unknown", "no_rule"])
def test_a_name_that_would_check_nothing_fails_the_run(names, capsys):
    with pytest.raises(SystemExit) as stop:
        opinfo.main(names)

    assert stop.value.code == 2
    assert f"is named {names[-1]}." in capsys.readouterr().err
