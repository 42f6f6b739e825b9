"""Rule calls that hold Paddle's own specs. Whoever has one has loaded Paddle already."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from spmd._core import set_paddle_adapter


@functools.cache
def _adapter() -> Callable[..., Any]:
    from spmd._paddle.call import answer

    return answer


set_paddle_adapter(lambda *call: _adapter()(*call))
