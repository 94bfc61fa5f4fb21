"""This module defines threads' loads and stores."""

import functools
from collections.abc import Iterable

import numpy as np

from cubek_jax._emulator.faults import RuleError, require
from cubek_jax._emulator.instructions.memory import atomics, spaces
from cubek_jax._emulator.lanes import Lanes
from cubek_jax._emulator.language.decoding import Decoder, Effect, Polled, Reader, assign, means
from cubek_jax._emulator.language.registers import U32, UNSIGNED
from cubek_jax._emulator.machine import Warpgroup
from cubek_jax._emulator.settings import WARP, WARPGROUP
from cubek_jax._emulator.storage.tensor_map import CHUNK
from cubek_jax._emulator.sync.clocks import Scope, stamp

_MATRIX_ROWS = 8
_WIDEST = 2 * CHUNK  # Blackwell moves 32 bytes at once, which we track as two chunks.


def _ignore_cache_hints(op: Decoder) -> None:
    hints = (each for each in op.modifiers if each.startswith(("L1::", "L2::")))
    op.ignore("weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "v2", "v4", "v8", *hints)


def _halves(pieces: np.ndarray, size: int, used: int | None) -> list[np.ndarray]:
    """Splits a 32-byte access. An unused second half may be out of bounds, so is not read."""
    return [pieces] if size <= CHUNK else [2 * pieces, 2 * pieces + ((used or size) > CHUNK)]


@means("ld")
def _load(op: Decoder) -> Effect:
    _ignore_cache_hints(op)
    space, kind, order = spaces.take_space(op), op.type(), atomics.take_order(op)
    writers, element = [op.writer(name, kind) for name in op.parts(0)], UNSIGNED[kind.nbytes]
    size, used = kind.nbytes * len(writers), op.instruction.used_bytes
    if size > _WIDEST:
        op.refuse(f"a load of {size} bytes")
    width, locate = min(size, CHUNK), spaces.locator(op, 1, space, size, used)

    def run(group: Warpgroup, lanes: Lanes) -> Polled | None:
        memory, places, pieces = locate(group, lanes)
        halves = _halves(pieces, size, used)
        if memory.shadow:
            who = group.accessor(lanes)
            for pieces in halves:
                if order.kind:
                    memory.shadow.poll(pieces, width, who, order.scope)
                else:
                    memory.shadow.read(pieces, width, who)
        data = np.concatenate([memory.gather(pieces, width) for pieces in halves], axis=1)
        values = lanes.spread(data.view(element)).T.copy()
        for write, value in zip(writers, values, strict=True):
            write(group.registers, value)
        if not order.kind:
            return None
        atomics.observe(group, lanes, memory, places, order)
        return atomics.polled(group, memory, int(places[lanes.first]), values[0][lanes.first])

    return Effect(run)


@means("st")
def _store(op: Decoder) -> Effect:
    _ignore_cache_hints(op)
    space, kind, order = spaces.take_space(op), op.type(), atomics.take_order(op)
    size = kind.nbytes * len(names := op.parts(1))
    if size > (CHUNK if order.kind else _WIDEST):
        op.refuse(f"a store of {size} bytes")
    readers = {at: op.reader(x, kind) for at, x in enumerate(names) if x != "_" or size <= CHUNK}
    locate = spaces.locator(op, 0, space, size, used=kind.nbytes * (max(readers) + 1))

    def run(group: Warpgroup, lanes: Lanes) -> None:
        (memory, places, pieces), who = locate(group, lanes), group.accessor(lanes)
        if size > CHUNK:  # It goes element by element, since the elements named `_` are skipped.
            for at, read in readers.items():
                memory.store(pieces * len(names) + at, _stored(group, lanes, [read]), who)
            return None
        data = _stored(group, lanes, readers.values())
        if not (order.kind and memory.shadow):
            return memory.store(pieces, data, who)
        memory.shadow.update(pieces, size, who, order.scope)
        memory.scatter(pieces, data)
        group.grid.signals += 1
        return atomics.publish(group, lanes, memory, places, order)

    return Effect(run)


@means("st.async")
def _store_remotely(op: Decoder) -> Effect:
    """Stores into a block of the cluster, and counts the bytes on an mbarrier as a copy does."""
    op.ignore("weak", "cluster", "v2", "v4")
    op.one_of("mbarrier::complete_tx::bytes")
    space, kind, barrier_at = spaces.take_space(op), op.type(), op.address(2)
    readers = [op.reader(name, kind) for name in op.parts(1)]
    locate = spaces.locator(op, 0, space, kind.nbytes * len(readers))

    def run(group: Warpgroup, lanes: Lanes) -> None:
        block, place = spaces.shared_place(group, lanes, space, barrier_at(group.registers))
        memory, _, pieces = locate(group, lanes)
        require(memory is block.shared, "a store's mbarrier must be in the block that it writes to")
        data, barrier = _stored(group, lanes, readers), block.mbarrier(place)
        barrier.join_phase(group.known.of_all(lanes))
        landing = stamp(barrier.agent, barrier.phase + 1, group.step)
        who = group.accessor(lanes)._replace(stamps=landing)
        assert memory.shadow
        memory.shadow.write(pieces, data.shape[1], who, None)
        land = functools.partial(memory.scatter, pieces, data)
        group.pass_on(barrier, group.known.release(lanes), Scope.CLUSTER)
        barrier.start_copy(data.size, land, group.step)

    return Effect(run)


def _stored(group: Warpgroup, lanes: Lanes, readers: Iterable[Reader]) -> np.ndarray:
    """Returns the bytes that each thread stores."""
    values = lanes.of(np.array([read(group.registers) for read in readers]).T)
    return np.ascontiguousarray(values).view(np.uint8)


@means("ldmatrix", "stmatrix")
def _move_matrices(op: Decoder) -> Effect:
    """Lane 8i + r points at row r of matrix i. Lane 4r + q holds its elements 2q and 2q + 1."""
    op.ignore("m8n8", "b16")
    is_load, space, transposes = op.opcode == "ldmatrix", spaces.take_space(op), op.flag("trans")
    count = int(op.one_of("x1", "x2", "x4")[1:])
    slots = [op.target(name, U32) for name in op.parts(0)] if is_load else []
    readers = [] if is_load else [op.reader(name, U32) for name in op.parts(1)]
    points = np.arange(WARPGROUP) % WARP < count * _MATRIX_ROWS
    locate = spaces.locator(op, int(is_load), space, CHUNK)
    # A row counts as touched by one of the lanes that hold it, and not by the one that points.
    threads, row = np.arange(WARPGROUP), np.arange(WARPGROUP) % _MATRIX_ROWS
    lane = 4 * ((row + 1) % _MATRIX_ROWS) + row // 2 if transposes else 4 * row
    holders = threads - threads % WARP + lane

    def turned(matrices: np.ndarray) -> np.ndarray:
        halves = matrices.view(np.uint16).reshape(-1, count, _MATRIX_ROWS, _MATRIX_ROWS)
        return np.ascontiguousarray(halves.swapaxes(2, 3)) if transposes else halves

    def run(group: Warpgroup, lanes: Lanes) -> None:
        pointing, registers = lanes.where(points), group.registers
        who = group.known.accessor(pointing.of(holders), group.step)
        try:
            memory, _, pieces = locate(group, pointing)
            if not is_load:
                held = _stored(group, lanes, readers).view(np.uint32)
                words = np.ascontiguousarray(held.reshape(-1, WARP, count).swapaxes(1, 2))
                return memory.store(pieces, turned(words).view(np.uint8).reshape(-1, CHUNK), who)
            if memory.shadow:
                memory.shadow.read(pieces, CHUNK, who)
        except RuleError as error:
            error.at = int(np.searchsorted(lanes.threads, pointing.threads[error.at]))
            raise
        words = turned(memory.gather(pieces, CHUNK)).view(np.uint32).reshape(-1, count, WARP)
        values = lanes.spread(words.swapaxes(1, 2).reshape(-1, count))
        return assign(registers, slots, values.T.copy())

    return Effect(run, together=WARP)
