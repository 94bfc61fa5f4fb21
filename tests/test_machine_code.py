"""What the H100 compiler makes of the kernels."""

import functools
import re

import jax
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax import _compat
from cubek_jax._ops.matmul.routines import geometry_of
from cubek_jax._plan import budgets
from support import (
    F16,
    F32,
    compiled,
    forced_matmul,
    like,
    main_loop,
    only_plan,
    with_gradients,
    xla_copies,
)

pytestmark = pytest.mark.compiles
WIDE_LOAD, WIDE_STORE = r"\bLDG?\.E\.128", r"\bSTG?\.E\.128"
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
        _compat.hopper_matmul_peer, sm_count=132, warpgroups_along="N", cluster_along="M"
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
    report, splits = (
        compiled(gradients, *args),
        max(plan.blueprint.splits for plan in ck.explain(gradients, *args).plans),
    )
    partials = 4 * splits * args[1].size if splits > 1 else 0
    assert (len(report.kernels), report.temporary_bytes, xla_copies(report)) == (2, partials, [])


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
        ((197, 768), (768, 768), ["200,768"]),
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
    geometry = geometry_of(only_plan(matmul, x, x).problem, blueprint)
    assert (
        0
        <= geometry.shared_memory_bytes(blueprint.pipeline_depth) - kernel.shared_memory_bytes
        <= 4096
    )
    assert f"HGMMA.64x{blueprint.tiling.tile.n}x16" in kernel.machine_code
    assert kernel.name == "cubek_matmul_forced"
    # A block that starts with fewer registers than it later asks for would wait for ever.
    asked = budgets.LOADER_REGISTERS + budgets.MATH_REGISTERS * geometry.math_warpgroups
    assert kernel.registers * (geometry.math_warpgroups + 1) >= asked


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


@pytest.mark.parametrize(
    ("op", "x", "axis"),
    [
        ("sum", like(32768, 4096), 1),
        ("sum", like(32768, 4096, dtype=F32), None),
        ("mean", like(32768, 4096), 0),
        ("mean", like(2**20, 64, dtype=F16), 1),
        ("max", like(32, 512, 4096, dtype=F32), 1),
        ("max", like(4096, 50257), 1),
        ("sum", like(16384, 4095, dtype=F32), 1),
        ("sum", like(256, 128, 1024), (0, 2)),
        ("sum", like(16385, 131072), 1),
        ("sum", like(4096, 4096, dtype="int8"), 1),
        ("argmax", like(16385, 131072), 1),
        ("argmin", like(1, 151936, dtype=F32), 1),
        ("min", like(2**22, 7, dtype=F32), 1),
        ("max_abs", like(32, 512, 4095), 2),
        ("prod", like(4096, 4096, dtype="int32"), 0),
        ("logsumexp", like(4096, 50257), 1),
        ("logsumexp", like(32768, 4096), 0),
    ],
)
def test_a_reduction_has_128_bit_loads_in_flight(op, x, axis):
    report = compiled(functools.partial(getattr(ck, op), axis=axis), x)
    (first,) = (kernel for kernel in report.kernels if kernel.name == f"cubek_{op}")
    assert len(re.findall(WIDE_LOAD, first.machine_code)) >= 2
    assert not xla_copies(report)
    assert report.temporary_bytes < 0.02 * x.size * x.dtype.itemsize
    assert op != "max" or "FMNMX.NAN" in first.machine_code


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("entry", ck.reduce_strategies(), ids=lambda entry: entry.id)
def test_the_six_strategies_are_different_code(entry, axis):
    x, (routine, kind) = like(4096, 4096, dtype=F32), entry.id.split("_")
    report = compiled(functools.partial(ck.sum, axis=axis, strategy=entry.strategy), x)
    code = "".join(kernel.machine_code for kernel in report.kernels)
    assert ("SHFL.BFLY" in code) == (routine != "unit")
    assert bool(re.search(r"\bSTS", code)) == (routine == "cube")
    whole = ck.ReduceBlueprint(routine=routine, parallel_output_vectorization=kind == "parallel")
    (kernel,) = compiled(functools.partial(ck.sum, axis=axis, strategy=ck.Forced(whole)), x).kernels
    assert bool(re.search(WIDE_STORE, kernel.machine_code)) == (axis == 0 or kind == "parallel")


@pytest.mark.parametrize("routine", ["unit", "plane", "cube"])
@pytest.mark.parametrize("op", ["prod", "argmin", "logsumexp"])
def test_the_routines_hold_for_every_way_of_combining(op, routine):
    strategy = ck.Inferred(ck.ReduceHints(routine=routine))
    report = compiled(functools.partial(getattr(ck, op), axis=1, strategy=strategy), SQUARE)
    code = "".join(kernel.machine_code for kernel in report.kernels)
    assert ("SHFL.BFLY" in code, "STS" in code) == (routine != "unit", routine == "cube")


def test_a_boolean_result_takes_a_byte_for_each_element():
    report = compiled(functools.partial(ck.all, axis=1), SQUARE)
    assert re.search(WIDE_LOAD, report.kernels[0].machine_code)
    assert report.temporary_bytes == 4096


def test_a_mask_is_read_by_the_kernel_and_not_expanded():
    x, keep = like(32, 512, 4096), like(32, 1, 4096, dtype=bool)
    assert compiled(lambda x, keep: ck.sum(x, 2, where=keep), x, keep).temporary_bytes <= keep.size


@pytest.mark.parametrize(
    ("x", "axis", "where", "reads"),
    [
        (like(2**20, 64), 1, None, 1),
        (like(4096, 16384, dtype=F32), 1, None, 1),
        (like(8, 4096, 4096), 2, ck.masks.Causal(), 1),
        (like(8, 1024, 8192), 2, like(8, 1, 8192, dtype=bool), 1),
        (like(32, 512, 4095, dtype=F32), 2, None, 1),
        (like(64, 128, 4096), 1, None, 1),
        (like(4096, 50257), 1, None, 2),
        (like(2048, 2**19), 1, None, 2),
        (like(16385, 131072), 1, None, 2),
    ],
)
@pytest.mark.parametrize("softmax", [ck.softmax, ck.log_softmax])
def test_a_softmax_and_its_backward_pass_are_a_kernel_each(softmax, x, axis, where, reads):
    arrays = [where] if isinstance(where, jax.ShapeDtypeStruct) else []

    def both(x, cotangent, keep=where):
        return with_gradients(lambda x: softmax(x, axis, keep, scale=0.3))(x, cotangent)

    report = compiled(both, x, x, *arrays)
    backward, forward = sorted(report.kernels, key=lambda kernel: "derivative" not in kernel.name)
    assert (xla_copies(report), report.temporary_bytes) == ([], sum(keep.size for keep in arrays))
    loads, stores = (
        len(re.findall(kind, forward.machine_code)) for kind in (WIDE_LOAD, WIDE_STORE)
    )
    if x.shape[axis] != 128:  # Across the contiguous axis, a block exchanges narrower vectors.
        assert len(re.findall(WIDE_LOAD, backward.machine_code)) >= 4
        assert loads == reads * stores >= 4


def test_one_long_softmax_is_split_over_the_device():
    x = like(1, 151936, dtype=F32)
    assert only_plan(ck.softmax, x, device="h100").blueprint.splits > 32
    assert compiled(ck.softmax, x).temporary_bytes < 0.02 * 4 * x.size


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
