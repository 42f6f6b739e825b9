"""The arguments of an ATen call with the values and sizes that random samples never have.

Each variant maps the call's tensors to the lists of tensors to try in their place.
"""

import torch


def on_floats(change, tensors):
    return [change(t) if t.is_floating_point() and t.numel() else t for t in tensors]


def on_each_float(change, tensors):
    for index, tensor in enumerate(tensors):
        if tensor.is_floating_point() and tensor.numel():
            yield [*tensors[:index], change(tensor), *tensors[index + 1 :]]


def with_rows_of(value, tensor):
    """Whichever dims an op reduces, short of all, one of its rows holds only `value`."""
    tensor = tensor.clone()
    for dim in (dim for dim, size in enumerate(tensor.shape) if size > 1):
        tensor.select(dim, 0).fill_(value)
    return tensor


def with_first_shards_of(value, tensor):
    """The same for a rank's part of a row, whichever dim is cut in two."""
    tensor = tensor.clone()
    tensor[tuple(slice((size + 1) // 2) for size in tensor.shape)] = value
    return tensor


def with_last(value, tensor):
    tensor = tensor.clone()
    tensor[(-1,) * tensor.ndim] = value
    return tensor


def zeros(tensors, strategies):
    yield on_floats(lambda t: with_rows_of(0, t), tensors)
    yield next(on_each_float(torch.zeros_like, tensors), tensors)


def empty(tensors, strategies):
    """Empties in turn each set of dims that are cut together, so that the shapes still agree."""
    for strategy in strategies:
        cuts = [spec._cuts for spec in strategy.inputs]
        yield [
            tensor.narrow(cut[0][0], 0, 0).clone() if cut else tensor
            for tensor, cut in zip(tensors, cuts, strict=True)
        ]


def ties(tensors, strategies):
    """Two values for each tensor, short enough that the mean of a constant row is exact."""

    def tie(tensor):
        extremes = torch.where(tensor > tensor.float().median(), tensor.max(), tensor.min())
        return extremes.bfloat16().to(tensor.dtype)

    yield on_floats(tie, tensors)


def infinities(tensors, strategies):
    yield from on_each_float(lambda t: with_rows_of(-torch.inf, t), tensors)
    yield from on_each_float(lambda t: with_first_shards_of(-torch.inf, t), tensors)
    yield next(on_each_float(lambda t: with_last(torch.inf, t), tensors), tensors)


def half(tensors, strategies):
    for dtype in (torch.float16, torch.bfloat16):
        yield [t.to(dtype) if t.is_floating_point() else t for t in tensors]


def overflow(tensors, strategies):
    """The first tensor in f16, so large that a few of its squares, or elements, overflow a sum."""
    first, *others = next(half(tensors, strategies))
    if first.is_floating_point() and first.numel():
        fractions = 0.5 + 0.5 * torch.rand(first.shape)
        yield from ([(fractions * largest).half(), *others] for largest in (240, 60_000, -60_000))


VARIANTS = {each.__name__: each for each in (zeros, empty, ties, infinities, half, overflow)}
