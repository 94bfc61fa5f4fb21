"""With `cp.async`, each thread copies up to 16 bytes to shared memory, and waits for its own."""

import numpy as np

from cubek_jax._emulator.faults import RuleError
from cubek_jax._emulator.instructions.memory import spaces
from cubek_jax._emulator.lanes import Lanes
from cubek_jax._emulator.language.decoding import Decoder, Effect, Reader, means
from cubek_jax._emulator.language.registers import PRED, U32
from cubek_jax._emulator.machine import Warpgroup
from cubek_jax._emulator.storage.tensor_map import CHUNK


@means("cp.async")
def _copy(op: Decoder) -> Effect:
    """The bytes arrive at once, since whoever touches them before the wait is reported anyway."""
    sizes = (CHUNK,) if op.one_of("ca", "cg") == "cg" else (4, 8, CHUNK)
    has_policy = op.flag("L2::cache_hint")
    op.ignore("L2::64B", "L2::128B", "L2::256B")
    if (spaces.take_space(op), spaces.take_space(op)) != ("shared", "global"):
        op.refuse("a copy that is not from global to shared memory")
    source, size = op.address(1), op.number(2)
    if size not in sizes:
        op.refuse(f"a copy of {size} bytes")
    wanted = _bytes_read(op, size) if len(op.operands) - has_policy > 3 else None
    locate = spaces.locator(op, 0, "shared", size)

    def run(group: Warpgroup, lanes: Lanes) -> None:
        registers = group.registers
        counts = wanted(registers) if wanted else np.full(len(lanes.mask), size)
        if (lanes.of(counts) > size).any():
            raise RuleError(f"out-of-bounds access: a copy of {size} bytes cannot read more")
        data = _read(group, lanes, source(registers), counts, size)
        shared, _, pieces = locate(group, lanes)
        landing = group.async_copies.issue(lanes, group.step)[:, None]
        who = group.accessor(lanes)._replace(stamps=landing)
        shared.store(pieces, lanes.of(data), who)

    return Effect(run)


def _bytes_read(op: Decoder, size: int) -> Reader:
    """The fourth operand is a count of bytes to read, or a predicate that says to read none."""
    if not op.is_predicate(3):
        return op.reader(3, U32)
    ignores = op.reader(3, PRED)
    return lambda registers: np.where(ignores(registers), 0, size)


def _read(
    group: Warpgroup, lanes: Lanes, address: np.ndarray, counts: np.ndarray, size: int
) -> np.ndarray:
    """Returns every thread's bytes, with zeros for those that it does not read."""
    data = np.zeros((len(address), size), np.uint8)
    for count in np.unique(lanes.of(counts)).tolist():
        if not count:
            continue
        reading = lanes.where(counts == count)
        try:
            memory, places = spaces.resolve(group, reading, "global", address)
            pieces = memory.pieces(reading.of(places), size, count)
            if memory.shadow:
                memory.shadow.read(pieces, size, group.accessor(reading))
        except RuleError as error:
            error.at = int(np.searchsorted(lanes.threads, reading.threads[error.at]))
            raise
        data[reading.threads, :count] = memory.gather(pieces, size)[:, :count]
    return data


@means("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
def _commit_or_wait(op: Decoder) -> Effect:
    """`wait_all` does both: it commits a group, and then waits until none is left."""
    commits, waits = not op.opcode.endswith("wait_group"), "wait" in op.opcode
    left = 0 if commits else op.number(0)

    def run(group: Warpgroup, lanes: Lanes) -> None:
        if commits:
            group.async_copies.commit(lanes)
        if waits:
            group.async_copies.wait(lanes, left)

    return Effect(run)
