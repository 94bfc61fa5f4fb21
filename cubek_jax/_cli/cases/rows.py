"""Lists the cases of `scale_and_mask`, the reductions and softmax."""

from collections.abc import Iterator
from typing import Any

import cubek_jax as ck
from cubek_jax._cli.cases import case
from cubek_jax._cli.cases.case import BF16, F16, F32, BenchCase, CheckCase, array, calling, label

type Shape = tuple[int, ...]


def checks() -> list[CheckCase]:
    return [*_masked_scales(), *_reductions(), *_softmaxes()]


def benchmarks() -> list[BenchCase]:
    return [*_timed_masked_scales(), *_timed_reductions(), *_timed_softmaxes()]


def _masked_scale(
    shape: Shape, dtype: str, mask: Shape | ck.masks.Mask, **fields: Any
) -> CheckCase:
    x, scale = array(*shape, dtype=dtype), array(dtype=dtype)
    if isinstance(mask, tuple):
        keep = array(*mask, dtype="bool")
        name = case.case_name("scale_and_mask", x, keep)
        return case.checked(name, calling("scale_and_mask"), x, scale, keep, **fields)
    name = case.case_name("scale_and_mask", x, note=str(mask))
    return case.checked(name, calling("scale_and_mask", mask=mask), x, scale, **fields)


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
    op: str, shape: Shape, dtype: str, axis: Any, routine: Any = None, **fields: Any
) -> CheckCase:
    x = array(*shape, dtype=dtype)
    return case.checked(
        case.case_name(op, x, note=f"axis={axis} {routine or ''}"),
        calling(op, axis=axis),
        x,
        ours=case.ours_with(ck.Inferred(ck.ReduceHints(routine=routine))),
        has_gradients=dtype != "int32" and not op.startswith("arg"),
        **fields,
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
    yield case.checked(
        "logsumexp f32[24,40] of huge logits over a temperature",
        lambda ops, x: ops.logsumexp(x / 0.7, 1),
        array(24, 40, dtype=F32),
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
    op: str, shape: Shape, dtype: str, axis: int, *, causal: bool = False, **fields: Any
) -> CheckCase:
    x, where = array(*shape, dtype=dtype), ck.masks.Causal() if causal else None
    name = case.case_name(op, x, note=f"axis={axis} {'causal' if causal else ''}")
    return case.checked(name, calling(op, axis=axis, where=where, scale=0.75), x, **fields)


def _softmaxes() -> Iterator[CheckCase]:
    yield _softmax("softmax", (3, 37, 37), BF16, 2, causal=True)
    yield _softmax("log_softmax", (3, 2051), F32, 1)
    yield _softmax("softmax", (2, 70, 24), F16, 1)
    yield _softmax("log_softmax", (1, 20000), BF16, 1)
    yield _softmax("softmax", (1030, 16384), F32, 1, needs_gpu=True)
    yield _softmax("log_softmax", (1100, 50257), BF16, 1, needs_gpu=True)
    yield _softmax("softmax", (1, 151936), F32, 1, needs_gpu=True)
    yield _softmax("log_softmax", (4100, 1032), BF16, 0, needs_gpu=True)
    yield _softmax("softmax", (4, 2048, 2048), BF16, 2, causal=True, needs_gpu=True)


def _timed_masked_scales() -> Iterator[BenchCase]:
    def call(ops: Any, x: Any, mask: Any = None) -> Any:
        return ops.scale_and_mask(x, 0.125, ck.masks.Causal() if mask is None else mask)

    scores, padding = array(8, 12, 1024, 1024), array(8, 1, 1, 1024, dtype="bool")
    for x in scores, array(8, 12, 1024, 1024, dtype=F32), array(256, 12, 197, 197):
        yield case.timed(f"scale_and_mask {label(x)}, causal", call, x)
    yield case.timed(f"scale_and_mask {label(scores)}, padding", call, scores, padding)


def _timed(
    op: str, shape: Shape, dtype: str, axis: Any, note: str = "", ours: Any = ck
) -> BenchCase:
    x = array(*shape, dtype=dtype)
    return case.timed(f"{op} {label(x)}, axis={axis}{note}", calling(op, axis=axis), x, ours=ours)


def _timed_reductions() -> Iterator[BenchCase]:
    for dtype in BF16, F32:
        for length in 64, 1024, 16384, 262144:
            yield _timed("sum", (2**27 // length, length), dtype, 1)
        yield _timed("sum", (32768, 4096), dtype, 0)
    yield _timed("sum", (32768, 4096), F32, None)
    yield _timed("mean", (131072, 768), BF16, 1)
    yield _timed("max", (4096, 50257), BF16, 1)
    yield _timed("max_abs", (32768, 4096), BF16, 1)
    yield _timed("min", (2**24, 7), F32, 1)
    yield _timed("argmax", (1, 151936), F32, 1)
    yield _timed("argmax", (32768, 4096), BF16, 0)
    yield _timed("logsumexp", (4096, 50257), BF16, 1)
    for axis in 1, 2:
        yield _timed("sum", (32, 512, 4095), F32, axis)
        for x in ck.reduce_strategies():
            yield _timed("sum", (32, 512, 4095), F32, axis, f", {x.id}", case.ours_with(x.strategy))


def _timed_softmaxes() -> Iterator[BenchCase]:
    for dtype in BF16, F32:
        for length in 64, 1024, 16384, 65536, 262144:
            yield _timed("softmax", (2**27 // length, length), dtype, 1)
    yield _timed("softmax", (32, 512, 4095), F32, 2)
    yield _timed("softmax", (32768, 4096), BF16, 0)
    yield _timed("softmax", (1, 151936), F32, 1)
    for op, x in ("softmax", array(32768, 4096)), ("log_softmax", array(4096, 50257)):
        yield case.timed(f"{op} {label(x)}, with its gradient", case.training(calling(op)), x, x)
