"""What an attention kernel keeps on chip: its buffers, its pipelines and its accumulators."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from cubek_jax._arch import WARPGROUP_THREADS, WGMMA, mosaic
from cubek_jax._core import ITEMSIZE
from cubek_jax._ops.attention.fused.geometry import Buffer
from cubek_jax._ops.attention.problem import PAGED
from cubek_jax._ops.attention.sm90.layouts import TmaLayouts

ROWS = (64, 128)
COLUMNS = (64, 128, 256)

DQ_PART = 64  # The side of the square of dQ that one consumer computes in a step.

_AUXILIARY_STAGES = 2
_WIDENED_STAGES = 2  # The blueprint's depth goes to the fp8 stages, which wait for memory.
_OVERLAP_REGISTERS = 160  # For O, S and P. With more, a mask or another option spills.


# The stages of each pipeline, by the operands that arrive together through it.
type Pipelines = dict[tuple[str, ...], int]


@dataclass(frozen=True)
class Geometry(TmaLayouts):
    @property
    def overlaps_softmax(self) -> bool:
        """Whether a forward step can hold the last block's P and V beside this one's S and V."""
        problem, tile = self.problem, math.prod(self.warpgroup_tile) // WARPGROUP_THREADS
        fits = self.accumulator_registers + tile // 2 <= _OVERLAP_REGISTERS
        # A user's arithmetic may be of any length.
        is_lean = not (problem.mask or self.has_long_score_mod) and problem.weight_parts == 1
        return fits and is_lean and self.blueprint.pipeline_depth > 1

    @property
    def zeroed_tail(self) -> tuple[str, ...]:
        """What is summed over the keys, if it may hold anything past their length."""
        has_tail = self.problem.has("key_lengths") and not self.spec.holds_keys
        return self.spec.reread if has_tail else ()

    @cached_property
    def subtiles(self) -> dict[str, Buffer]:
        """For each matrix of results that reuses no operand's buffer, what one copy stores."""
        subtiles = {}
        for name in self.spec.results:
            dtype, (rows, columns) = self.results[name].dtype, self.accumulator_shape(name)
            if not (self.reused_operand(name, dtype) or self.spec.sums_columns):
                swizzle = mosaic.widest_swizzle(columns * ITEMSIZE[dtype])
                subtiles[name] = Buffer((rows, swizzle // ITEMSIZE[dtype]), dtype, swizzle)
        return subtiles

    @property
    def dq_halves(self) -> int:
        return self.extent(self.stack) * self.tiles("t") * self.consumers

    @property
    def dq_buffers(self) -> list[tuple[int, Buffer]]:
        """The stages of dS^T, and the subtiles in which the consumers' parts of dQ leave."""
        swizzle, blueprint = mosaic.SWIZZLE_BYTES[0], self.blueprint
        ds = Buffer((blueprint.block_keys, blueprint.block_queries), self.problem.dtype, swizzle)
        dq = Buffer((DQ_PART, swizzle // ITEMSIZE["float32"]), "float32", swizzle)
        return [(2, ds), (self.consumers * DQ_PART // dq.shape[1], dq)]

    @cached_property
    def narrow_buffers(self) -> dict[str, Buffer]:
        """Where fp8 keys and values arrive. Each has `pipeline_depth` stages."""
        wide = {role: self.buffers[role] for role in self.widened}
        return {
            role: replace(
                x, dtype=self.operands[role].dtype, swizzle=mosaic.widest_swizzle(x.shape[-1])
            )
            for role, x in wide.items()
        }

    @property
    def page_run(self) -> int:
        """The keys of a paged cache that one copy takes: they share a page and a block."""
        return math.gcd(self.extent(PAGED[1]), self.block("s"))

    def copies(self, role: str) -> int:
        """Those that fill one stage from device memory."""
        is_paged = PAGED in self.operands[role].view
        return self.block("s") // self.page_run if is_paged else self.buffers[role].parts

    @cached_property
    def pipelines(self) -> Pipelines:
        """In the order that a step needs them. The row operands' is filled once a tile."""
        spec, depth = self.spec, self.blueprint.pipeline_depth
        depth = min(depth, _WIDENED_STAGES) if self.widened else depth
        resident, (for_s, for_dp) = spec.rows, spec.column_groups
        if spec.streams_rows:
            resident, for_s, for_dp = (), for_s + resident[:1], for_dp + resident[1:]
        every = {for_s: depth, resident: 1 + self.blueprint.persistent}
        every[self.auxiliary] = min(depth, _AUXILIARY_STAGES)
        stages = {roles: count for roles, count in every.items() if roles} | {for_dp: depth}
        # What a step releases early can do with one stage fewer.
        is_early, limit = for_dp[0] not in spec.reread, self.device.arch.shared_memory_bytes
        if is_early and depth > 1 and self._bytes(stages) > limit:
            stages[for_dp] -= 1
        return stages

    @property
    def shared_memory_bytes(self) -> int:
        return self._bytes(self.pipelines)

    @property
    def accumulator_registers(self) -> int:
        """For the results, S and, where it is needed, dP."""
        shapes = [self.warpgroup_tile] * (1 + self.spec.needs_dp)
        shapes += map(self.accumulator_shape, self.spec.results)
        if self.problem.parts > 2 and self.spec.reread:  # See `products.accumulate`.
            shapes.append((WGMMA.m, WGMMA.m))
        return sum(map(math.prod, shapes)) // WARPGROUP_THREADS

    def _bytes(self, pipelines: Pipelines) -> int:
        sizes = [n * self.buffers[role].nbytes for roles, n in pipelines.items() for role in roles]
        sizes += (self.blueprint.pipeline_depth * x.nbytes for x in self.narrow_buffers.values())
        sizes += (self.consumers * mosaic.STORE_STAGES * x.nbytes for x in self.subtiles.values())
        if self.spec.per_query or self.spec.sums_columns:
            sizes.append(mosaic.EXCHANGE_BYTES)
        if self.spec.adds_dq:
            sizes += (count * buffer.nbytes for count, buffer in self.dq_buffers)
        if self.spec.adds_dq or self.blueprint.persistent:
            sizes.append(mosaic.TICKET_BYTES)
        return mosaic.shared_memory_bytes(sizes)
