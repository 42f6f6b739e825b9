import numpy as np
import pytest

import spmd

MESH = spmd.make_mesh(dp=2, tp=2)


def cells(picture):
    return [
        [cell.strip() for cell in line.split("|")[:-1]]
        for line in str(picture).splitlines()
        if "|" in line
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("f32[3@dp, 4@tp]", [["0:2", "0", "1"], ["2:3", "2", "3"]]),
        ("f32[8, 8@(2,tp)]", [["all", "0,2", "1,3", "0,2", "1,3"]]),
        ("f32[1@dp, 4]", [["0:1", "0,1"]]),
        ("f32[]{sum:tp}", [["all", "0-3"]]),
    ],
)
def test_each_block_shows_the_ranks_that_hold_it(text, expected):
    assert cells(spmd.draw(MESH.spec(text))) == expected


def test_it_shows_in_notebooks_and_takes_tensors():
    html = spmd.draw(spmd.distribute(np.zeros((4, 4)), MESH, "[dp, tp]"))._repr_html_()

    assert html.count("<td") == 4 and "f64[4@dp, 4@tp]" in html


def test_a_large_mesh_is_abridged():
    picture = spmd.draw(spmd.make_mesh(x=512).spec("f32[4096@x, 4]"))

    assert len(cells(picture)) == 16 and "Only the first blocks" in str(picture)
