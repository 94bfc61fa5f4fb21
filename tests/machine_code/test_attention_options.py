"""No pair of attention's options spills, forward or backward."""

import itertools
import random

import jax
import pytest

import cubek_jax as ck
from ops.attention.oracle import Prefix
from support import F32, compiled, like

pytestmark = [pytest.mark.compiles, pytest.mark.slow]

LENGTH, PER_EXAMPLE = 2048, like(4, dtype="int32")
OPTIONS = {
    "causal": {"is_causal": True},
    "band": {
        "local_window_size": (500, 9),
        **dict.fromkeys(
            ["query_offset", "query_seq_lengths", "key_value_seq_lengths"], PER_EXAMPLE
        ),
    },
    "bias": {"bias": like(1, 8, LENGTH, LENGTH)},
    "mask": {"mask": like(4, 1, LENGTH, LENGTH, dtype=bool)},
    "padding": {"mask": like(4, 1, 1, LENGTH, dtype=bool)},
    "object": {"mask": ck.masks.Causal() | Prefix(9)},
    "cap": {"logits_soft_cap": 30.0},
    "scale": {"scale": like(dtype=F32)},
    "segments": {"segment_ids": like(4, LENGTH, dtype="int32")},
}
CASES = [
    (dim, first, second)
    for first, second in itertools.combinations(OPTIONS, 2)
    for dim in (64, 128, 256)
    if not set(OPTIONS[first]) & set(OPTIONS[second])
]


def pytest_generate_tests(metafunc):
    is_full = metafunc.config.getoption("--full-matrix")
    cases = CASES if is_full else random.Random(0).sample(CASES, 6)
    metafunc.parametrize(("dim", "first", "second"), cases)


def test_no_spills(dim, first, second):
    options, x = OPTIONS[first] | OPTIONS[second], like(4, LENGTH, 8, dim)
    arrays = {name: x for name, x in options.items() if isinstance(x, jax.ShapeDtypeStruct)}

    def step(cotangent, q, k, v, arrays):
        out, pullback = jax.vjp(
            lambda *x: ck.dot_product_attention(*x, **options | arrays), q, k, v
        )
        return out, pullback(cotangent)

    assert len(compiled(step, x, x, x, x, arrays).kernels) >= 2
