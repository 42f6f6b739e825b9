"""The examples in the README and docs run, and print what they show."""

import doctest
import re
import shlex
import subprocess
import sys

import pytest

from spmd._cli.main import main
from support.shared import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "pycon")], ids=lambda p: p.name)
def test_python_examples(page):
    text = "\n".join(blocks(page, "pycon"))
    if "import torch" in text:
        pytest.importorskip("transformers")
    test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)

    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0


@pytest.mark.parametrize(
    "block", [b for p in PAGES for b in blocks(p, "console")], ids=lambda b: b[2:30]
)
def test_command_examples(block, capsys):
    command, _, shown = block.partition("\n")

    assert main(shlex.split(command)[2:]) == 0
    assert doctest.OutputChecker().check_output(shown, capsys.readouterr().out, doctest.ELLIPSIS)


def test_the_op_table_is_that_of_the_registry():
    command = [sys.executable, str(ROOT / "docs" / "make_op_table.py")]

    generated = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert generated == (ROOT / "docs" / "op-table.md").read_text(), "run docs/make_op_table.py"
