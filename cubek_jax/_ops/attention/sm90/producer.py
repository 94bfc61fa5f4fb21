"""The warpgroup that fills an attention kernel's rings."""

import functools
from collections.abc import Callable

from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common.launch import Index, Ref
from cubek_jax._kernels.sm90 import tma
from cubek_jax._ops.attention.sm90.arrays import FIELD
from cubek_jax._ops.attention.sm90.scheduler import Position, Run, Step, Walk


def load(walk: Walk) -> None:
    geometry, position = walk.geometry, walk.locate()
    if held := geometry.streams.get("held"):
        for role in held.operands:
            _copy(walk, role, position, 0, walk.refs.rings["held"].full.at[0])

    def begin(run: Run) -> Callable[[Step, None], None]:
        return lambda step, _: _load_step(walk, step)

    walk.fold(position, begin, None)


def _load_step(walk: Walk, step: Step) -> None:
    geometry = walk.geometry
    position = step.run.position | {geometry.columns: step.block}
    for name, stream in geometry.streams.items():
        if name == "held":
            continue
        ring = walk.refs.rings[name]
        slot = ring.await_free(step.number)
        for role in stream.operands:
            if role == geometry.cleared_factor:
                _copy_clearing_tail(walk, role, step, slot, ring.full.at[slot])
            else:
                _copy(walk, role, position, slot, ring.full.at[slot])


def _copy(walk: Walk, role: str, position: Position, slot: Index, barrier: Ref) -> None:
    geometry = walk.geometry
    view, buffer = geometry.operands[role].view, geometry.buffers[role]
    inner = [axis for axis in view if axis not in tuple(geometry.stack)]
    sizes = dict(zip(inner, buffer.shape, strict=True))
    parts = [(0 if axis in (FIELD, "d", "e") else position[axis], sizes.get(axis)) for axis in view]
    gmem = tma.window(walk.refs.operands[role], parts, tiled=bool(buffer.swizzle))
    tma.load(gmem, walk.refs.buffers[role].at[slot], barrier)


def _copy_clearing_tail(walk: Walk, role: str, step: Step, slot: Index, full: Ref) -> None:
    """A cache may hold anything past its length, and a weight of zero does not cancel a NaN."""
    geometry, smem = walk.geometry, walk.refs.buffers[role].at[slot]
    copy = functools.partial(_copy, walk, role, step.run.position | {"s": step.block}, slot)
    filled = step.run.band.columns - step.block * smem.shape[0]

    def copy_and_clear() -> None:
        copy(walk.refs.cleared)
        plgpu.barrier_wait(walk.refs.cleared)
        tma.zero_rows_from(smem, filled, geometry.swizzle(geometry.operands[role].view))
        plgpu.commit_smem()
        plgpu.barrier_arrive(full)

    lax.cond(filled < smem.shape[0], copy_and_clear, lambda: copy(full))
