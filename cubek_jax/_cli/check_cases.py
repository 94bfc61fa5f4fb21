"""What `check` runs. A new operation adds its cases here."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

import cubek_jax as ck
from cubek_jax._cli import attention_shapes
from cubek_jax._cli.namesakes import namesake

BF16, F16, F32 = "bfloat16", "float16", "float32"
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"

_TF32_TOLERANCE = 2**-8  # Tensor cores cut each factor to 11 bits.


@dataclass(frozen=True)
class CheckCase:
    """`reference` is plain JAX, and gets the inputs as float64."""

    name: str
    ours: Callable[..., jax.Array]
    reference: Callable[..., jax.Array]
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    needs_gpu: bool = False  # Too large for every run on a CPU.
    has_gradients: bool = True
    tolerance: float | None = None  # In place of that of each array's dtype.
    rounds_on_the_way: bool = False  # It may then err twice as far as `reference` in its dtype.
    adjusted: Callable[..., list[Any]] | None = None  # Makes the inputs from the usual ones.
    # What each result may then err by besides, from the cotangent and the inputs in float64.
    roundings: Callable[..., list[jax.Array]] | None = None


def check_cases() -> list[CheckCase]:
    return [
        *_matmuls(),
        *_contractions(),
        *_linears(),
        *_masked_scales(),
        *_reductions(),
        *_softmaxes(),
        *_attentions(),
        *_past_32_bits(),
    ]


def _name(family: str, *inputs: jax.ShapeDtypeStruct, note: str = "") -> str:
    shapes = (f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in inputs)
    return " ".join([family, *shapes, note]).strip().replace("float", "f")


def _matmul(
    a: tuple[int, ...],
    b: tuple[int, ...],
    dtype: str = BF16,
    *,
    note: str = "",
    blueprint: ck.MatmulBlueprint | None = None,
    needs_gpu: bool = False,
) -> CheckCase:
    inputs = jax.ShapeDtypeStruct(a, dtype), jax.ShapeDtypeStruct(b, dtype)
    ours = functools.partial(
        ck.matmul, strategy=ck.BlueprintStrategy.maybe_forced_default(blueprint)
    )
    return CheckCase(_name("matmul", *inputs, note=note), ours, jnp.matmul, inputs, needs_gpu)


def _matmuls() -> Iterator[CheckCase]:
    yield _matmul((256, 192), (192, 320))
    yield _matmul((77, 130), (130, 5), F16)
    yield _matmul((2, 1, 72, 96), (3, 96, 160))
    yield _matmul((200,), (200, 64))
    for note, tile_n, partition, stage, cluster in [
        ("multicast right", 256, (1, 1, 4), (2, 1, 1), (2, 1)),
        ("multicast left", 64, (2, 1, 2), (1, 2, 1), (1, 2)),
        ("two tiles a worker", 48, (1, 2, 1), (1, 1, 1), (1, 1)),
    ]:
        tiling = ck.TilingScheme(tile=(64, tile_n, 16), partition=partition, stage=stage)
        blueprint = ck.MatmulBlueprint(tiling=tiling, cluster=cluster, pipeline_depth=3)
        yield _matmul((264, 256), (256, 320), note=note, blueprint=blueprint)
        yield _matmul((4104, 832), (832, 4160), note=note, blueprint=blueprint, needs_gpu=True)
    yield _matmul((4096, 4096), (4096, 4096), needs_gpu=True)
    yield _matmul((4096, 4096), (4096, 4096), F16, needs_gpu=True)
    yield _matmul((197, 768), (768, 50257), needs_gpu=True)
    yield _matmul((96, 1024, 64), (96, 64, 1024), needs_gpu=True)
    yield _matmul((70_000, 8, 16), (70_000, 16, 8), needs_gpu=True)


def _einsum(
    subscripts: str,
    a: tuple[int, ...],
    b: tuple[int, ...],
    dtypes: tuple[str, str],
    *,
    needs_gpu: bool = False,
    precision: str | None = None,
    **hints: Any,
) -> CheckCase:
    inputs = tuple(map(jax.ShapeDtypeStruct, (a, b), dtypes))
    out_dtype = {"int8": "int32", E4M3: BF16}.get(dtypes[0], dtypes[0])
    strategy = ck.Inferred(ck.MatmulHints(**hints))
    ours = functools.partial(
        ck.einsum,
        subscripts,
        precision=precision,
        preferred_element_type=out_dtype,
        strategy=strategy,
    )
    return CheckCase(
        _name("einsum", *inputs, note=f"{subscripts}{strategy} {precision or ''}"),
        ours,
        functools.partial(jnp.einsum, subscripts),
        inputs,
        needs_gpu,
        has_gradients=dtypes[0] in (BF16, F16, F32),
        tolerance=_TF32_TOLERANCE if out_dtype == F32 and not precision else None,
    )


def _contractions() -> Iterator[CheckCase]:
    exact = functools.partial(_einsum, dtypes=(F32, F32), precision="highest")
    for needs_gpu, m, n, k in (False, 72, 96, 160), (True, 2056, 2112, 1056):
        for dtypes in (F32, F32), ("int8", "int8"), (E4M3, E5M2), ("int32", "int32"):
            yield _einsum("mk,nk->mn", (m, k), (n, k), dtypes, needs_gpu=needs_gpu)
        yield exact("mk,kn->mn", (m, k), (k, n), needs_gpu=needs_gpu)
        yield _einsum(
            "km,kn->mn", (4 * k, m), (4 * k, n), (BF16, BF16), needs_gpu=needs_gpu, splits=3
        )
    for needs_gpu, count in (False, 1000), (True, 1_000_000):
        yield exact("mk,kn->mn", (count, 3), (3, 3), needs_gpu=needs_gpu)
        yield exact("bmk,bkn->bmn", (count // 8, 4, 4), (count // 8, 4, 4), needs_gpu=needs_gpu)
    # Each matrix ends inside a block whose rows are contiguous in the result.
    yield exact("bmk,bkn->bmn", (96, 197, 197), (96, 197, 64), needs_gpu=True, tile=(4, 4, 4))
    yield _einsum(
        "bmk,bnk->bmn", (96, 200, 64), (96, 8, 64), (BF16, BF16), needs_gpu=True, tile=(64, 24, 16)
    )
    for m in 1, 8, 33:
        yield _einsum("mk,kn->mn", (m, 4096), (4096, 4096), (BF16, BF16), needs_gpu=True)
    yield _einsum("mk,nk->mn", (8, 768), (50257, 768), (BF16, BF16), needs_gpu=True)
    yield _einsum("bthd,bshd->bhts", (4, 197, 12, 64), (4, 197, 12, 64), (F16, F16), needs_gpu=True)
    yield exact("mk,k->m", (4100, 4100), (4100,), needs_gpu=True)


def _linear(m: int, n: int, k: int, dtype: str, activation: Any, *, needs_gpu: bool) -> CheckCase:
    inputs = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in ((m, k), (k, n), (n,)))

    def ours(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
        return ck.linear(x, weight, bias, activation=activation, precision="highest")

    def reference(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
        return getattr(jax.nn, activation)(x @ weight + bias)

    return CheckCase(_name("linear", *inputs, note=activation), ours, reference, inputs, needs_gpu)


def _linears() -> Iterator[CheckCase]:
    yield _linear(72, 200, 48, BF16, "gelu", needs_gpu=False)
    yield _linear(40, 36, 24, F32, "silu", needs_gpu=False)
    yield _linear(2, 96, 80, F16, "relu", needs_gpu=False)
    yield _linear(4104, 3080, 64, BF16, "gelu", needs_gpu=True)


def _masked_scale(
    shape: tuple[int, ...], dtype: str, mask: Any, *, needs_gpu: bool = False
) -> CheckCase:
    """`mask` is an array's shape, or a `Window`."""
    inputs = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct((), dtype)
    objects = [mask] if isinstance(mask, ck.masks.Window) else []
    arrays = [] if objects else [jax.ShapeDtypeStruct(mask, bool)]

    def ours(x: jax.Array, scale: jax.Array, *keep: jax.Array) -> jax.Array:
        return ck.scale_and_mask(x, scale, *objects, *keep)

    def reference(x: jax.Array, scale: jax.Array, keep: jax.Array | None = None) -> jax.Array:
        if keep is None:
            keep = jnp.triu(jnp.tril(jnp.ones(shape[-2:], bool), mask.right), -mask.left)
        return jnp.where(keep, x * scale, -jnp.inf)

    name = _name("scale_and_mask", inputs[0], *arrays, note=str(mask) if objects else "")
    return CheckCase(name, ours, reference, (*inputs, *arrays), needs_gpu)


def _masked_scales() -> Iterator[CheckCase]:
    window = ck.masks.Window(17, 2)
    yield _masked_scale((3, 72, 128), BF16, window)
    yield _masked_scale((8, 37, 37), F16, window)
    yield _masked_scale((3, 1025), F32, (3, 1025))
    yield _masked_scale((2, 3, 10, 40), BF16, (2, 1, 1, 40))
    yield _masked_scale((50, 24), F32, (50, 1))
    yield _masked_scale((1,), F32, (1,))
    yield _masked_scale((48, 1024, 1024), BF16, window, needs_gpu=True)
    yield _masked_scale((8, 12, 197, 197), F32, (8, 1, 1, 197), needs_gpu=True)


def _reduction(
    op: str,
    shape: tuple[int, ...],
    dtype: str,
    axis: Any,
    routine: Any = None,
    *,
    needs_gpu: bool = False,
) -> CheckCase:
    x, strategy = jax.ShapeDtypeStruct(shape, dtype), ck.Inferred(ck.ReduceHints(routine=routine))
    return CheckCase(
        _name(op, x, note=f"axis={axis} {routine or ''}"),
        functools.partial(getattr(ck, op), axis=axis, strategy=strategy),
        functools.partial(namesake(op), axis=axis),
        (x,),
        needs_gpu,
        has_gradients=dtype != "int32" and not op.startswith("arg"),
    )


def _reductions() -> Iterator[CheckCase]:
    for routine in "unit", "plane", "cube":
        yield _reduction("sum", (10, 1000), BF16, 1, routine)
        yield _reduction("max", (2, 150, 72), F32, 1, routine)
        yield _reduction("argmax", (9, 1043), BF16, 1, routine)
        yield _reduction("logsumexp", (90, 40), F32, 0, routine)
        for op in "argmin", "logsumexp", "max_abs":
            yield _reduction(op, (515, 4095), BF16, 1, routine, needs_gpu=True)
    for op in "max", "argmin":
        yield _reduction(op, (3, 5003), "int32", 1, "cube")
    x = jax.ShapeDtypeStruct((24, 40), F32)
    yield CheckCase(
        _name("logsumexp", x, note="of huge logits over a temperature"),
        lambda x: ck.logsumexp(x / 0.7, 1),
        lambda x: jax.nn.logsumexp(x / 0.7, 1),
        (x,),
        adjusted=lambda x: [x * 1e10],
    )
    yield _reduction("prod", (260, 7), F32, 1)
    yield _reduction("min", (3, 50, 9), F16, 1)
    yield _reduction("argmax", (1, 151936), F32, 1, needs_gpu=True)
    yield _reduction("prod", (2**18, 24), F32, 1, needs_gpu=True)
    yield _reduction("mean", (3, 5003), F16, 1)
    yield _reduction("mean", (6, 5, 28), F32, (0, 2))
    yield _reduction("sum", (1,), F32, None)
    yield _reduction("max", (130, 7), BF16, 1)
    yield _reduction("sum", (40, 1024), F32, None)
    yield _reduction("sum", (8192, 4096), F32, None, needs_gpu=True)
    yield _reduction("mean", (8192, 4104), BF16, 0, needs_gpu=True)
    yield _reduction("max", (512, 50257), BF16, 1, needs_gpu=True)
    yield _reduction("sum", (70_000 * 16, 64), BF16, 1, needs_gpu=True)


def _softmax(
    op: str,
    shape: tuple[int, ...],
    dtype: str,
    axis: int,
    *,
    causal: bool = False,
    needs_gpu: bool = False,
) -> CheckCase:
    x = jax.ShapeDtypeStruct(shape, dtype)

    def ours(x: jax.Array) -> jax.Array:
        return getattr(ck, op)(x, axis, ck.masks.Causal() if causal else None, scale=0.75)

    def reference(x: jax.Array) -> jax.Array:
        return namesake(op)(x * 0.75, axis, jnp.tri(shape[-1], dtype=bool) if causal else None)

    return CheckCase(
        _name(op, x, note=f"axis={axis} {'causal' * causal}"), ours, reference, (x,), needs_gpu
    )


def _softmaxes() -> Iterator[CheckCase]:
    yield _softmax("softmax", (3, 37, 37), BF16, 2, causal=True)
    yield _softmax("log_softmax", (3, 2051), F32, 1)
    yield _softmax("softmax", (2, 70, 24), F16, 1)
    yield _softmax("log_softmax", (1, 20000), BF16, 1)
    for op, shape, dtype, axis in [
        ("softmax", (1030, 16384), F32, 1),
        ("log_softmax", (1100, 50257), BF16, 1),
        ("softmax", (1, 151936), F32, 1),
        ("log_softmax", (4100, 1032), BF16, 0),
    ]:
        yield _softmax(op, shape, dtype, axis, needs_gpu=True)
    yield _softmax("softmax", (4, 2048, 2048), BF16, 2, causal=True, needs_gpu=True)


def _attentions() -> Iterator[CheckCase]:
    for x in *attention_shapes.CHECKED, *attention_shapes.CHECKED_ON_A_GPU:
        needs_gpu = x not in attention_shapes.CHECKED
        case = CheckCase(x.name, x.ours, x.reference, x.inputs, needs_gpu, rounds_on_the_way=True)
        is_usual = not x.offset and x.sharpness == 1
        yield case if is_usual else replace(case, adjusted=x.adjusted, roundings=x.roundings)


def _past_32_bits() -> Iterator[CheckCase]:
    """The input is the last rows of an array of zeros, beyond where an int32 offset reaches."""

    def attend(function: Any, x: jax.Array) -> jax.Array:
        heads = x.reshape(len(x), -1, 8, 128)
        return function(jnp.zeros_like(heads), heads, heads, local_window_size=(1, 0))

    pairs: list[tuple[str, Any, Any]] = [
        ("sum", lambda x: ck.sum(x, 1), lambda x: x.sum(1)),
        ("argmax", lambda x: ck.argmax(x, 1), lambda x: x.argmax(1)),
        ("log_softmax", ck.log_softmax, jax.nn.log_softmax),
        ("scale_and_mask", lambda x: ck.scale_and_mask(x, 0.5), lambda x: x / 2),
        ("matmul", lambda x: ck.matmul(x, x[-8:].T), lambda x: x @ x.T),
        (
            "attention",
            functools.partial(attend, ck.dot_product_attention),
            functools.partial(attend, jax.nn.dot_product_attention),
        ),
    ]
    for name, ours, theirs in pairs:
        yield CheckCase(
            f"{name} past 2^31 elements",
            functools.partial(_at_the_end, ours),
            theirs,
            (jax.ShapeDtypeStruct((8, 131072), BF16),),
            needs_gpu=True,
            has_gradients=False,
        )


def _at_the_end(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return function(jnp.pad(x, [(2**31 // x.shape[1], 0), (0, 0)]))[-len(x) :]
