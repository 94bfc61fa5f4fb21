"""The tensor-core matmul: persistent blocks, each with a loader and one or two math warpgroups."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._mosaic import launch, pipeline, tile_order, tma
from cubek_jax._mosaic.launch import Index, Ref
from cubek_jax._mosaic.views import from_view, pad_to, to_view
from cubek_jax._ops.matmul.blueprint import Geometry, MatmulBlueprint
from cubek_jax._ops.matmul.problem import MatmulProblem, Matrices
from cubek_jax._plan.plan import KernelPlan

type Position = dict[str, Index]  # A tile's number along each named axis.


def run(plan: KernelPlan[MatmulProblem, MatmulBlueprint], a: jax.Array, b: jax.Array) -> jax.Array:
    problem, blueprint, layout = plan.problem, plan.blueprint, plan.problem.layout
    geometry = Geometry(problem, blueprint.tiling)
    inputs = list(zip((a, b), problem.signature.inputs, strict=True))
    operands = [
        pad_to(to_view(x, axes, array.view), geometry.padded_shape(array))
        for (x, axes), array in zip(
            inputs[::-1] if layout.swapped else inputs, (layout.lhs, layout.rhs), strict=True
        )
    ]
    cluster_size = math.prod(blueprint.cluster)
    clusters = min(geometry.cluster_tiles(blueprint.cluster), plan.device.sm_count // cluster_size)
    kernel = _Kernel(blueprint, geometry, clusters)
    out = launch.launch(
        kernel.body,
        operands,
        name=plan.name,
        out=jax.ShapeDtypeStruct(geometry.padded_shape(layout.out), problem.out_dtype),
        blocks=clusters,
        cluster_size=cluster_size,
        warpgroups=geometry.math_warpgroups + 1,
        scratch=kernel.scratch(a.dtype, jnp.dtype(problem.out_dtype)),
    )
    out = out[..., : layout.out.shape[-1]]
    return from_view(out, layout.out.view, problem.signature.output, problem.sizes)


@dataclass(frozen=True)
class _Kernel:
    blueprint: MatmulBlueprint
    geometry: Geometry
    clusters: int

    def scratch(self, dtype: jnp.dtype, out_dtype: jnp.dtype) -> list[object]:
        geometry, block = self.geometry, self.blueprint.tiling.block
        depth, layout = self.blueprint.pipeline_depth, geometry.layout

        def slots(array: Matrices, rows: int, columns: int) -> object:
            shape = (columns, rows) if array.transposed else (rows, columns)
            return tma.operand_buffer((depth, *shape), dtype, geometry.swizzle)

        return [
            slots(layout.lhs, block.m, block.k),
            slots(layout.rhs, block.k, block.n),
            tma.store_buffer(geometry.math_warpgroups, geometry.store_width, out_dtype),
            pipeline.ring_barriers(
                depth=depth,
                copies=2,
                consumers=geometry.math_warpgroups,
                clustered=self.blueprint.cluster != (1, 1),
            ),
        ]

    def body(
        self,
        lhs_gmem: Ref,
        rhs_gmem: Ref,
        out_gmem: Ref,
        lhs_smem: Ref,
        rhs_smem: Ref,
        out_smem: Ref,
        barriers: Sequence[Ref],
    ) -> None:
        full, free = barriers
        ring = pipeline.Ring(full, free, self.blueprint.pipeline_depth)
        pipeline.specialise(
            self.geometry.math_warpgroups,
            load=functools.partial(self._load, ring, lhs_gmem, rhs_gmem, lhs_smem, rhs_smem),
            compute=functools.partial(self._compute, ring, lhs_smem, rhs_smem, out_smem, out_gmem),
        )

    def _for_each_tile(self, visit: Callable[[Position, Index], None]) -> Index:
        """Calls `visit(position, steps so far)` on this block's tiles; returns the total steps."""
        layout, cluster = self.geometry.layout, self.blueprint.cluster
        grid = self.geometry.cluster_grid(cluster)

        def locate(index: Index, visited: Index) -> None:
            *batch, within = tile_order.unravel(
                index, [*(size for _, size in layout.batch), math.prod(grid)]
            )
            m, n = tile_order.banded(within, grid, self.blueprint.band)
            if cluster[0] > 1:
                m = m * cluster[0] + lax.axis_index(launch.CLUSTER)
            if cluster[1] > 1:
                n = n * cluster[1] + lax.axis_index(launch.CLUSTER)
            position = {axis: at for (axis, _), at in zip(layout.batch, batch, strict=True)}
            position |= {layout.out.rows: m, layout.out.columns: n}
            visit(position, visited * self.geometry.steps)

        tiles = self.geometry.cluster_tiles(cluster)
        return tile_order.persistent_loop(tiles, self.clusters, locate) * self.geometry.steps

    def _load(
        self, ring: pipeline.Ring, lhs_gmem: Ref, rhs_gmem: Ref, lhs_smem: Ref, rhs_smem: Ref
    ) -> None:
        layout, block = self.geometry.layout, self.blueprint.tiling.block
        along_m, along_n = self.blueprint.cluster
        step_shape = [*(size for _, size in layout.summed), self.geometry.k_steps]

        def copy(position: Position, step: Index, slot: Index, full: Ref) -> None:
            *summed, k = tile_order.unravel(step, step_shape)
            at = {axis: index for (axis, _), index in zip(layout.summed, summed, strict=True)}
            at |= position | {layout.lhs.columns: k}
            lhs = _window(lhs_gmem, layout.lhs, at, block.m, block.k)
            rhs = _window(rhs_gmem, layout.rhs, at, block.k, block.n)
            tma.load(lhs, lhs_smem.at[slot], full, multicast=along_n > 1)
            tma.load(rhs, rhs_smem.at[slot], full, multicast=along_m > 1)

        def load_tile(position: Position, first: Index) -> None:
            ring.produce(first, self.geometry.steps, functools.partial(copy, position))

        ring.drain(self._for_each_tile(load_tile))

    def _compute(
        self,
        ring: pipeline.Ring,
        lhs_smem: Ref,
        rhs_smem: Ref,
        out_smem: Ref,
        out_gmem: Ref,
        warpgroup: Index,
    ) -> None:
        layout, tiling = self.geometry.layout, self.blueprint.tiling
        stage, partition = tiling.stage, tiling.partition
        rows, width = tiling.tile.m * partition.m, tiling.tile.n
        stage_m, stage_n = tile_order.unravel(warpgroup, stage[:2])

        def operands(slot: Index) -> list[tuple[Ref, Ref]]:
            lhs = tma.operand_part(lhs_smem.at[slot], 0, stage_m, rows, layout.lhs.transposed)
            rhs, tiles = rhs_smem.at[slot], (stage_n * partition.n + j for j in range(partition.n))
            return [(lhs, tma.operand_part(rhs, 1, j, width, layout.rhs.transposed)) for j in tiles]

        def destination(position: Position, row: int, column: int) -> Ref:
            """From blocks to workers, and from workers to the pieces that they store."""
            m, n = layout.out.rows, layout.out.columns
            across = partition.n * width // self.geometry.store_width
            at = position | {
                m: (position[m] * stage.m + stage_m) * partition.m + row,
                n: (position[n] * stage.n + stage_n) * across + column,
            }
            return _window(out_gmem, layout.out, at, *out_smem.shape[-2:])

        def compute_tile(position: Position, first: Index) -> None:
            shapes = [(rows, width)] * partition.n
            products = ring.multiply(first, self.geometry.steps, shapes, operands)
            where = functools.partial(destination, position)
            tma.store_in_pieces(products, out_smem.at[warpgroup], where)

        self._for_each_tile(compute_tile)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _window(gmem: Ref, array: Matrices, at: Position, rows: int, columns: int) -> Ref:
    sides = {array.rows: rows, array.columns: columns}
    return gmem.at[tuple(tma.span(at[a], sides[a]) if a in sides else at[a] for a in array.view)]
