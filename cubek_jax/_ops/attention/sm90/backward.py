"""The backward pass. It computes the weights again, and sums each gradient in one block.

With queries as rows, a step has `q . k` and `cotangent . v`. With keys as rows it has their
transposes, so one step serves both.
"""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.exponentials import LOG2_E
from cubek_jax._kernels.common.launch import Index, Ref
from cubek_jax._kernels.sm90 import pipeline
from cubek_jax._kernels.sm90.online_softmax import TILE
from cubek_jax._ops.attention.sm90 import epilogue
from cubek_jax._ops.attention.sm90.scheduler import Run, Step
from cubek_jax._ops.attention.sm90.scores import Logits, Worker

type Tiles = dict[str, jax.Array]  # By the name of the gradient.

_STREAMS = "first", "second"


def compute(worker: Worker) -> None:
    walk, geometry = worker.walk, worker.walk.geometry

    def begin(run: Run) -> Callable[[Step, Tiles], Tiles]:
        return functools.partial(_step, worker, worker.row_vectors(run))

    if held := walk.refs.rings.get("held"):
        held.await_full(0)
    zeros = {
        name: tile_ops.fill_zero((geometry.share[0], geometry.product_width(name)), "float32", TILE)
        for name in geometry.products
    }
    for name, gradient in walk.fold(worker.position, begin, zeros).items():
        if name in ("query", "key") and geometry.problem.scale:
            gradient *= geometry.problem.scale
        if name == "bias" and geometry.holds_keys:
            epilogue.store_vector(worker, name, lax.reduce_sum(gradient, [1]))
        else:
            epilogue.store_matrix(worker, name, gradient)


def _step(worker: Worker, row_vectors: Mapping[str, jax.Array], step: Step, sums: Tiles) -> Tiles:
    geometry, refs = worker.walk.geometry, worker.walk.refs
    slots = {name: refs.rings[name].await_full(step.number) for name in _STREAMS}
    columns = {
        name: refs.buffers[role].at[slots[name]]
        for name, role in zip(_STREAMS, geometry.column_factors, strict=True)
    }
    # The gradient of the values multiplies the second factor, and those of q and k the first.
    needed = {name: "second" if name == "value" else "first" for name in sums if name != "bias"}

    # Or the compiler keeps every wgmma's descriptor of the held factors in registers, and spills.
    held_slot = lax.optimization_barrier(jnp.int32(0))

    def recompute(*products: Ref) -> Tiles:
        for product, role, stream in zip(products, geometry.row_factors, _STREAMS, strict=False):
            slot: Index = slots[stream] if geometry.writes_logits else held_slot
            rows = worker.own_rows(refs.buffers[role].at[slot])
            plgpu.wgmma(product, rows, columns[stream].transpose((1, 0)))
        done = [refs.rings[name] for name in _STREAMS if name not in needed.values()]
        logits = Logits(worker, step, row_vectors)
        return _terms(logits, products, lambda: pipeline.release_after_wgmma(done, step.number))

    terms = pl.run_scoped(
        recompute, *[plgpu.ACC(geometry.share, jnp.float32)] * len(geometry.row_factors)
    )
    if "bias" in sums:
        return {"bias": sums["bias"] + terms["bias"]}

    def add(accumulators: dict[str, Ref]) -> None:
        for name, stream in needed.items():
            plgpu.wgmma(accumulators[name], terms[name], columns[stream])
        pipeline.release_after_wgmma([refs.rings[name] for name in needed.values()], step.number)

    return pl.run_state(add)({name: plgpu.ACC.init(total) for name, total in sums.items()})


def _terms(logits: Logits, products: tuple[Ref, ...], finish_products: Callable[[], None]) -> Tiles:
    """For each gradient, the tile that goes into it: the weights, or the logits' cotangent."""
    problem, names = logits.problem, list(logits.geometry.products)
    # The exponentials run beside the second matmul, unless a cap's slope would have to be kept.
    overlaps = len(products) == 2 and not problem.soft_cap
    if not overlaps:
        finish_products()
    scores, tanh = logits.scores(
        plgpu.wgmma_accumulator_load(products[0], wait_n=1 if overlaps else None)
    )
    gap = scores - logits.read("top")
    weights = lax.exp2(gap * (logits.softmax_scale * LOG2_E) - logits.read("log2_total"))
    if overlaps:
        finish_products()

    def term(name: str) -> jax.Array:
        if name == "value":
            return weights
        change = plgpu.wgmma_accumulator_load(products[1], wait_n=None) - logits.read("delta")
        change *= weights
        if name != "bias" and tanh is not None:
            change *= 1 - tanh * tanh
        # A scale that is an operand may differ between the runs of one block.
        return change * logits.scale if name in ("query", "key") and not problem.scale else change

    # Masked last, so that no NaN from a hidden key or value is left.
    dtype = jnp.float32 if "bias" in names else problem.dtype
    terms = logits.masked([term(name).astype(dtype) for name in names], 0)
    logits.release()
    return dict(zip(names, terms, strict=True))
