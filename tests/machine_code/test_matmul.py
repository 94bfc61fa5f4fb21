"""What the H100 compiler makes of the kernels."""

import functools
import re

import jax
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._backends.sm90 import pipeline
from cubek_jax._compat.peers import hopper_matmul_peer
from cubek_jax._ops.matmul.tiled.geometry import Geometry
from support import (
    F16,
    F32,
    WIDE_LOAD,
    WIDE_STORE,
    compiled,
    forced_matmul,
    like,
    main_loop,
    only_plan,
    xla_copies,
)

pytestmark = pytest.mark.compiles
SQUARE = like(4096, 4096)


def instructions_per_step(loop):
    """A step is 64x256x64 for a warpgroup, whatever tiles it is cut into."""
    widths = [int(n) for line in loop for n in re.findall(r"HGMMA\.64x(\d+)x16", line)]
    return len(loop) / (sum(widths) / (256 * 4))


@pytest.fixture(scope="module")
def square():
    return compiled(ck.matmul, SQUARE, SQUARE)


def test_a_large_matmul_is_one_kernel_with_hoppers_instructions(square):
    (kernel,) = square.kernels
    for instruction in "HGMMA.64x256x16.F32.BF16", "MULTICAST", "UTMASTG", "USETMAXREG", "STSM":
        assert instruction in kernel.machine_code
    assert kernel.name == "cubek_matmul"
    assert square.temporary_bytes == 0


def test_the_main_loop_is_no_heavier_than_jaxs_own(square):
    peer = functools.partial(
        hopper_matmul_peer, sm_count=132, warpgroups_along="N", cluster_along="M"
    )
    ours, theirs = (
        main_loop(report.kernels[0].machine_code)
        for report in (square, ck.testing.compile_for(peer, SQUARE, SQUARE))
    )
    counts = [instructions_per_step(loop) for loop in (ours, theirs)]
    print("instructions a step, ours and JAX's:", counts)
    assert counts[0] <= counts[1]
    assert not any(re.search(r"\bBAR\b|\bLD[SGL]?\b|\bST[SGL]?\b", line) for line in ours)


@pytest.mark.parametrize("tiles", [1, 2])
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)])
def test_a_slot_is_released_only_after_its_wgmma_is_waited_for(tiles, cluster):
    strategy = forced_matmul(128, (1, tiles, 4), (2, 1, 1), cluster=cluster)
    (kernel,) = compiled(functools.partial(ck.matmul, strategy=strategy), SQUARE, SQUARE).kernels
    events = {
        r"HGMMA.*gsb0": "issue ",
        rf"DEPBAR\.LE gsb0, 0x{tiles}": "wait ",
        r"SYNCS\.ARRIVE": "release ",
    }
    loop = main_loop(kernel.machine_code)
    order = "".join(
        event for line in loop for pattern, event in events.items() if re.search(pattern, line)
    )
    assert re.fullmatch(f"((issue ){{{tiles}}}wait release )+", order)
    after_the_loop = kernel.machine_code.rpartition("HGMMA")[2]
    assert re.search(r"DEPBAR\.LE gsb0, 0x0.*SYNCS\.ARRIVE", after_the_loop, re.DOTALL)


def test_gradients_read_transposed_operands_in_place():
    def gradients(x, w, cotangent):
        return jax.vjp(ck.matmul, x, w)[1](cotangent)

    args = like(8, 1024, 768), like(768, 2304), like(8, 1024, 2304)
    report, plans = compiled(gradients, *args), ck.explain(gradients, *args).plans
    splits = max(plan.blueprint.splits for plan in plans)
    partials = 4 * splits * args[1].size if splits > 1 else 0
    # A split tail has counters, which a broadcast zeroes.
    counters = ["broadcast" for plan in plans if plan.blueprint.tail_splits > 1]
    assert (len(report.kernels), xla_copies(report)) == (2, counters)
    assert 0 <= report.temporary_bytes - partials <= 1024 * len(counters)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (1, None), (2, None), (1, 1), (None, 1)])
def test_vmap_copies_no_operand(in_axes):
    a, b = (like(256, 256) if axis is None else like(256, 256, 256) for axis in in_axes)
    report = compiled(jax.vmap(ck.matmul, in_axes), a, b)
    assert (report.temporary_bytes, xla_copies(report)) == (0, [])


@pytest.mark.parametrize(
    ("a", "b", "padded"),
    [
        ((200, 96), (96, 160), []),
        ((5, 4112), (4112, 48), []),
        ((70_000, 8, 16), (70_000, 16, 8), []),
        ((10**6, 3), (3, 3), []),
        ((197, 768), (768, 768), []),
        ((256, 1000), (1000, 768), ["256,1024"]),
        ((64, 768), (768, 50257), ["768,50304"]),
    ],
)
def test_only_what_tma_cannot_address_is_padded(a, b, padded):
    report = compiled(ck.matmul, like(*a), like(*b))
    assert re.findall(r"\[([\d,]+)\]\S* pad\(", report.hlo) == padded


@pytest.mark.parametrize(
    ("strategy", "out_dtype"),
    [
        (forced_matmul(192, (2, 1, 4), (2, 1, 1), pipeline_depth=3, cluster=(1, 2)), F16),
        (forced_matmul(128, (3, 1, 4), (1, 2, 1), pipeline_depth=2), F32),
        (forced_matmul(16, (1, 1, 1), pipeline_depth=32), F32),
        (forced_matmul(80, (1, 3, 3), (2, 1, 1), pipeline_depth=3, cluster=(2, 1)), F16),
        (forced_matmul(256, stage=(2, 1, 1)), F32),
    ],
)
def test_blueprints_at_the_limits_fit_their_budgets(strategy, out_dtype):
    matmul = functools.partial(ck.matmul, strategy=strategy, preferred_element_type=out_dtype)
    x, blueprint = like(2048, 2048, dtype=F16), strategy.blueprint
    (kernel,) = compiled(matmul, x, x).kernels
    geometry = Geometry(only_plan(matmul, x, x).problem, H100, blueprint)
    assert (
        0
        <= geometry.shared_memory_bytes(blueprint.pipeline_depth) - kernel.shared_memory_bytes
        <= 4096
    )
    assert f"HGMMA.64x{blueprint.tiling.tile.n}x16" in kernel.machine_code
    assert kernel.name == "cubek_matmul_forced"
    # A block that starts with fewer registers than it later asks for would wait for ever.
    loader, math = pipeline.REGISTERS
    asked = loader + math * geometry.consumers
    assert kernel.registers * (geometry.consumers + 1) >= asked


@pytest.mark.parametrize("seed", range(6))
def test_random_matmuls_and_their_gradients_compile(seed):
    random = np.random.default_rng(seed)
    m, n, k = (int(random.choice([1, 3, 8, 24, 77, 200, 1000, 4096])) for _ in range(3))
    a, b = like(*[3][: seed % 2], m, k), like(*[2, 3][3 - seed % 3 :], k, n)
    assert (
        len(compiled(jax.grad(lambda a, b: (ck.matmul(a, b) ** 2).sum(), (0, 1)), a, b).kernels) > 1
    )


@pytest.mark.parametrize(
    ("x", "mask"),
    [
        (like(8, 12, 1024, 1024), ck.masks.Causal()),
        (like(8, 12, 1024, 1024, dtype=F32), ck.masks.Window(128, 0)),
        (like(64, 12, 197, 197), ck.masks.Causal()),
        (like(8, 12, 1024, 1024), like(8, 1, 1, 1024, dtype=bool)),
        (like(16385, 131072), None),
    ],
)
def test_a_masked_scale_moves_128_bits_at_a_time(x, mask):
    arrays = [mask] if isinstance(mask, jax.ShapeDtypeStruct) else []
    report = compiled(lambda x, keep=mask: ck.scale_and_mask(x, 0.125, keep), x, *arrays)
    (kernel,) = report.kernels
    assert len(re.findall(WIDE_LOAD, kernel.machine_code)) >= 3
    assert re.search(WIDE_STORE, kernel.machine_code)
    assert report.temporary_bytes <= sum(mask.size for mask in arrays)


@pytest.mark.parametrize("shape", [(), (1,), (8,), (129,), (3, 5, 7)])
def test_tiny_arrays_compile(shape):
    def function(x, keep):
        return jax.grad(lambda x, s: ck.max(ck.scale_and_mask(x, s, keep)), (0, 1))(x, 2.0)

    assert not xla_copies(compiled(ck.mean, like(*shape)))
    assert compiled(function, like(*shape), like(*shape[-1:], dtype=bool)).kernels


def test_interpret_compiles_as_kernel():
    with ck.implementation("interpret"):
        assert ck.testing.compile_for(ck.sum, like(64)).kernels


def test_a_kernel_is_reported_each_time_it_is_compiled():
    first, again = (
        ck.testing.compile_for(ck.sum, like(64, 64), device=name) for name in ("h100", "h200")
    )
    assert first.kernels[0].machine_code == again.kernels[0].machine_code != ""
