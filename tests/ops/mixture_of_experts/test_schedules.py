"""Hopper's gathering producer, under the schedules that only large problems are given."""

import dataclasses

import numpy as np
import pytest

from cubek_jax._arch import H100
from cubek_jax._compat.tracing import resolve_precision
from cubek_jax._core import Signature
from cubek_jax._ops.mixture_of_experts.routed.primitive import routed_matmul_p
from cubek_jax._runtime.define import call
from support import BF16, assert_close, emulated_on, forced_matmul, normal, wide

SIZES = {"t": 150, "m": 600, "k": 256, "n": 256, "g": 3}
BOUNDS = np.int32([0, 470, 470, 545])


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("a", "b", "out", "fields"),
    [
        ("tn", "gkn", "mk", {"pipeline_depth": 2}),
        ("tn", "gkn", "mk", {"pipeline_depth": 6, "ping_pong": True}),
        ("tk", "mn", "gkn", {"pipeline_depth": 4, "ping_pong": True, "cluster": (2, 1)}),
        ("mk", "tn", "gkn", {"pipeline_depth": 3, "ping_pong": True, "cluster": (1, 2)}),
    ],
)
def test_values(a, b, out, fields):
    given = [normal(*map(SIZES.get, axes), seed=seed) for seed, axes in enumerate((a, b))]
    tokens = np.random.default_rng(0).integers(SIZES["t"], size=SIZES["m"], dtype=np.int32)
    routes = BOUNDS[:-1], BOUNDS[1:], tokens, np.zeros((SIZES["t"], 1), np.int32)

    def product(*operands):
        return call(
            routed_matmul_p,
            *operands,
            signature=Signature((a, b, "g", "g", "m", "tj"), out),
            out_dtype=BF16,
            strategy=forced_matmul(128, (2, 1, 4), **fields),
            precision=resolve_precision(None),
        )

    got = emulated_on(dataclasses.replace(H100, sm_count=2), product, *given, *routes, seed=1)
    row = np.arange(SIZES["m"])[:, None]
    is_own = (row >= BOUNDS[:-1]) & (row < BOUNDS[1:])
    rows = (
        wide(x)[tokens] if "t" in axes else wide(x) for x, axes in zip(given, (a, b), strict=True)
    )
    subscripts = f"mg,{a},{b}->{out}".replace("t", "m")
    assert_close(got, np.einsum(subscripts, is_own.astype(float), *rows, optimize=True))
