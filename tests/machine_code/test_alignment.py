"""XLA passes slices to kernels in place. Only aligned ones may be, and those must be."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import cubek_jax as ck
from cubek_jax._kernels.common import fences, launch
from cubek_jax._runtime.compiler import absent_gpu, ptx
from cubek_jax._runtime.execution import executors
from integration.sharding_cases import AUTO, BOTH, EXPLICIT, mesh_of
from support import BF16, F32, like

pytestmark = pytest.mark.compiles

N, ALIGNMENT = 512, 256
FLAT, STACK, OTHER = like(4 * N + 128), like(4, N), like(N)


@pytest.fixture(autouse=True)
def on_kernels(requirements):
    """Or "auto" leaves a softmax to XLA wherever a slice would be copied."""
    with ck.implementation("kernel"):
        yield


def kernel(x):
    """Takes and gives N elements, so that most tests compile the same small kernel."""
    return ck.softmax(x.reshape(4, -1)).reshape(x.shape)


inner = jax.jit(kernel)


def offsets(hlo):
    """For each pointer into a buffer that a kernel gets: its first byte, and its step in a loop."""
    found = []
    for body in re.findall(r"^%dynamic-slice-fusion.*?^}", hlo, re.M | re.S):
        if "mosaic_gpu" not in body:
            continue
        for line in body.splitlines():
            if static := re.search(r" slice\((%[\w.-]+)\), slice={(.*?)}", line):
                found.append((static_offset(body, *static.groups()), 0))
            elif re.search(r" dynamic-(update-)?slice\(", line):
                figures = re.findall(r'"byte_offset":"(-?\d+)","byte_stride":"(-?\d+)"', line)
                found.append(tuple(map(int, figures[-1])))
    return sorted(found)


def static_offset(body, array, ranges):
    pattern = rf"{re.escape(array)} = \D+(\d+)\[(.*?)\]{{([\d,]*)"
    bits, shape, layout = re.search(pattern, body).groups()
    shape, starts = shape.split(","), re.findall(r"\[(\d+):", ranges)
    offset, stride = 0, int(bits) // 8
    for axis in map(int, layout.split(",")):
        offset, stride = offset + int(starts[axis]) * stride, stride * int(shape[axis])
    return offset


def misaligned(hlo):
    return [x for x in offsets(hlo) if math.gcd(*x) % ALIGNMENT]


def hlo_of(function, *args):
    return ck.testing.compile_for(function, *args).hlo


def unfenced(monkeypatch, function, *args):
    with monkeypatch.context() as patch:
        patch.setattr(launch, "fenced", lambda function: function)
        patch.setattr(fences, "fenced", lambda function, *_, **__: function)
        result = function(*args)
    executors.traced_once.clear_cache()  # Or the next call would get the unfenced kernel.
    return result


def loop(step, start):
    return lax.fori_loop(0, 3, step, start)


def read(x, start):
    return lax.dynamic_slice(x, (start,), (N,))


def write(x, update, start):
    return lax.dynamic_update_slice(x, update, (start,))


def gradient(x):
    return jax.grad(lambda x: jnp.vdot(kernel(x), x).astype(F32))(x)


# Each takes a flat array, an array of N, and where to cut.
CUTS = {
    "a slice": lambda x, y, at: kernel(x[at : at + N]),
    "an update": lambda x, y, at: write(x, kernel(y), at),
    "a scatter": lambda x, y, at: x.at[at : at + N].set(kernel(y)),
    "a slice outside a jit": lambda x, y, at: inner(x[at : at + N]),
    "an update outside a jit": lambda x, y, at: write(x, inner(y), at),
    "a slice inside a jit": lambda x, y, at: kernel(jax.jit(lambda x: x[at : at + N])(x)),
    "a slice of a slice": lambda x, y, at: kernel(x[at:][N : 2 * N]),
    "a row of a slice": lambda x, y, at: kernel(x[at : at + 2 * N].reshape(2, N)[1]),
    "a bitcast": lambda x, y, at: kernel(x.view(jnp.float16)[at : at + N].view(BF16)),
    "a gradient": lambda x, y, at: gradient(x[at : at + N]),
    "a vmap": lambda x, y, at: jax.vmap(ck.softmax)(x[at : at + N].reshape(4, -1)),
    "a loop's reads": lambda x, y, at: loop(lambda i, y: y + inner(read(x, i * at)), y),
    "a loop's writes": lambda x, y, at: loop(lambda i, x: write(x, inner(y + i), i * at), x),
    "an unrolled scan": lambda x, y, at: lax.scan(
        lambda y, row: (y + inner(row), None), y, x[at : at + 2 * N].reshape(2, N), unroll=2
    )[0],
    "a scan of one step": lambda x, y, at: lax.map(kernel, x[at : at + N].reshape(1, N)),
}


def every_cut(at):
    return lambda xs, ys: [cut(x, y, at) for cut, x, y in zip(CUTS.values(), xs, ys, strict=True)]


@pytest.mark.parametrize("at", [1, 8, 128])
def test_exactly_the_aligned_cuts_stay_in_place(monkeypatch, at):
    args = every_cut(at), [FLAT] * len(CUTS), [OTHER] * len(CUTS)
    before = offsets(unfenced(monkeypatch, hlo_of, *args))
    assert len(before) >= len(CUTS) - 1
    assert offsets(hlo_of(*args)) == [x for x in before if math.gcd(*x) % ALIGNMENT == 0]


def test_no_kernel_counts_on_more_than_that_alignment(monkeypatch):
    texts, disassembled = [], ptx.disassembled
    monkeypatch.setattr(ptx, "disassembled", lambda *x: texts.append(disassembled(*x)) or texts[-1])
    hlo_of(kernel, OTHER)
    assert set(re.findall(r"\.ptr \.align (\d+)", texts[0].ptx)) == {str(ALIGNMENT)}


def test_slices_that_only_xla_finds(monkeypatch):
    def function(a, b, c, d, e, y):
        return (
            kernel(a[1 : N + 1] * 1),
            kernel(lax.pad(b, BF16(0), [(-1, N + 1 - b.size, 0)])),
            kernel(jnp.take(c, 1 + np.arange(N))),
            lax.cond(True, kernel, jnp.negative, d[1 : N + 1]),
            write(e, lax.map(kernel, y[None])[0], 1),
        )

    args = function, *[FLAT] * 5, OTHER
    assert len(misaligned(unfenced(monkeypatch, hlo_of, *args))) >= 3
    assert misaligned(hlo_of(*args)) == []


def test_one_function_with_an_aligned_and_a_misaligned_caller():
    def function(x, y, z):
        return write(y, inner(x[1 : N + 1]), 256), write(z, inner(x[128 : N + 128]), 3)

    assert offsets(hlo_of(function, FLAT, FLAT, FLAT)) == [(256, 0), (512, 0)]


def test_a_start_that_is_clamped():
    assert offsets(hlo_of(lambda x: kernel(read(x, 8 * N)), like(2 * N + 1))) == []


def test_every_operation_and_a_matrix_of_odd_rows():
    def function(x, logits, p, q):
        k = p[3 : 3 + 64 * 64].reshape(1, 64, 1, 64)
        return (
            ck.sum(x[1:4097]),
            ck.log_softmax(logits[1:]),
            ck.matmul(q, p[10 : 10 + 64 * 64].reshape(64, 64)),
            ck.dot_product_attention(q.reshape(k.shape), k, k),
        )

    assert offsets(hlo_of(function, like(5000), like(129, 33), like(5000), like(64, 64))) == []


def test_random_windows(monkeypatch):
    random, shapes, cuts = np.random.default_rng(0), [], []
    for _ in range(40):
        extents = [(N,), (4, N // 4), (N // 2, 2), (1, N), (1, N // 4, 4)][random.integers(5)]
        slack = [random.choice([0, 0, 3, 16]) if axis else 17 for axis in range(len(extents))]
        shapes.append(like(*np.add(extents, slack).tolist()))
        starts = [int(random.integers(x + 1)) for x in slack]
        if random.random() < 0.3:
            starts = [0] * len(starts)
        cuts.append(tuple(slice(a, a + n) for a, n in zip(starts, extents, strict=True)))

    def function(xs):
        return [inner(x[cut].ravel()) for x, cut in zip(xs, cuts, strict=True)]

    before = offsets(unfenced(monkeypatch, hlo_of, function, shapes))
    aligned = [x for x in before if x[0] % ALIGNMENT == 0]
    assert 5 < len(aligned) < len(before) - 5
    assert offsets(hlo_of(function, shapes)) == aligned


def test_a_scanned_layer_and_its_gradient_copy_nothing_for_alignment(monkeypatch):
    def loss(weights, x):
        return lax.scan(lambda x, w: (ck.matmul(x, w), None), x, weights)[0].astype(F32).sum()

    args = jax.grad(loss), like(4, 64, 64), like(64, 64)
    before, after = unfenced(monkeypatch, hlo_of, *args), hlo_of(*args)
    assert offsets(after) == offsets(before)
    assert len(offsets(after)) >= 4  # The weights twice, the saved inputs, and the gradient.
    assert after.count(" copy(") == before.count(" copy(")


def test_equal_calls_are_still_merged():
    hlo = hlo_of(lambda x: (kernel(x), inner(x)), OTHER)
    assert hlo.count('custom_call_target="mosaic_gpu') == 1


def test_equal_layers_are_lowered_once(monkeypatch):
    launches = []
    monkeypatch.setattr(launch, "fenced", lambda f: launches.append(f) or fences.fenced(f))
    hlo = hlo_of(lambda x: [kernel(row) for row in x], STACK)
    assert (len(launches), len(offsets(hlo))) == (1, 4)


def test_an_export_is_safe_in_any_caller():
    with ck.implementation("kernel"):
        exported = jax.export.export(jax.jit(kernel), platforms=["cuda"])(OTHER)
    assert offsets(hlo_of(lambda x: write(x * 2, exported.call(x[1 : N + 1]), 1), FLAT)) == []


def on_four_gpus(axis_type, function, *arrays):
    """`arrays` are pairs of a shape and a spec."""
    mesh = mesh_of(absent_gpu.devices("h100", 4), axis_type)
    args = [like(*shape).update(sharding=jax.NamedSharding(mesh, spec)) for shape, spec in arrays]
    with jax.set_mesh(mesh):
        return jax.jit(lambda *xs: function(*xs)).lower(*args).compile().as_text()


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_over_a_mesh(monkeypatch, how):
    def manual(function, spec):
        return jax.shard_map(function, in_specs=spec, out_specs=spec)

    rows = manual(ck.softmax, P(BOTH)) if how == "shard_map" else ck.softmax
    whole = manual(kernel, P()) if how == "shard_map" else kernel

    def function(stack, x, y):
        return lax.map(rows, stack), write(y, whole(x[1 : N + 1]), 1)

    arrays = ((3, 16, N // 4), P(None, BOTH)), (FLAT.shape, P()), (FLAT.shape, P())
    args = on_four_gpus, AUTO if how == "auto" else EXPLICIT, function, *arrays
    assert len(misaligned(unfenced(monkeypatch, *args))) == 2
    assert offsets(args[0](*args[1:])) == [(0, 2 * N)] * 2


def test_cuts_inside_a_shard_map():
    def local(x):
        return kernel(x[1 : N + 1]) + kernel(x[8 : N + 8]) + kernel(x[128 : N + 128])

    function = jax.shard_map(local, in_specs=P(BOTH), out_specs=P(BOTH))
    assert offsets(on_four_gpus(EXPLICIT, function, ((8 * N,), P(BOTH)))) == [(256, 0)]


def test_a_row_that_is_aligned_until_it_is_split():
    def function(x):
        return jax.shard_map(lambda x: kernel(x[:N]), in_specs=P(BOTH), out_specs=P(BOTH))(x[1])

    assert offsets(on_four_gpus(EXPLICIT, function, ((2, 4 * (N + 2)), P(None, BOTH)))) == []
