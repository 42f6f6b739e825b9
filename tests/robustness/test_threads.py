import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import spmd

MESH = spmd.make_mesh(a=2, b=2)
X, Y = MESH.spec("f32[4@a, 4]"), MESH.spec("f32[4, 4@b]")


def test_threads_get_right_answers_while_another_registers_rules():
    texts = {"m k, k n -> m n": "f32[4@a, 4@b]", "m k, k n -> n m": "f32[4@b, 4@a]"}
    spmd.register_rule("swapped", next(iter(texts)))
    graph = spmd.trace(lambda x, y: spmd.ops.swapped(x, y) @ y, X, Y)
    plan = spmd.optimize(graph, MESH, pins={"x": "[a, _]"})

    def register():
        for i in range(2000):
            spmd.register_rule("swapped", list(texts)[i % 2])

    def infer():
        rule = spmd.get_spmd_rule("matmul")
        for i in range(2000):
            assert str(spmd.infer("swapped", X, Y).outputs[0]) in texts.values()
            assert rule.infer_forward(X, Y, False, bool(i % 2))[1][0].dims_mapping == [
                0,
                -1 if i % 2 else 1,
            ]
            assert i % 100 or spmd.optimize(graph, MESH, pins={"x": "[a, _]"}) == plan

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            for future in [pool.submit(work) for work in (register, infer, infer, infer)]:
                future.result()
    finally:
        sys.setswitchinterval(interval)


def test_a_rule_that_raises_gives_its_own_error_and_leaves_the_registry_usable():
    spmd.register_rule("raises", lambda op: 1 / 0)

    for call in (
        lambda: spmd.infer("raises", X),
        lambda: spmd.get_spmd_rule("raises").infer_forward(X),
    ):
        with pytest.raises(ZeroDivisionError):
            call()

    spmd.register_rule("raises", "m n -> m n")
    assert spmd.infer("raises", X).outputs == [X]


def test_answers_are_ordinary_objects_of_their_own():
    rule = spmd.get_spmd_rule("matmul")
    for _ in range(4):  # From the third call on, the cache answers.
        _, [attr] = rule.infer_forward(X, Y, False, False)
        assert attr.dims_mapping == [0, 1]
        attr.dims_mapping = [-1, -1]
    spec = spmd.infer("matmul", X, Y).outputs[0]
    part, references = spec.dist_attr, [weakref.ref(attr), weakref.ref(spec)]

    del attr, spec
    assert part.dims_mapping == [0, 1]
    del part
    gc.collect()

    assert [reference() for reference in references] == [None, None]
