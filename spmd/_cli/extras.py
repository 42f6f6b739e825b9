"""The packages that only some commands need."""

from __future__ import annotations

import importlib.util
import sys


def _is_installed(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None
    return importlib.util.find_spec(package) is not None


def require(purpose: str, *packages: str) -> None:
    extra, needed = ("torch", "torch") if packages == ("torch",) else ("hf", "torch transformers")
    for package in packages:
        if not _is_installed(package):
            raise ImportError(
                f"{purpose} needs {package}, which is not installed. "
                f'Install it with: pip install {needed} (the extra "spmd[{extra}]")'
            )
