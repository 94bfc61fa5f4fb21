"""The emulator's counts of instructions, tensor-core work and bank conflicts."""

import jax
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._emulator.counts import Counts, counting
from support import forced_matmul, normal


@pytest.mark.parametrize(
    ("size", "stride", "passes", "conflicts"),
    [
        (4, 4, 1, 0),
        (4, 0, 1, 0),
        (2, 2, 1, 0),
        (4, 8, 1, 1),
        (4, 128, 1, 31),
        (16, 16, 4, 0),
        (16, 128, 4, 28),
    ],
)
def test_bank_conflicts(size, stride, passes, conflicts):
    counts, lanes = Counts("kernel"), np.arange(32)
    counts.add_shared_access(lanes, lanes * stride, size)
    assert (counts.shared_passes, counts.bank_conflicts) == (passes, conflicts)


@pytest.mark.emulator
def test_a_matmul_does_the_work_of_its_whole_tiles():
    with ck.implementation("emulate"), counting() as launches:
        jax.block_until_ready(
            ck.matmul(normal(72, 128), normal(128, 64), strategy=forced_matmul(64))
        )
    (counts,) = launches
    assert counts.tensor_flops == 2 * 128 * 64 * 128
    # Each of two tiles leaves through shared memory, 128 bytes a pass.
    assert (counts.shared_passes, counts.bank_conflicts) == (2 * 64 * 64 * 2 // 128, 0)
    assert len(counts.instructions) == 2
    assert min(counts.instructions.values()) > 0
