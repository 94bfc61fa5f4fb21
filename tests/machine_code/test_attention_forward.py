"""What the compiler makes of attention's forward pass, at real models' shapes."""

import functools
import re

import jax
import numpy as np
import pytest

import cubek_jax as ck
from machine_code.test_attention import issued
from support import assert_healthy, compiled, like, main_loop

pytestmark = pytest.mark.compiles
attend = ck.dot_product_attention
CAUSAL, IDS = {"is_causal": True}, {"segment_ids": np.ones((4, 8192), np.int32)}


def differentiated(function):
    return lambda *arrays: jax.vjp(function, *arrays)[0]


def loop(dim, options, *, has_derivative=True, length=8192):
    function = functools.partial(attend, **options)
    q, k = like(4, length, 32, dim), like(4, length, 8, dim)
    (kernel,) = compiled(differentiated(function) if has_derivative else function, q, k, k).kernels
    return main_loop(kernel.machine_code)


def widths(loop):
    """The width of each wgmma, for each 16 terms."""
    return sorted(map(int, re.findall(r"HGMMA\.64x(\d+)x16", "\n".join(loop))))


def keys_by_slices(loop):
    """Counts the logits of a step in 64 x 128 tiles, from the exponentials."""
    return sum("MUFU.EX2" in line for line in loop) // 64


@pytest.mark.parametrize(("dim", "options"), [(128, CAUSAL), (128, {}), (64, CAUSAL), (64, {})])
def test_a_derivative_adds_under_50_instructions_for_each_128_keys(dim, options):
    plain, ours = loop(dim, options, has_derivative=False), loop(dim, options)
    tiles = keys_by_slices(plain)
    print("instructions a step, plain and differentiated:", issued(plain), issued(ours))
    assert tiles == 128 // dim
    assert issued(ours) - issued(plain) < 50 * tiles
    assert widths(ours) == [8] * 8 * tiles + widths(plain)


@pytest.mark.parametrize("options", [CAUSAL, {"local_window_size": (1023, 0)}])
def test_a_block_inside_a_document_runs_the_plain_loop(options):
    plain, packed = (loop(128, x, has_derivative=False) for x in (CAUSAL, options | IDS))
    print("instructions a step, plain and packed:", issued(plain), issued(packed))
    assert widths(packed) == widths(plain) == [128] * 16
    assert issued(packed) < issued(plain) + 16
    assert not any(re.search(r"\bBAR\b|FENCE|\bLD[SGL]?\b", line) for line in packed)
    (beside,) = re.findall(r"gsb0, 0x1(.*)gsb0, 0x0", "\n".join(packed), re.S)
    assert beside.count("MUFU.EX2") >= 64


@pytest.mark.parametrize("options", [CAUSAL, {"local_window_size": (1023, 0)}])
def test_differentiated_documents_keep_their_block_and_run_no_mask(options):
    packed = loop(128, options | IDS)
    print("instructions a step:", issued(packed))
    assert sorted(widths(packed)) == [8] * 8 + [128] * 16  # The narrow ones sum the weights.
    assert sum("FSEL" in line for line in packed) < 8
    assert not any(re.search(r"\bBAR\b|FENCE|\bLD[SGL]?\b", line) for line in packed)


@pytest.mark.parametrize(
    ("dim", "length", "options"),
    [
        (64, 1500, {}),
        (64, 8192, {"local_window_size": (4095, 0), "key_value_seq_lengths": [9] * 4}),
        (64, 8192, CAUSAL | IDS),
        (256, 8192, {"local_window_size": (1023, 0)} | IDS),
    ],
)
def test_no_spills_under_a_derivative(dim, length, options):
    assert loop(dim, options, length=length)


@pytest.mark.parametrize(("batch", "heads", "options"), [(1, 128, CAUSAL), (4, 16, {})])
def test_dims_192_and_128_do_not_spill_on_an_a100(batch, heads, options):
    def step(q, k, v):
        out, pullback = jax.vjp(functools.partial(attend, **options), q, k, v)
        return pullback(out)

    q, v = (like(batch, 4096, heads, dim) for dim in (192, 128))
    with ck.implementation("kernel", device="a100"):
        assert_healthy(ck.testing.compile_for(step, q, q, v, device="a100"))
