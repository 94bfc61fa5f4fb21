"""What `check` runs. A new operation adds its cases here."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import cubek_jax as ck

BF16, F16, F32 = "bfloat16", "float16", "float32"


@dataclass(frozen=True)
class CheckCase:
    """`reference` is plain JAX, and gets the inputs as float64."""

    name: str
    ours: Callable[..., jax.Array]
    reference: Callable[..., jax.Array]
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    needs_gpu: bool = False  # Too large for the interpreter.


def check_cases() -> list[CheckCase]:
    return [*_matmuls(), *_masked_scales(), *_reductions()]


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
        functools.partial(getattr(jnp, op), axis=axis),
        (x,),
        needs_gpu,
    )


def _reductions() -> Iterator[CheckCase]:
    for routine in "unit", "plane", "cube":
        yield _reduction("sum", (10, 1000), BF16, 1, routine)
        yield _reduction("max", (2, 150, 72), F32, 1, routine)
    yield _reduction("mean", (3, 5003), F16, 1)
    yield _reduction("mean", (6, 5, 28), F32, (0, 2))
    yield _reduction("sum", (1,), F32, None)
    yield _reduction("max", (130, 7), BF16, 1)
    yield _reduction("sum", (40, 1024), F32, None)
    yield _reduction("sum", (8192, 4096), F32, None, needs_gpu=True)
    yield _reduction("mean", (8192, 4104), BF16, 0, needs_gpu=True)
    yield _reduction("max", (512, 50257), BF16, 1, needs_gpu=True)
    yield _reduction("sum", (70_000 * 16, 64), BF16, 1, needs_gpu=True)
