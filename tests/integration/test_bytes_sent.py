"""On a mesh we send no more than plain JAX does, both ways, and give one device's values."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._cli.cases.case import MOST_SENT
from cubek_jax._cli.cases.models import parallel
from cubek_jax._cli.cases.plain import JAX
from cubek_jax._cli.timed import counts
from cubek_jax._cli.timed.exchanges import bytes_sent, exchanges
from cubek_jax._runtime.compiler import absent_gpu
from integration.sharding_cases import BOTH, EXPLICIT, mesh_of
from integration.test_sharding import axis_types, cpus, h100s, placed
from support import BF16, E4M3, F16, F32, like, normal, wide

WHOLE, ROWS, COLUMNS = P(), P(BOTH), P(None, BOTH)


class Case(NamedTuple):
    function: Callable  # It takes `ck` or `JAX`, and then the arrays.
    arrays: tuple
    specs: tuple
    result: P
    most: float = MOST_SENT


def out(spec):
    """Returns the keyword that a split sum needs under Explicit axes."""
    return {"out_sharding": spec} if jax.sharding.get_abstract_mesh().explicit_axes else {}


def dense(ops, x, w, bias):
    if ops is ck:
        return ck.linear(x, w, bias, activation="silu", **out(ROWS))
    return jax.nn.silu(jnp.matmul(x, w, **out(ROWS)) + bias)


def gated(ops, x, *weights):
    if ops is ck:
        return ck.gated_linear(x, *weights, **out(ROWS))
    gate, up = (jnp.matmul(x, w, **out(ROWS)) for w in weights)
    return jax.nn.silu(gate) * up


def quantised(spec, ops, x, w, scale):
    if ops is ck:
        return ck.linear(x, w, weight_scale=scale, **out(spec))
    return jnp.matmul(x, w.astype(x.dtype), **out(spec)) * scale


def projections(ops, x, *weights):
    q, k, v = (ops.matmul(x, w, **out(COLUMNS)) for w in weights)
    return q * k + v


def cross_entropy(spec, ops, x, w, labels):
    if ops is ck:
        return ck.linear_cross_entropy(x, w, labels)
    logits = jnp.matmul(x, w, **out(spec))
    logits = parallel.constrained(logits, spec)
    logits, labels = (
        logits.astype(jnp.promote_types(x.dtype, F32)),
        parallel.constrained(labels, P(*spec[:1])),
    )
    is_label = labels[:, None] == jnp.arange(w.shape[1])
    return jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)


def _cases():
    x, bias = normal(64, 256) / BF16(2), normal(128)
    w, w2, w3 = (normal(256, 128, seed=n) / BF16(8) for n in (1, 2, 3))

    def matmul(spec, **options):
        return lambda ops, x, w: ops.matmul(x, w, **options, **out(spec))

    for name, specs, result in [
        ("data", (ROWS, WHOLE), ROWS),
        ("FSDP", (ROWS, ROWS), ROWS),
        ("FSDP by columns", (ROWS, COLUMNS), ROWS),
        ("data and FSDP", (ROWS, P("y")), ROWS),
        ("columns", (WHOLE, COLUMNS), COLUMNS),
        ("rows", (COLUMNS, ROWS), WHOLE),
        ("sequence, then columns", (ROWS, COLUMNS), COLUMNS),
        ("rows, then sequence", (COLUMNS, ROWS), ROWS),
        ("FSDP and columns", (P("x"), P(*BOTH)), P(*BOTH)),
        ("FSDP inside columns", (P("x"), P(None, ("y", "x"))), P(*BOTH)),
    ]:
        yield f"matmul, {name}", Case(matmul(result), (x, w), specs, result)
    yield (
        "einsum",
        Case(
            lambda ops, x, w: ops.einsum("thd,hdn->tn", x, w, **out(P("x"))),
            *((x.reshape(64, 4, 64), w.reshape(4, 64, 128)), (P(*BOTH), P("y", None, "x")), P("x")),
        ),
    )
    # The weight is gathered after its cast.
    yield (
        "master weights",
        Case(
            lambda ops, x, w: ops.matmul(x, w.astype(x.dtype), **out(ROWS)),
            *((x, w.astype(F32)), (ROWS, ROWS), ROWS),
        ),
    )
    yield (
        "with_kernels",
        Case(
            lambda ops, *xs: ops.with_kernels(functools.partial(projections, jnp))(*xs),
            *((x, w, w2, w3), (ROWS, *[COLUMNS] * 3), COLUMNS),
        ),
    )
    yield "linear", Case(dense, (x, w, bias), (COLUMNS, ROWS, WHOLE), ROWS)
    yield "gated, FSDP", Case(gated, (x, w, w2), (ROWS, ROWS, ROWS), ROWS)
    yield "gated, rows", Case(gated, (x, w, w2), (COLUMNS, ROWS, ROWS), ROWS)
    yield (
        "gated, columns",
        Case(
            lambda ops, *xs: ops.gated_linear(*xs), (x, w, w2), (WHOLE, COLUMNS, COLUMNS), COLUMNS
        ),
    )
    for name, spec in ("", WHOLE), (", sequence", ROWS):
        yield (
            f"projections{name}",
            Case(projections, (x, w, w2, w3), (spec, *[COLUMNS] * 3), COLUMNS),
        )
    arrays = x, (w * 64).astype(np.int8), bias / BF16(64)
    for name, specs, result in (
        ("rows", (COLUMNS, ROWS), ROWS),
        ("columns", (WHOLE, COLUMNS), COLUMNS),
    ):
        call = functools.partial(quantised, result)
        yield f"quantised, {name}", Case(call, arrays, (*specs, WHOLE), result)
    arrays = x, normal(256), normal(256, seed=1)
    yield "norm", Case(lambda ops, *xs: ops.layer_norm(*xs), arrays, (ROWS, WHOLE, WHOLE), ROWS)
    # A layer norm takes a second mean, and under Auto axes a gradient sends its statistics again.
    specs = COLUMNS, ROWS, ROWS
    call = Case(lambda ops, *xs: ops.layer_norm(*xs), arrays, specs, COLUMNS, 2)
    yield "layer norm, features", call._replace(arrays=(x + BF16(16), *arrays[1:]))
    call = Case(lambda ops, *xs: ops.rms_norm(*xs), arrays[:2], (P(*BOTH), P("y")), P(*BOTH), 6 / 5)
    yield "RMS norm, features", call

    arrays = normal(128, 512) / BF16(2), normal(512, 512) / BF16(8), np.int32(range(0, 512, 4))
    for name, specs, logits in [
        ("data", (ROWS, WHOLE, ROWS), ROWS),
        ("FSDP", (ROWS, ROWS, ROWS), ROWS),
        ("FSDP by words", (ROWS, COLUMNS, ROWS), ROWS),
        ("words", (WHOLE, COLUMNS, WHOLE), COLUMNS),
        ("sequence and words", (ROWS, COLUMNS, ROWS), COLUMNS),
        ("everything", (ROWS, P(*BOTH), ROWS), P(*BOTH)),
    ]:
        call = functools.partial(cross_entropy, logits)
        yield f"cross-entropy, {name}", Case(call, arrays, specs, specs[2])

    def along_rows(name):
        return lambda ops, x: getattr(ops, name)(x, 0)

    for name in "sum", "mean", "argmin":
        yield name, Case(along_rows(name), (x,), (ROWS,), WHOLE)
    yield "any", Case(along_rows("any"), (x > 1,), (ROWS,), WHOLE)
    # A maximum's gradient counts its ties in f32.
    yield "max", Case(along_rows("max"), (x,), (ROWS,), WHOLE, 3 / 2)
    yield "logsumexp", Case(along_rows("logsumexp"), (x.astype(F32),), (ROWS,), WHOLE)
    for name in "softmax", "log_softmax":  # A gradient may exchange the two statistics again.
        yield name, Case(along_rows(name), (x.astype(F32),), (ROWS,), ROWS, 5 / 3)
    heads, spec = tuple(normal(2, 16, n, 16, seed=n) for n in (8, 2, 2)), P("x", None, "y")
    yield (
        "attention",
        Case(lambda ops, *xs: ops.dot_product_attention(*xs), heads, (spec,) * 3, spec),
    )


CASES = dict(_cases())


def both_ways(case, ops):
    """Returns a function that gives the result and its gradients, and how those are sharded."""
    moving = [n for n, x in enumerate(case.arrays) if jnp.issubdtype(x.dtype, jnp.floating)]

    def run(*arrays):
        def call(*floats):
            result = case.function(
                ops, *(dict(enumerate(arrays)) | dict(zip(moving, floats, strict=True))).values()
            )
            return parallel.constrained(result, case.result)

        result, pullback = jax.vjp(call, *(arrays[n] for n in moving))
        if not jnp.issubdtype(result.dtype, jnp.floating):
            return result, [arrays[n] for n in moving]
        # A loss's cotangent must not depend on it, or its gradient would be a call of its own.
        return result, list(
            pullback(jnp.ones_like(result) if result.ndim == 1 else jnp.sin(result))
        )

    return run, (case.result, [case.specs[n] for n in moving])


def hlo_of(case, ops, mesh):
    function, specs = both_ways(case, ops)
    with jax.set_mesh(mesh):
        lowered = jax.jit(function, out_shardings=specs).lower(
            *placed(mesh, case.arrays, case.specs)
        )
        return lowered.compile().as_text()


@pytest.mark.compiles
@axis_types
@pytest.mark.parametrize("name", CASES)
def test_an_operation_sends_no_more_than_in_plain_jax(name, axis_type):
    case = CASES[name]
    with ck.implementation("kernel"):
        ours, theirs = (hlo_of(case, ops, h100s(axis_type)) for ops in (ck, JAX))
    assert ("mosaic_gpu" in ours) == ("features" not in name)
    assert bytes_sent(ours) <= case.most * bytes_sent(theirs), (exchanges(ours), exchanges(theirs))


def assert_near(got, want, dtype=BF16):
    """Allows a few roundings of the largest element, since partial sums are rounded and cancel."""
    for x, truth in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        bound = 2 * float(jnp.finfo(dtype).eps) * np.abs(wide(truth)).max()
        np.testing.assert_allclose(wide(x), wide(truth), rtol=0, atol=bound)


@pytest.mark.emulator
@axis_types
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, axis_type):
    case = CASES[name]
    with jax.set_mesh(cpus(axis_type)):
        function, specs = both_ways(case, ck)
        arrays = map(jax.device_put, case.arrays, case.specs)
        got = jax.device_get(jax.jit(function, out_shardings=specs)(*arrays))
    with jax.enable_x64(True):
        arrays = (wide(x) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in case.arrays)
        want = jax.device_get(jax.jit(both_ways(case, JAX)[0])(*arrays))
    assert_near(got, want)


def dtypes_sent(hlo):
    return {x.partition("[")[0] for each in exchanges(hlo) for x in each.types}


@pytest.mark.compiles
@axis_types
@pytest.mark.parametrize("gpu", ["h100", "a100"])
@pytest.mark.parametrize("specs", [(COLUMNS, ROWS), (WHOLE, COLUMNS), (ROWS, WHOLE)], ids=str)
def test_an_f32_product_is_exchanged_in_f32_both_ways_though_it_is_narrowed(specs, gpu, axis_type):
    result = P(*specs[0][:1], None) if specs[1] != COLUMNS else COLUMNS

    def narrowed(ops, x, w):
        return ops.matmul(x, w, preferred_element_type=F32, **out(result)).astype(BF16)

    case = Case(narrowed, (like(512, 512),) * 2, specs, result)
    mesh = mesh_of(absent_gpu.devices(gpu, 4), axis_type)
    assert dtypes_sent(hlo_of(case, ck, mesh)) == {"f32"}


@pytest.mark.compiles
@axis_types
@pytest.mark.parametrize("name", ["linear", "gated, rows", "gated, columns", "projections"])
def test_a_call_that_is_left_to_xla_sends_no_more(name, axis_type):
    mesh = mesh_of(absent_gpu.devices("a100", 4), axis_type)
    ours, theirs = (hlo_of(CASES[name], ops, mesh) for ops in (ck, JAX))
    assert "mosaic_gpu" not in ours
    assert bytes_sent(ours) <= MOST_SENT * bytes_sent(theirs)


def test_a_norm_keeps_its_kernel_unless_its_rows_are_divided():
    def plan(*specs):
        with jax.set_mesh(mesh := cpus(EXPLICIT)):
            (only,) = ck.explain(ck.rms_norm, *placed(mesh, [like(8, 256), like(256)], specs)).plans
        return only

    assert plan(WHOLE, ROWS).blueprint
    assert "exchange each row's statistics" in plan(COLUMNS, ROWS).reason


@pytest.mark.emulator
@pytest.mark.parametrize("spec", [WHOLE, ROWS], ids=["whole", "sequence"])
@pytest.mark.parametrize("recompute", [False, True], ids=["step", "apart"])
def test_dx_over_split_words_is_accurate_where_the_weight_has_an_offset(recompute, spec):
    x, w, labels = CASES["cross-entropy, words"].arrays
    x, w = x / BF16(8), w + BF16(16) * np.sign(w[:, :1])
    hints = ck.Inferred(ck.CrossEntropyHints(recompute=recompute))
    loss = functools.partial(ck.linear_cross_entropy, strategy=hints)
    with jax.set_mesh(cpus(EXPLICIT)):
        arrays = map(jax.device_put, (x, w, labels), (spec, COLUMNS, spec))
        got = np.asarray(jax.jit(jax.grad(lambda *xs: loss(*xs).sum()))(*arrays))
    with jax.enable_x64(True):
        want = jax.grad(lambda *xs: JAX.linear_cross_entropy(*xs).sum())(wide(x), wide(w), labels)
        assert_near(got, np.asarray(want))


def accumulated(ops, is_mapped, xs, labels, *weights):
    packed = np.int8(normal(64, 64, dtype=F32) * 32)

    def losses(weights, x, labels):
        scale, bias, gate, up, down, head = weights
        hidden = ops.gated_linear(ops.rms_norm(x, scale), gate, up)
        if ops is ck:
            y = ck.linear(hidden, down, bias, activation="silu")
            y = ck.linear(y, packed, None if is_mapped else bias, weight_scale=scale) / 256
        else:
            y = (jax.nn.silu(hidden @ down + bias) @ packed * scale + bias * (not is_mapped)) / 256
        return ops.linear_cross_entropy(
            ops.einsum("td,de->te" if is_mapped else "btd,de->bte", y, gate), head, labels
        )

    def loss(weights, *batch):
        of_batch = functools.partial(losses, weights)
        return (jax.vmap(of_batch) if is_mapped else of_batch)(*batch).mean()

    def step(sums, batch):
        return jax.tree.map(jnp.add, sums, jax.grad(loss)(weights, *batch)), None

    axes = set(jax.sharding.get_abstract_mesh().explicit_axes)
    weights = jax.reshard(weights, P(reduced=axes)) if axes else weights
    zeros = tuple(jnp.zeros(x.shape, x.dtype, **out(P(unreduced=axes))) for x in weights)
    sums = lax.scan(step, zeros, (xs, labels))[0]
    return jax.reshard(sums, WHOLE) if axes else sums


def microbatches():
    labels = np.arange(3 * 4 * 8, dtype=np.int32).reshape(3, 4, 8) % 64
    matrices = (normal(64, 64, seed=n, dtype=F32) / 8 for n in range(4))
    return normal(3, 4, 8, 64, dtype=F32), labels, *normal(2, 64, dtype=F32), *matrices


batch_specs = pytest.mark.parametrize(
    ("spec", "is_mapped"),
    [(COLUMNS, False), (P(None, *BOTH), False), (P(None, *BOTH), True)],
    ids=["batch", "length", "vmap"],
)


@pytest.mark.compiles
@batch_specs
def test_gradients_of_reduced_weights_are_exchanged_once(spec, is_mapped):
    arrays = placed(mesh := h100s(EXPLICIT), microbatches(), [spec] * 2 + [WHOLE] * 6)
    with jax.set_mesh(mesh):
        hlo = (
            jax.jit(functools.partial(accumulated, ck, is_mapped))
            .lower(*arrays)
            .compile()
            .as_text()
        )
    assert bytes_sent(hlo) == 1.5 * sum(4 * x.size for x in arrays[2:])


@batch_specs
@pytest.mark.parametrize("name", ["xla", pytest.param("emulate", marks=pytest.mark.emulator)])
def test_gradients_of_reduced_weights(name, spec, is_mapped):
    with jax.set_mesh(cpus(EXPLICIT)), ck.implementation(name):
        arrays = map(jax.device_put, microbatches(), [spec] * 2 + [WHOLE] * 6)
        got = jax.device_get(jax.jit(functools.partial(accumulated, ck, is_mapped))(*arrays))
    with jax.enable_x64(True):
        arrays = (x if x.dtype.kind == "i" else wide(x) for x in microbatches())
        assert_near(
            got, jax.device_get(accumulated(JAX, is_mapped, *arrays)), np.float16
        )  # It is TF32.


def test_derivatives_of_each_example_beside_a_reduced_weight():
    def slopes(ops, xs, w):
        return jax.vmap(jax.grad(lambda x: jnp.sin(ops.matmul(x, w)).sum()))(xs)

    xs, w = normal(4, 8, 16, dtype=F32), normal(16, 32, dtype=F32) / 4
    with jax.set_mesh(cpus(EXPLICIT)):
        arrays = map(jax.device_put, (xs, w), (ROWS, P(reduced=set(BOTH))))
        got = np.asarray(jax.jit(functools.partial(slopes, ck))(*arrays))
    assert_near(got, np.cos(wide(xs) @ wide(w)) @ wide(w).T, np.float16)


def added_before_the_exchange(ops, x, *weights):
    first, second = (ops.matmul(x, w, out_sharding=P("x", unreduced={"y"})) for w in weights)
    return jax.reshard(first + second, P("x"))


UNREDUCED = Case(
    added_before_the_exchange, CASES["gated, rows"].arrays, (P(*BOTH), P("y"), P("y")), P("x")
)


@pytest.mark.emulator
def test_an_unreduced_product():
    with jax.set_mesh(cpus(EXPLICIT)):
        got = jax.jit(both_ways(UNREDUCED, ck)[0])(*map(jax.device_put, *UNREDUCED[1:3]))
        got = jax.device_get(got)
    x, a, b = map(wide, UNREDUCED.arrays)
    cotangent = np.sin(wide(got[0]))
    assert_near(got, (x @ (a + b), [cotangent @ (a + b).T, *[x.T @ cotangent] * 2]))


@pytest.mark.compiles
def test_an_unreduced_product_is_not_exchanged():
    ours, theirs = (hlo_of(UNREDUCED, ops, h100s(EXPLICIT)) for ops in (ck, JAX))
    assert bytes_sent(ours) <= bytes_sent(theirs)
    assert [x for each in exchanges(ours) for x in each.types].count("bf16[32,128]") == 1


@pytest.mark.parametrize("spec", [WHOLE, ROWS], ids=["whole", "split"])
def test_a_product_of_two_vectors_is_a_scalar(spec):
    x = np.arange(8, dtype=F32)
    with jax.set_mesh(cpus(EXPLICIT)):
        assert ck.matmul(*[jax.device_put(x, spec)] * 2, out_sharding=WHOLE) == 140


def test_a_sum_of_an_unreduced_array_stays_unreduced():
    def total(x, w):
        return jax.reshard(ck.sum(ck.matmul(x, w, out_sharding=P(unreduced=set(BOTH))), 0), WHOLE)

    x, w = normal(8, 16, dtype=F32), normal(16, 32, dtype=F32)
    with jax.set_mesh(cpus(EXPLICIT)):
        arrays = list(map(jax.device_put, (x, w), (COLUMNS, ROWS)))
        compiled = jax.jit(total).lower(*arrays).compile()
        assert_near(np.asarray(compiled(*arrays)), (wide(x) @ wide(w)).sum(0), np.float16)
    assert {x.types for x in exchanges(compiled.as_text())} == {("f32[32]",)}


@pytest.mark.emulator
def test_a_split_sum_in_bf16_under_a_shard_map_of_the_other_axis():
    matmul = functools.partial(ck.matmul, out_sharding=WHOLE)
    mapped = jax.shard_map(matmul, in_specs=(P("x"), P()), out_specs=P("x"), axis_names={"x"})
    x, w = CASES["matmul, data"].arrays
    with jax.set_mesh(cpus(EXPLICIT)):
        got = np.asarray(jax.jit(mapped)(*map(jax.device_put, (x, w), (P(*BOTH), P("y")))))
    assert_near(got, wide(x) @ wide(w))


@pytest.mark.emulator
def test_the_gradient_of_a_scale_does_not_overflow_f16_as_it_travels():
    x, w = np.full((8, 256), 32, F16), np.full((256, 128), 127, np.int8)

    def total(x, w, scale):
        return ck.linear(x, w, weight_scale=scale, out_sharding=WHOLE).astype(F32).sum()

    with jax.set_mesh(cpus(EXPLICIT)):
        arrays = map(jax.device_put, (x, w, np.full(128, 2**-10, F32)), (COLUMNS, ROWS, WHOLE))
        got = np.asarray(jax.jit(jax.grad(total, 2))(*arrays))
    np.testing.assert_array_equal(got, 8 * 256 * 32 * 127)


@pytest.mark.emulator
@pytest.mark.parametrize("dtype", [np.int8, np.bool_, E4M3])
def test_a_split_sum_of_narrow_types_equals_one_devices(dtype):
    x, w = (np.round(normal(*shape, dtype=F32) / 3).astype(dtype) for shape in ((8, 64), (64, 16)))
    with jax.set_mesh(cpus(EXPLICIT)):
        arrays = map(jax.device_put, (x, w), (COLUMNS, ROWS))
        got = np.asarray(jax.jit(functools.partial(ck.matmul, out_sharding=ROWS))(*arrays))
    np.testing.assert_array_equal(got, (wide(x) @ wide(w)).astype(dtype))


def test_a_reduced_head_keeps_its_three_matmuls():
    def loss(w, x, labels):
        return ck.linear_cross_entropy(x, w, labels).mean()

    arrays = like(4096, 128256), like(4, 8192, 4096), like(4, 8192, dtype="int32")
    with jax.set_mesh(mesh := cpus(EXPLICIT)):
        arrays = placed(mesh, arrays, [P(reduced=set(BOTH)), ROWS, ROWS])
        assert [x.op for x in ck.explain(jax.grad(loss), *arrays).plans] == ["cross_entropy_step"]


COUNTED = {case.name: case for case in parallel.benchmarks()}


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [x for x in COUNTED if "cross-entropy, FSDP, E" in x or "layer, tensor, A" in x]
)
def test_a_model_on_eight_h100s(name):
    assert "sends" in counts.count(COUNTED[name], H100)
