"""Calls on Paddle's own specs, for the ops whose `infer_backward` is Paddle's gradient rule."""

import functools
import itertools

import numpy as np

CUBE, IMAGE, VOLUME = [8, 8, 8], [4, 4, 8, 8], [4, 4, 2, 2, 2]
PICKED, MATRIX = [8, 4, 8], [8, 8]


class T:
    """A tensor's shape, among a call's arguments."""

    def __init__(self, *shape):
        self.shape = list(shape)


def tensors(*shapes):
    return [T(*shape) for shape in shapes]


def gradient_calls(paddle):
    same = "EXPLICIT"
    return {
        "argsort": [*tensors(CUBE, CUBE, CUBE), 1, False, False],
        "bmm": tensors(CUBE, CUBE, CUBE),
        "c_embedding": [T(8, 8), T(4, 4), T(4, 4, 8), 0],
        "conv2d_transpose": [
            *tensors(IMAGE, [4, 4, 1, 1], IMAGE),
            *([1, 1], [0, 0], [], [], same, 1, [1, 1], "NCHW"),
        ],
        "conv3d": [
            *tensors(VOLUME, [4, 4, 1, 1, 1], VOLUME),
            *([1, 1, 1], [0, 0, 0], same, 1, [1, 1, 1], "NCDHW"),
        ],
        "cummax": [*tensors(CUBE, CUBE, CUBE), 1, paddle.int64],
        "cummin": [*tensors(CUBE, CUBE, CUBE), -1, paddle.int64],
        "depthwise_conv2d": [
            *tensors(IMAGE, [4, 1, 3, 3], IMAGE),
            *([1, 1], [1, 1], same, 4, [1, 1], "NCHW"),
        ],
        "einsum": [tensors(MATRIX, MATRIX), tensors(MATRIX, MATRIX), T(8, 8), "ij,jk->ik"],
        "expand_as": [T(1, 8), T(*CUBE), CUBE],
        "expand_as_v2": [T(8, 8), T(*CUBE), CUBE],
        "gelu": [*tensors(CUBE, CUBE), True],
        "index_put": [T(8, 8), [T(8)], T(8), T(8, 8), False],
        "index_select": [T(*CUBE), T(4), T(*PICKED), 1],
        "instance_norm": [*tensors(IMAGE, [4], [4], [4, 4], [4, 4], IMAGE), 1e-5],
        "label_smooth": [T(*CUBE), 0.1],
        "mean_all": [T(*CUBE), T()],
        "moe_combine": [T(16, 8), T(8, 2), T(8, 2), T(8, 8)],
        "pad": [T(*CUBE), T(8, 10, 8), [0, 0, 1, 1, 0, 0], 0],
        "put_along_axis": [*tensors(CUBE, PICKED, PICKED, CUBE, CUBE), 1, "assign", True],
        "roi_align": [T(*IMAGE), T(6, 4), T(4), T(6, 4, 2, 2), 2, 2, 1.0, -1, True],
        "roll": [*tensors(CUBE, CUBE), [1], [1]],
        "strided_slice": [T(*CUBE), T(8, 2, 8), [1], [0], [4], [2]],
        "take_along_axis": [*tensors(CUBE, PICKED, PICKED), 1],
        "topk": [*tensors(CUBE, PICKED, PICKED), 4, 1, True, True],
    }


@functools.cache
def _mesh(paddle):
    return paddle.distributed.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "tp"])


def spec(paddle, shape, mapping=None, partial=()):
    core = paddle.base.core
    attr = core.TensorDistAttr()
    attr.process_mesh = _mesh(paddle)
    attr.dims_mapping = mapping or [-1] * len(shape)
    attr._set_partial_dims(list(partial))
    return core.DistTensorSpec(shape, attr)


def view(answer):
    """Each attr as its mapping, with its partial mesh dims after it."""
    if isinstance(answer, list | tuple):
        return [view(each) for each in answer]
    return answer.multi_dims_mapping, sorted(answer._partial_dims())


def placed(paddle, args, mappings):
    """The arguments with specs for tensors. `mappings` gives each one's mapping in turn."""
    mappings = iter(mappings)

    def place(value):
        if isinstance(value, T):
            return spec(paddle, value.shape, next(mappings))
        return [place(each) for each in value] if isinstance(value, list) else value

    return place(args)


def shapes(args):
    flat = itertools.chain(*(each if isinstance(each, list) else [each] for each in args))
    return [each.shape for each in flat if isinstance(each, T)]


def single_cuts(args):
    """Each (tensor, dim), and the mappings in which it alone is cut."""
    ranks = [len(shape) for shape in shapes(args)]
    for tensor, rank in enumerate(ranks):
        for dim in range(rank):
            mappings = [np.full(each, -1) for each in ranks]
            mappings[tensor][dim] = 0
            yield (tensor, dim), [mapping.tolist() for mapping in mappings]
