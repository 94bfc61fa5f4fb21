"""CubeK's cross product of forced blueprints. `--full-matrix` runs all of it."""

import functools
import itertools

import numpy as np
import pytest

import cubek_jax as ck
from support import F16, REGISTER, WGMMA, assert_close, compiled, forced, normal, tf32_normal, wide

SHARED = {
    "partition": [(1, 1, 4), (2, 1, 4)],
    "dtype": ["float16", "float32"],
    "layout": ["mk,kn", "mk,nk", "km,kn", "km,nk"],
    "size": [(16, 8, 16), (100, 99, 100), (100, 100, 99), (23, 1, 17), (1, 256, 256)],
}
MATRICES = {
    REGISTER: {
        "tile": [(1, 1, 1), (8, 1, 4), (2, 4, 1), (1, 8, 8), (4, 4, 4), (8, 8, 8)],
        "stage": [(8, 16, 1), (16, 8, 1), (16, 16, 1)],
        **SHARED,
    },
    WGMMA: {
        "tile": [(64, 16), (64, 80), (64, 192)],  # Their k is 32 bytes.
        "stage": [(1, 1, 1), (2, 1, 1), (1, 2, 1)],
        **SHARED,
    },
}


def every_cell(axes):
    return list(itertools.product(*axes.values()))


def pairs(cell):
    return set(itertools.combinations(enumerate(cell), 2))


def covering_cells(axes):
    """Few cells in which every pair of values still occurs, picked greedily."""
    cells, chosen = {cell: pairs(cell) for cell in every_cell(axes)}, []
    missing = set().union(*cells.values())
    while missing:
        chosen.append(max(cells, key=lambda cell: len(cells[cell] & missing)))
        missing -= cells[chosen[-1]]
    return chosen


def pytest_generate_tests(metafunc):
    if "cell" not in metafunc.fixturenames:
        return
    is_full = metafunc.config.getoption("--full-matrix")
    cells = [
        (kind, *cell)
        for kind, axes in MATRICES.items()
        for cell in (every_cell if is_full else covering_cells)(axes)
    ]
    if "compiles" in metafunc.definition.keywords:
        padded = [cell for cell in cells if cell[-1] == SHARED["size"][1]]  # It pads every array.
        one_for_each_tile_and_dtype = {(cell[1], cell[4]): cell for cell in cells}.values()
        cells = padded if is_full else list(one_for_each_tile_and_dtype)
    metafunc.parametrize("cell", cells, ids=lambda cell: "-".join(map(str, cell)).replace(" ", ""))


def build(kind, tile, stage, partition, dtype, layout, size):
    sizes = dict(zip("mnk", size, strict=True))
    if kind is WGMMA:
        tile = (*tile, 32 // np.dtype(dtype).itemsize)
    draw = (
        tf32_normal
        if (kind, dtype) == (WGMMA, "float32")
        else functools.partial(normal, dtype=dtype)
    )
    operands = [draw(*map(sizes.get, axes), seed=i) for i, axes in enumerate(layout.split(","))]
    strategy = forced(kind, tile, partition, stage, pipeline_depth=2 if kind is WGMMA else 3)
    return functools.partial(ck.einsum, f"{layout}->mn", strategy=strategy), operands


@pytest.mark.kernels
def test_values(cell):
    einsum, operands = build(*cell)
    assert_close(einsum(*operands), np.einsum(*einsum.args, *map(wide, operands)))


@pytest.mark.compiles
def test_machine_code(cell):
    einsum, operands = build(*cell)
    kind, tile, _, partition, *_ = cell
    # The selector stops at 64 sums a thread. Twice that is legal, and may spill.
    may_spill = kind is REGISTER and tile[0] * tile[1] * partition[0] > 64
    (kernel,) = (ck.testing.compile_for if may_spill else compiled)(einsum, *operands).kernels
    if kind is REGISTER:
        assert "GMMA" not in kernel.machine_code
        assert all(name in kernel.machine_code for name in ("FFMA", "LDS", "UTMALDG"))
    else:
        suffix = "16.F32" if operands[0].dtype == F16 else "8.F32.TF32"
        assert f"HGMMA.64x{tile[1]}x{suffix}" in kernel.machine_code


@pytest.mark.parametrize("kind", MATRICES)
def test_the_short_run_has_every_pair_of_values(kind):
    axes = MATRICES[kind]
    short = covering_cells(axes)
    for (i, first), (j, second) in itertools.combinations(enumerate(axes.values()), 2):
        assert {(cell[i], cell[j]) for cell in short} == set(itertools.product(first, second))
