"""This module defines the exchanges between the lanes of a warp."""

from collections.abc import Callable

import numpy as np

from cubek_jax._emulator.faults import RuleError
from cubek_jax._emulator.instructions.bits import LOGIC
from cubek_jax._emulator.lanes import Lanes
from cubek_jax._emulator.language.decoding import Decoder, Effect, means
from cubek_jax._emulator.language.registers import PRED, S32, U32
from cubek_jax._emulator.machine import Warpgroup
from cubek_jax._emulator.settings import WARP, WARPGROUP
from cubek_jax._emulator.sync.tensor_core import Registers

_LANE = np.arange(WARPGROUP) % WARP
_WARP_START = np.arange(WARPGROUP) - _LANE
_NAN = 0x7FFFFFFF
_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum, **LOGIC}

type _Exchange = Callable[[Registers, np.ndarray], None]  # The mask is [thread, member lane].


def _among_members(op: Decoder, exchange: _Exchange) -> Effect:
    """The last operand names the lanes that take part. With fewer than all, each must be here."""
    members = op.reader(len(op.operands) - 1, U32)
    everyone = np.ones((WARPGROUP, WARP), bool)

    def run(group: Warpgroup, lanes: Lanes) -> None:
        bits = members(group.registers)
        if lanes.is_all and not np.count_nonzero(~bits):
            return exchange(group.registers, everyone)
        named = (bits[:, None] >> _LANE[:WARP].astype(np.uint32) & 1).astype(bool)
        live, here = (x.mask.reshape(-1, WARP).repeat(WARP, 0) for x in (group.live, lanes))
        wrong = lanes.of((named & live & ~here).any(1) | ~named[np.arange(WARPGROUP), _LANE])
        if wrong.any():
            raise RuleError(
                "divergence: the member mask is not the lanes here", int(wrong.argmax())
            )
        return exchange(group.registers, named & live)

    is_whole = op.operands[-1] in ("-1", "0xffffffff", "0xFFFFFFFF", "4294967295")
    return Effect(run, together=WARP if is_whole else 1)


@means("shfl")
def _shuffle(op: Decoder) -> Effect:
    mode, kind = op.one_of("idx", "bfly", "up", "down"), op.type()
    value, *is_inside = op.parts(0)
    slots = op.target(value, kind), op.target(is_inside[0] if is_inside else "_", PRED)
    source, offset, limits = op.reader(1, kind), op.reader(2, U32), op.reader(3, U32)
    patterns: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}

    def exchange(registers: Registers, _: np.ndarray) -> None:
        b, c = offset(registers), limits(registers)
        if (key := b.tobytes() + c.tobytes()) not in patterns:
            patterns.clear()
            patterns[key] = _shuffled(mode, b.astype(np.int64) & 31, c.astype(np.int64))
        threads, registers[slots[1]] = patterns[key]
        registers[slots[0]] = source(registers).take(threads)

    return _among_members(op, exchange)


def _shuffled(mode: str, offset: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the thread that each one reads, and whether that was inside its segment."""
    segment = limits >> 8 & 31
    first = _LANE & segment
    last = first | limits & 31 & ~segment
    lane = {
        "idx": first | offset & ~segment,
        "bfly": _LANE ^ offset,
        "up": _LANE - offset,
        "down": _LANE + offset,
    }[mode]
    is_inside = lane >= last if mode == "up" else lane <= last
    return _WARP_START + np.where(is_inside, lane, _LANE), is_inside


@means("elect")
def _elect(op: Decoder) -> Effect:
    slots = op.target(op.parts(0)[0], U32), op.target(op.parts(0)[1], PRED)

    def exchange(registers: Registers, members: np.ndarray) -> None:
        leader = members.argmax(1)
        registers[slots[0]], registers[slots[1]] = leader.astype(np.uint32), leader == _LANE

    return _among_members(op, exchange)


@means("vote")
def _vote(op: Decoder) -> Effect:
    mode, kind = op.one_of("all", "any", "uni", "ballot"), op.type()
    slot, votes = op.target(0, kind), op.reader(1, PRED)

    def exchange(registers: Registers, members: np.ndarray) -> None:
        cast = _of_warp(votes(registers))
        ayes, has_no = cast & members, (~cast & members).any(1)
        if mode == "ballot":
            registers[slot] = np.packbits(ayes, 1, "little").view(np.uint32).ravel()
        else:
            has_aye = ayes.any(1)
            registers[slot] = {"all": ~has_no, "any": has_aye, "uni": has_aye != has_no}[mode]

    return _among_members(op, exchange)


@means("redux")
def _reduce(op: Decoder) -> Effect:
    name, kind = op.one_of(*_REDUCTIONS), op.type()
    if kind.is_float:
        return _reduce_floats(op, name)
    slot, values, limits = op.target(0, kind), op.reader(1, kind), np.iinfo(kind.dtype)
    neutral = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)

    def exchange(registers: Registers, members: np.ndarray) -> None:
        registers[slot] = _REDUCTIONS[name].reduce(
            _of_warp(values(registers)), 1, kind.dtype, where=members, initial=neutral
        )

    return _among_members(op, exchange)


def _reduce_floats(op: Decoder, name: str) -> Effect:
    """Compares the floats by their bits, which puts -0 below +0."""
    keeps_nan, kept_bits = op.flag("NaN"), 0x7FFFFFFF if op.flag("abs") else -1
    slot, values = op.target(0, U32), op.reader(1, S32)
    neutral = _NAN if name == "min" else ~_NAN

    def flipped(bits: np.ndarray) -> np.ndarray:
        return bits ^ (bits >> 31 & _NAN)

    def exchange(registers: Registers, members: np.ndarray) -> None:
        bits = _of_warp(values(registers) & np.int32(kept_bits))
        is_nan = np.isnan(bits.view(np.float32))
        counted = members & ~is_nan
        best = _REDUCTIONS[name].reduce(flipped(bits), 1, where=counted, initial=neutral)
        gives_nan = (members & is_nan).any(1) if keeps_nan else ~counted.any(1)
        registers[slot] = np.where(gives_nan, np.int32(_NAN), flipped(best)).view(np.uint32)

    return _among_members(op, exchange)


@means("bar.warp")
def _converge(op: Decoder) -> Effect:
    """This is the only warp instruction that orders memory. A shuffle or a vote does not."""
    meet, members = _among_members(op, lambda registers, members: None), op.reader(0, U32)

    def run(group: Warpgroup, lanes: Lanes) -> None:
        meet.run(group, lanes)
        for alike in lanes.by_value(members(group.registers)):
            for part in alike.by_warp:
                group.known.acquire(part, group.known.release(part))

    return Effect(run, together=meet.together)


@means("activemask")
def _active_mask(op: Decoder) -> Effect:
    slot = op.target(0, op.type())

    def run(group: Warpgroup, lanes: Lanes) -> None:
        masks = np.packbits(lanes.mask, bitorder="little").view(np.uint32)
        group.registers[slot] = masks.repeat(WARP)

    return Effect(run)


def _of_warp(register: np.ndarray) -> np.ndarray:
    """Returns, for each thread, the values of all its warp's lanes."""
    return register.reshape(-1, WARP).repeat(WARP, 0)
