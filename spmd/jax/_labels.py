"""Where an equation is: its scope, from JAX's name stack, and its source line."""

from __future__ import annotations

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend import source_info_util

_NUMBERED = re.compile(r"(.+)_(\d+)")
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_LIBRARIES = os.path.dirname(os.path.dirname(jax.__file__)) + os.sep
_MOST_FRAMES = 8


def _names(equation: Any) -> tuple[str, ...]:
    """The name stack, less its transforms and einsum's equations. Each inner jaxpr starts anew."""
    stack = equation.source_info.name_stack.stack
    scopes = (entry.name for entry in stack if type(entry).__name__ == "Scope")
    return tuple(name for name in scopes if name and not re.search(r"->|,|\.\.", name))


def _first_names(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        if names := _names(equation):
            yield names[0]
        elif equation.primitive.name == "remat2":
            yield from _first_names(equation.params["jaxpr"])


@functools.lru_cache(maxsize=4096)  # A scan asks again for each iteration.
def _line(source: Any) -> str | None:
    """The innermost line that is not an installed library's, such as Flax's, if one is near."""
    summary = source_info_util.summarize(source, num_frames=_MOST_FRAMES)
    frames = re.findall(r"^(.*?):(\d+)(?::\d+)? \(", summary, re.MULTILINE)
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return f"{os.path.basename(own[-1][0])}:{own[-1][1]}" if own else None


@dataclass(frozen=True)
class Label:
    scope: str = ""
    line: str | None = None
    # In one of JAX's own functions. Those are traced once, so their lines are some other caller's.
    keeps_line: bool = False
    loop_name: str | None = None  # A name in the stacks within, which the scope has already.

    def inside(self, *names: str) -> Label:
        return replace(self, scope=".".join(filter(None, (self.scope, *names))))

    def of_call(self, name: str, jaxpr: Any) -> Label:
        is_own = _JAX_FOLDER in (jaxpr.debug_info.func_src_info or "")
        is_shown = name.isidentifier() and not name.startswith("_")
        label = replace(self, keeps_line=self.keeps_line or is_own)
        return label.inside(name) if is_shown else label

    def of_iteration(self, body: Any, index: int, is_layer: bool) -> Label:
        """`layers.3` where the scan's body is the module `layers`, and otherwise `scan.3`."""
        names = set(_first_names(body))
        name = names.pop() if len(names) == 1 else None
        scope = f"{name or 'scan'}{'.' if is_layer else '_'}{index}"
        return replace(self.inside(scope), loop_name=name)

    def of_each(self, equations: Sequence[Any]) -> list[Label]:
        """Siblings such as `Block_0` and `Block_1` become the layers `Block.0` and `Block.1`."""
        stacks = [_names(equation) for equation in equations]
        stacks = [names[1:] if names[:1] == (self.loop_name,) else names for names in stacks]
        numbers: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for names in stacks:
            for depth, name in enumerate(names):
                if numbered := _NUMBERED.fullmatch(name):
                    numbers[(*names[:depth], numbered[1])].add(numbered[2])

        def shown(names: tuple[str, ...]) -> Iterator[str]:
            for depth, name in enumerate(names):
                numbered = _NUMBERED.fullmatch(name)
                is_entry = numbered and len(numbers[(*names[:depth], numbered[1])]) > 1
                yield ".".join(name.rsplit("_", 1)) if is_entry else name

        return [
            replace(
                self.inside(*shown(names)),
                line=self.line if self.keeps_line else _line(each.source_info),
            )
            for each, names in zip(equations, stacks, strict=True)
        ]
