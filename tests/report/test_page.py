import os
import re
import shutil
import subprocess

import pytest

import spmd
from spmd._graph import front_end_of
from spmd._report import page

HOSTILE = "<img src=x onerror=\"document.title='ran'\"></td></script>"


@pytest.fixture
def open_page(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not on PATH")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    )
    flags += "--disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)

    def run(plan, search=""):
        (tmp_path / "plan.html").write_text(page.render(plan))
        address = f"{(tmp_path / 'plan.html').as_uri()}#{search}"
        command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", address]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=120, check=True
        ).stdout

    return run


def test_the_page_is_self_contained_and_its_search_filters_both_tables(open_page):
    plan = spmd.optimize(spmd.models.load("gpt2", batch=64), spmd.make_mesh(dp=8))

    dom = open_page(plan, "h.3.%20c_fc")

    assert not re.search(r"(src|href)=|url\(|@import", dom)
    assert re.findall(r"<output>(\d+)</output>", dom) == ["3", "2"]
    for heading in (
        "Time by layer",
        "Memory by layer",
        "Time by kind",
        "Peak memory by kind",
        "FSDP",
    ):
        assert heading in dom


def test_names_stay_text(open_page):
    mesh = spmd.make_mesh(dp=2)
    graph = spmd.trace(lambda x: {HOSTILE: x[HOSTILE].sum()}, {HOSTILE: mesh.spec("f32[4]")})
    front_end_of(graph).name = HOSTILE

    dom = open_page(spmd.propagate(graph, mesh))

    assert "<img" not in dom and "<title>ran" not in dom and dom.count("&lt;img") >= 3
