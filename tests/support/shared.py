"""The outside data that some tests read. It lies beside the checkout, or nowhere."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"


def shared_path(name):
    if not (SHARED / name).exists():
        pytest.skip(f"../shared/{name} is absent")
    return SHARED / name


def last_lines(script, *args):
    command = [sys.executable, str(shared_path(script)), *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=500).stdout.splitlines()
