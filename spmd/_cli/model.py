"""MODEL: a built-in name, a Hugging Face name, folder or config.json, or a .pt2 file."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import importlib.util
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from rich.console import Console

from spmd import models
from spmd._core import ShardingError, make_mesh
from spmd._graph import Graph
from spmd._plan.plan import load_plan
from spmd._plan.propagate import propagate
from spmd._report.terminal import line
from spmd._text import files
from spmd._text.names import unknown
from spmd.models._config import check_size

# The weights that Megatron cuts along their input features, and that dim of each.
_ROW_PARALLEL = {
    "o_proj": 1,
    "down_proj": 1,
    "out_proj": 1,
    "output.dense": 1,
    "c_proj": 0,
    "wo": 1,
    "o": 1,
    "fc2": 1,
}


def add_arguments(parser: argparse.ArgumentParser, batch_default: str | None) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help=f"a Hugging Face name, folder or config.json, a .pt2 file, or one of: "
        f"{', '.join(models.names())}",
    )
    if batch_default:
        parser.add_argument(
            "--batch",
            type=int,
            help=f"sequences in a step, over all devices (default: {batch_default})",
        )
        parser.add_argument("--seq", type=int, help="default: the model's longest, up to 8192")


@contextlib.contextmanager
def progress(text: str, is_brief: bool = False) -> Iterator[None]:
    """A spinner on a terminal. Elsewhere one line, unless the work is brief."""
    if sys.stderr.isatty():
        with Console(stderr=True).status(line(text)):
            yield
    else:
        if not is_brief:
            print(f"{text} ...", file=sys.stderr, flush=True)
        yield


def require(purpose: str, *packages: str) -> None:
    for package in packages:
        if package not in sys.modules and importlib.util.find_spec(package) is not None:
            continue
        if sys.modules.get(package) is None:
            extra = "torch" if packages == ("torch",) else "hf"
            raise ImportError(
                f"{purpose} needs {package}, which is not installed. Install it with: "
                f"pip install {'torch' if extra == 'torch' else 'torch transformers'} (the extra "
                f'"spmd[{extra}]")'
            )


def built_in(text: str) -> str | None:
    return text.strip().lower() if text.strip().lower() in models.names() else None


def is_exported(text: str) -> bool:
    return text.lower().endswith(".pt2")


def _download_config(name: str) -> str:
    require("a Hugging Face name", "huggingface_hub")
    from huggingface_hub import hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        with progress(f"Fetching the config of {name}"):
            return str(hf_hub_download(name, "config.json"))
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ShardingError(
            f'"{name}" is no file here, and Hugging Face gave no config.json for it: {cause:.160} '
            "For a gated model, log in first, or pass the path of its config.json."
        ) from error


def read_config(text: str) -> dict[str, Any]:
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        path = os.path.join(path, "config.json")
    elif not os.path.exists(path) and not text.lower().endswith(".json"):
        near = unknown("built-in model, file or folder", text, models.names())
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text.strip()):
            raise ShardingError(
                f'{near} A Hugging Face name has its owner in front, as in "openai-community/gpt2".'
            )
        path = _download_config(text.strip())
    fields = files.parse_json(path, files.read_text(path, most_mib=64))
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise ShardingError(f'{path} is not a Hugging Face config: it has no "model_type".')
    for key in ("num_hidden_layers", "n_layer", "num_layers"):
        if type(fields.get(key)) is int:
            check_size(f"{path}: {key}", fields[key], 4096)
    return fields


def _cached(key: list[Any], packages: list[str], capture: Callable[[], Graph]) -> Graph:
    """A graph is stored as its plan for one device. A cache that cannot be used is passed over."""
    key = [*key, *map(metadata.version, ("spmd", *packages))]
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("SPMD_CACHE") or Path(home, "spmd"))
    path = folder / f"{digest[:32]}.json"
    with contextlib.suppress(ShardingError):
        return load_plan(path).graph
    graph = capture()
    with contextlib.suppress(OSError, ShardingError):
        folder.mkdir(parents=True, exist_ok=True)
        propagate(graph, make_mesh(one=1), {}).save(path)
    return graph


def _from_exported(path: str) -> Graph:
    try:
        status = os.stat(path)
    except OSError as error:
        raise ShardingError(f"cannot read {path}: {error.strerror}.") from None
    require("a .pt2 file", "torch")

    def run() -> Graph:
        with progress(f"Capturing {path}"):
            from spmd.torch import capture
            from spmd.torch._exported import load_exported

            return capture(*load_exported(path))

    return _cached(
        [os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns],
        ["torch"],
        run,
    )


def _from_config(text: str, batch: int, seq: int | None, dtype: str, training: bool) -> Graph:
    fields = read_config(text)
    require("a Hugging Face model", "torch", "transformers")

    def run() -> Graph:
        with progress(f"Capturing {text}, which takes seconds to minutes and is then cached"):
            import torch

            from spmd.torch import _hugging_face, capture

            with torch.device("meta"):
                model = _hugging_face.make_model(
                    _hugging_face.make_config(fields), getattr(torch, dtype)
                )
                inputs = _hugging_face.make_inputs(model, batch, seq)
            return capture(model.train(training), (), inputs)

    return _cached([fields, batch, seq, dtype, training], ["torch", "transformers"], run)


def load(args: argparse.Namespace, default_batch: int, precision: str, training: bool) -> Graph:
    for flag in ("batch", "seq"):
        if getattr(args, flag) is not None:
            check_size(f"--{flag}", getattr(args, flag))
            if is_exported(args.model):
                raise ShardingError(
                    f"--{flag} does not apply to a .pt2 file, whose shapes are fixed."
                )
    batch = args.batch or default_batch
    if built_in(args.model):
        return models.load(args.model, batch, args.seq)
    if is_exported(args.model):
        graph = _from_exported(os.path.expanduser(args.model))
        graph._name = Path(args.model).stem
    else:
        dtype = {"f64": "float64", "f32": "float32", "f16": "float16"}.get(precision, "bfloat16")
        graph = _from_config(args.model, batch, args.seq, dtype, training)
    graph._default_pins = _usual_pins(graph)
    return graph


def _usual_pins(graph: Graph) -> dict[str, tuple[str | None, ...]]:
    """The batch over dp and, as far as the weights' names are known, Megatron's layout over tp."""
    first = next(iter(graph._sources["input"].items()), None)
    pins: dict[str, tuple[str | None, ...]] = {}
    if first and first[1].spec.ndim:
        pins[first[0]] = ("dp", *[None] * (first[1].spec.ndim - 1))
    for name, value in graph._sources["parameter"].items():
        for ending, dim in _ROW_PARALLEL.items():
            if name.endswith(f".{ending}.weight") and value.spec.ndim == 2:
                pins[name] = (None, "tp") if dim else ("tp", None)
    return pins
