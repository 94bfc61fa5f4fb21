"""What the H100 compiler makes of the reductions and softmax."""

import functools
import re

import jax
import pytest

import cubek_jax as ck
from support import (
    F16,
    F32,
    WIDE_LOAD,
    WIDE_STORE,
    compiled,
    like,
    only_plan,
    with_gradients,
    xla_copies,
)

pytestmark = pytest.mark.compiles
SQUARE = like(4096, 4096)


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
        (like(32768, 5120), 1, None, 1),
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
    assert (xla_copies(report), report.temporary_bytes) == ([], 0)
    loads, stores = (
        len(re.findall(kind, forward.machine_code)) for kind in (WIDE_LOAD, WIDE_STORE)
    )
    if x.shape[axis] != 128:  # Across the contiguous axis, a block exchanges narrower vectors.
        assert len(re.findall(WIDE_LOAD, backward.machine_code)) >= 4
        assert loads == reads * stores >= 4


@pytest.mark.parametrize("length", [255, 511])
def test_a_strided_softmax_does_not_spill(length):
    assert compiled(functools.partial(ck.softmax, axis=0), like(length, 65536, dtype=F32)).kernels


@pytest.mark.parametrize("op", [ck.sum, ck.softmax])
def test_misaligned_rows_that_share_a_mask_keep_wide_loads(op):
    x, keep = like(4096, 50257), like(50257, dtype=bool)
    report = compiled(lambda x, keep: op(x, 1, where=keep), x, keep)
    assert len(re.findall(WIDE_LOAD, report.kernels[0].machine_code)) >= 4
    assert report.temporary_bytes < 10 * keep.size


def test_one_long_softmax_is_split_over_the_device():
    x = like(1, 151936, dtype=F32)
    assert only_plan(ck.softmax, x, device="h100").blueprint.splits > 32
    assert compiled(ck.softmax, x).temporary_bytes < 0.02 * 4 * x.size
