"""The buffers and the registers of an attention kernel whose threads all load and multiply."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cubek_jax._arch import VECTOR_BYTES, WARPGROUP_THREADS, cost, mosaic
from cubek_jax._arch.sm100 import SM100
from cubek_jax._core import FP8, ITEMSIZE, Slice, View, round_up
from cubek_jax._ops.attention.fused.arrays import Array
from cubek_jax._ops.attention.fused.geometry import Buffer, Geometry
from cubek_jax._ops.attention.fused.specs import DKV, FORWARD
from cubek_jax._ops.attention.problem import ROLES

ROWS = (64, 128, 256)
COLUMNS = (16, 32, 64, 128)
MAX_ACCUMULATOR_REGISTERS = 192
STRIP = 64  # The columns that are summed from zero at a time, where there are three parts.
_OTHER_REGISTERS = 72  # guessed: for fragments, addresses and the softmax's state


@dataclass(frozen=True)
class MmaGeometry(Geometry):
    moved_elements = VECTOR_BYTES // 2
    always_walks_twice = False

    @cached_property
    def consumer_rows(self) -> int:
        """With 128, a warp has two tiles of 16 rows, and loads half as many fragments for each."""
        has_room = self.excess_registers(ROWS[1]) <= 0
        rows = self.block(self.rows)
        return ROWS[1] if rows > ROWS[1] or (rows == ROWS[1] and has_room) else ROWS[0]

    def registers_for(self, rows: int) -> int:
        """A thread's accumulators, if its warpgroup has so many rows."""
        spec, columns = self.spec, self.block(self.columns)
        widths = [columns] * (1 + spec.needs_dp)
        widths += (
            columns if name == "dbias" else self.width(self.heads_view(axes))
            for name, axes in self.accumulated.items()
        )
        return rows * sum(widths) // WARPGROUP_THREADS

    @property
    def accumulator_registers(self) -> int:
        return self.registers_for(self.consumer_rows)

    def excess_registers(self, rows: int) -> int:
        """Above zero, ptxas would spill. The allowances are fitted to what it compiles."""
        problem, spec, is_tall = self.problem, self.spec, rows > ROWS[0]
        tile = rows * self.block(self.columns) // WARPGROUP_THREADS
        has_options = set(problem.roles) & set(ROLES[3:]) or problem.score_mod or problem.mask
        is_plain = not (has_options or problem.soft_cap or all(self.edges) or problem.parts > 1)
        # A tall tile doubles what is kept for each row, of which dK and dV keep nothing.
        is_lean = is_plain and (not is_tall or (self.block(self.rows) == rows and spec is DKV))
        is_blackwell = self.device.arch.version >= SM100.version
        allowances = [
            (32, is_blackwell or not is_lean or tile > ROWS[0]),
            (32, is_tall and is_blackwell),
            (2 * tile, spec.is_tangent and is_blackwell),
            (16, is_tall and (all(self.edges) or self.is_irregular)),  # The masks' indices.
            (32, is_tall and (problem.parts > 1 or spec.is_tangent)),  # Further fragments.
            (3 * tile, "dbias" in spec.results and problem.has("bias")),  # Each element's address.
            (64 + 3 * tile, problem.parts > 2),  # A strip's own sums, and the parts.
        ]
        further = sum(count for count, applies in allowances if applies)
        return self.registers_for(rows) + further - MAX_ACCUMULATOR_REGISTERS

    @cached_property
    def blocks_on_an_sm(self) -> int:
        registers = self.accumulator_registers + _OTHER_REGISTERS
        nbytes = self.shared_memory_bytes
        return cost.blocks_on_an_sm(self.device.arch, self.consumers, registers, nbytes)

    @property
    def staggers(self) -> bool:
        """With one stage each, V loads while K is multiplied, and the next K while V is."""
        return self.spec is FORWARD and self.blueprint.pipeline_depth == 1 and not self.widened

    @cached_property
    def streamed(self) -> tuple[str, ...]:
        """The operands that each step loads."""
        resident = () if self.spec.streams_rows else self.spec.rows
        return tuple(role for role in self.buffers if role not in resident)

    def stages(self, role: str) -> int:
        is_staged = role in self.streamed and role not in self.widened
        return self.blueprint.pipeline_depth if is_staged else 1

    @cached_property
    def narrow_buffers(self) -> dict[str, Buffer]:
        """Where fp8 keys and values arrive. Each has `pipeline_depth` stages."""
        wide = {role: self.buffers[role] for role in self.widened}
        return {
            role: replace(
                x, dtype=self.operands[role].dtype, swizzle=mosaic.dividing_swizzle(x.shape[-1])
            )
            for role, x in wide.items()
        }

    @cached_property
    def shared_memory_bytes(self) -> int:
        sizes = [self.stages(role) * x.nbytes for role, x in self.buffers.items()]
        sizes += (self.blueprint.pipeline_depth * x.nbytes for x in self.narrow_buffers.values())
        if self.spec.per_query or self.spec.sums_columns:
            sizes.append(mosaic.EXCHANGE_BYTES)
        return mosaic.shared_memory_bytes(sizes)

    @property
    def widened(self) -> tuple[str, ...]:
        return self.spec.columns if self.problem.operand("key").dtype in FP8 else ()

    def flat_shape(self, axes: str) -> tuple[int, ...]:
        return self.extent(axes[:-1]), self.extent(axes[-1])

    def can_read(self, role: str, part: Slice) -> bool:
        along_rows = math.gcd(part.starts[-1], part.whole[-1])
        return along_rows * ITEMSIZE[self.operands[role].dtype] % VECTOR_BYTES == 0

    def tile_swizzle(self, dtype: str) -> int | None:
        return mosaic.dividing_swizzle(
            self.warpgroup_tile[not self.spec.holds_keys] * ITEMSIZE[dtype]
        )

    def tiled(self, view: View, dtype: str, swizzle: Any) -> Array:
        """Copies check their bounds, so rows need only start on 16-byte boundaries."""
        return self._with_rows_of(VECTOR_BYTES // ITEMSIZE[dtype], view, dtype)

    def like_heads(self, view: View, dtype: str) -> Array:
        return self.tiled(view, dtype, None)

    def clipped(self, view: View, dtype: str) -> Array:
        """Threads store its pairs straight from their registers."""
        return self._with_rows_of(2, view, dtype)

    def _with_rows_of(self, multiple: int, view: View, dtype: str) -> Array:
        *outer, last = map(self.size, view)
        return Array(view, (*outer, round_up(last, multiple)), dtype)
