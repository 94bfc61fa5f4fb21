"""Cross-entropy's forward kernel is a matmul that keeps three numbers for each row of a tile."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import Device
from cubek_jax._compat import pallas
from cubek_jax._core import Forced, TileMatmulKind, inherited
from cubek_jax._expr import activations
from cubek_jax._kernels.common import exponentials, tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._kernels.common.views import from_view, pad_to, to_view
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.gemm.mainloop import M, Mainloop, N, Place
from cubek_jax._kernels.gemm.scheduler import WorkTile
from cubek_jax._ops.cross_entropy import selector
from cubek_jax._ops.cross_entropy.problem import CrossEntropyProblem
from cubek_jax._ops.cross_entropy.reference import merged, reference
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.numerics import Numerics
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.tiled import kernel as matmul
from cubek_jax._ops.matmul.tiled import parts
from cubek_jax._ops.matmul.tiled import selector as matmul_selector
from cubek_jax._runtime.frontend.arguments import broadcast
from cubek_jax._runtime.target import KernelPlan

type Plan = KernelPlan[CrossEntropyProblem, MatmulBlueprint]

_STRIP = 8  # One pair of each thread's registers covers this many of a warp's columns.
_TF32 = Numerics(("float32", "float32"), allows_tensor_cores=True)


def run(plan: Plan, *operands: jax.Array) -> list[jax.Array]:
    problem = plan.problem
    if not selector.is_fused(problem, plan.blueprint.tile_matmul):
        return reference(problem, *operands, multiply=functools.partial(_multiply, plan))
    geometry = selector.geometry_of(problem, plan.device, plan.blueprint)
    a, b = (parts.laid_out(geometry, x, operands) for x in (geometry.lhs, geometry.rhs))
    out, (height, width), tokens = geometry.out, geometry.covered, problem.tokens
    view = *(axis for axis, _ in geometry.layout.batch), out.rows
    *batch, _ = shape = out.shape_of(view)
    labels = broadcast(operands[2], problem.signature.inputs[2], tokens, problem.result.shape)
    partial = jax.ShapeDtypeStruct((width // geometry.warpgroup_tile[N], *batch, height), "float32")
    labels = tile_ops.mask(labels, (labels < 0) | (labels >= out.shape[-1]), -1)
    epilogue = _RowStatistics(
        labels=pad_to(to_view(labels, tokens, view), (*batch, height)),
        row_sum=partial,
        chosen=partial,
        row_max=partial,
        logits=out,
        view=view,
        soft_cap=problem.soft_cap,
        strip=_STRIP * geometry.backend.warps[1],
        overhangs=width > out.shape[-1],
    )
    partials = parts.gemm(geometry, plan.name, parts.mainloop(geometry, a, b), epilogue)
    totals = merged(*partials)
    return [from_view(x[..., : shape[-1]], view, tokens, problem.sizes) for x in totals]


def _multiply(plan: Plan, product: MatmulProblem, *operands: jax.Array) -> Any:
    problem, device = plan.problem, plan.device
    hints = inherited(Forced(plan.blueprint), MatmulHints).hints or MatmulHints()
    makes_logits = product.signature.inputs[:2] == problem.signature.inputs[:2]
    if replace(product, epilogue=Epilogue()) == selector.first_matmul(problem):
        blueprint = plan.blueprint
    else:
        blueprint = _inferred(product, device, hints, makes_logits)
    is_tf32 = product.numerics == _TF32
    if makes_logits and is_tf32 and blueprint.tile_matmul is TileMatmulKind.REGISTER:
        # The other passes may run on tensor cores, and must get the same logits.
        operands = *map(tile_ops.as_tf32, operands[:2]), *operands[2:]
    own = KernelPlan(name=plan.name, problem=product, blueprint=blueprint, device=device)
    return matmul.run(own, *operands)


@functools.lru_cache(maxsize=256)
def _inferred(
    product: MatmulProblem, device: Device, hints: MatmulHints, makes_logits: bool
) -> MatmulBlueprint:
    infer = selector.infer_for_logits if makes_logits else matmul_selector.infer
    return infer(product, device, hints)


class _RowStatistics(Part):
    """This epilogue stores each row's softmax sum, its label's logit and its largest logit."""

    labels: Ref
    row_sum: Ref  # It is [tiles along the vocabulary, *view], padded to whole tiles.
    chosen: Ref  # It is 0 if the label is in another tile.
    row_max: Ref
    logits: Matrices
    view: tuple[str, ...]
    soft_cap: float | None
    strip: int
    overhangs: bool

    @property
    def results(self) -> list[Ref]:
        return [self.row_sum, self.chosen, self.row_max]

    def run(self, mainloop: Mainloop, tile: WorkTile, warpgroup: Index, place: Place) -> None:
        (height, width), per_row = mainloop.warpgroup_tile, mainloop.layout.reduce(N)
        down, across = (
            tile.position[axis] * mainloop.consumers[side] + place[side]
            for side, axis in enumerate((self.logits.rows, self.logits.columns))
        )
        rows = *(tile.position[axis] for axis in self.view[:-1]), pl.ds(down * height, height)
        labels = plgpu.load(self.labels.at[rows], layout=per_row, optimized=False) - across * width
        strips = [
            x for sums in mainloop.multiply(tile, place) for x in tile_ops.cut(sums, N, self.strip)
        ]
        shape, left = strips[0].shape, self.logits.shape[-1] - across * width
        column = plgpu.broadcasted_iota(jnp.int32, shape, N, layout=mainloop.layout)

        def repeated(x: jax.Array) -> jax.Array:
            return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [M]), mainloop.layout)

        if cap := self.soft_cap:
            strips = [activations.tanh(x * (1 / cap)) * cap for x in strips]
        # Each strip compares with constants, so that no column's number takes a register.
        to_label, to_end = repeated(labels) - column, left - column
        chosen = tile_ops.mask(strips[0], to_label != 0, 0)
        for number, strip in enumerate(strips[1:], 1):
            chosen = tile_ops.select(to_label == number * self.strip, strip, chosen)
        if self.overhangs:
            strips = [
                tile_ops.mask(x, to_end <= n * self.strip, -jnp.inf) for n, x in enumerate(strips)
            ]
        row_max = lax.reduce_max(functools.reduce(lax.max, strips), [N])
        shift = tile_ops.mask(row_max, lax.abs(row_max) == jnp.inf, 0)
        weights = (exponentials.exp(x - repeated(shift)) for x in strips)
        row_sum = lax.reduce_sum(functools.reduce(lax.add, weights), [N])
        found = row_sum, lax.reduce_sum(chosen, [N]), row_max
        for gmem, vector in zip(self.results, found, strict=True):
            pallas.store(gmem.at[(across, *rows)], vector)
