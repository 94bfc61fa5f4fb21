"""Atomics and fences, and the order that they make between threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cubek_jax._emulator.clocks import PROXY_SPACES, merged
from cubek_jax._emulator.decoding import Decoder, Effect, Polled, means
from cubek_jax._emulator.instructions import spaces
from cubek_jax._emulator.lanes import Lanes
from cubek_jax._emulator.machine import Warpgroup
from cubek_jax._emulator.memory import Memory

_SPIN = 64  # A load that comes round again within so many instructions is waiting.

UPDATES: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def take_order(op: Decoder) -> str:
    """The empty string for a weak access. Every scope counts as the whole device."""
    op.ignore(*spaces.SCOPES)
    return op.choice("volatile", "relaxed", "acquire", "release", "acq_rel")


@means("atom", "red")
def _update(op: Decoder) -> Effect:
    op.ignore("noftz", "v2", "v4", "v8")
    space, order, kind = spaces.take_space(op), take_order(op) or "relaxed", op.type()
    update, at = UPDATES[op.one_of(*UPDATES)], int(op.opcode == "atom")
    writers, address = [op.writer(name, kind) for name in op.parts(0)] if at else [], op.address(at)
    operands = [
        [op.reader(name, kind) for name in op.parts(n)] for n in range(at + 1, len(op.operands))
    ]
    size = kind.nbytes * len(operands[0])

    def run(group: Warpgroup, lanes: Lanes) -> Polled | None:
        memory, places = spaces.resolve(group, lanes, space, address(group.registers))
        pieces = memory.pieces(lanes.of(places), size)
        memory.require_writable()
        if memory.shadow:
            memory.shadow.update(pieces, size, group.accessor(lanes.warp_of_thread))
        values = [
            lanes.of(np.hstack([read(group.registers).reshape(len(places), -1) for read in each]))
            for each in operands
        ]
        old = _apply(group, memory.data.view(kind.dtype), pieces, update, values)
        parts = lanes.spread(old).reshape(len(places), len(operands[0]), -1).swapaxes(0, 1)
        for write, part in zip(writers, parts, strict=False):
            write(group.registers, part.ravel().copy())
        if writers:
            observe(group, lanes, memory, lanes.of(places), order)
        publish(group, lanes, memory, lanes.of(places), order)
        return polled(group, memory, int(places[lanes.first]), old[0, 0]) if writers else None

    return Effect(run)


def _apply(
    group: Warpgroup,
    data: np.ndarray,
    pieces: np.ndarray,
    update: Callable[..., np.ndarray],
    values: list[np.ndarray],
) -> np.ndarray:
    """Threads that name the same address take turns. Returns what each one found."""
    cells = data.reshape(-1, values[0].shape[1])
    old, left = np.empty_like(values[0]), np.arange(len(pieces))
    while len(left):
        now = left[np.unique(pieces[left], return_index=True)[1]]
        old[now] = cells[pieces[now]]
        cells[pieces[now]] = update(old[now], *(each[now] for each in values))
        group.grid.signals += cells[pieces[now]].tobytes() != old[now].tobytes()
        left = np.setdiff1d(left, now)
    return old


def _visits(group: Warpgroup, lanes: Lanes, memory: Memory, places: np.ndarray) -> set[Any]:
    """Each warp with each place that it names. An operand and its result are one place."""
    keys = ((id(memory.data), place - memory.start) for place in places.tolist())
    return set(zip((lanes.warp_of_thread + group.first_warp).tolist(), keys, strict=True))


def publish(group: Warpgroup, lanes: Lanes, memory: Memory, places: np.ndarray, order: str) -> None:
    """A write passes on what its warp knew at its last release, whether that is now or a fence."""
    clocks, released = group.clocks, group.grid.released
    if order in ("release", "acq_rel"):
        for warp in group.warps(lanes):
            clocks.fence_release(warp)
    for warp, place in _visits(group, lanes, memory, places):
        if (clock := clocks.fenced(warp)) is not clocks.nothing:
            released[place] = merged([released.get(place, {}), clocks.exported(clock)])


def observe(group: Warpgroup, lanes: Lanes, memory: Memory, places: np.ndarray, order: str) -> None:
    for warp, place in _visits(group, lanes, memory, places):
        if knowledge := group.grid.released.get(place):
            group.clocks.see(warp, knowledge)
    if order in ("acquire", "acq_rel"):
        for warp in group.warps(lanes):
            group.clocks.fence_acquire(warp)


def is_spinning(group: Warpgroup) -> bool:
    """Whether the step that is running did so a moment ago, and there has been no signal since."""
    group.grid.polls += 1
    changes, then = group.polls.get(group.step, (-1, 0))
    group.polls[group.step] = group.grid.signals, group.executed
    return changes == group.grid.signals and group.executed - then <= _SPIN


def polled(group: Warpgroup, memory: Memory, place: int, value: Any) -> Polled | None:
    if not is_spinning(group):
        return None
    return Polled(f"the {value} at byte {place - memory.start} of {memory.name} to change")


@means("fence", "membar")
def _fence(op: Decoder) -> Effect:
    op.ignore(*spaces.SCOPES, "gl", "sc", "acq_rel", "mbarrier_init")
    only = op.choice("acquire", "release")

    def run(group: Warpgroup, lanes: Lanes) -> None:
        for warp in group.warps(lanes):
            if only != "release":
                group.clocks.fence_acquire(warp)
            if only != "acquire":
                group.clocks.fence_release(warp)

    return Effect(run)


@means("fence.proxy.async")
def _proxy_fence(op: Decoder) -> Effect:
    space = spaces.take_space(op).partition("::")[0]

    def run(group: Warpgroup, lanes: Lanes) -> None:
        for each in [space] if space else PROXY_SPACES:
            group.clocks.fence_proxy(group.rows(lanes), each)

    return Effect(run)
