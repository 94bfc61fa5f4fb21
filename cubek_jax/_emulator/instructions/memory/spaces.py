"""This module converts addresses between PTX's state spaces, and finds the memory they name."""

from collections.abc import Callable

import numpy as np

from cubek_jax._emulator.faults import RuleError
from cubek_jax._emulator.lanes import Lanes
from cubek_jax._emulator.language.decoding import Decoder, Pure, means
from cubek_jax._emulator.language.registers import U32
from cubek_jax._emulator.machine import Block, Warpgroup
from cubek_jax._emulator.storage import addresses
from cubek_jax._emulator.storage.memory import Memory

_WINDOWS = {"shared": addresses.SHARED, "param": addresses.PARAM, "local": addresses.LOCAL}
_SPACES = "global", "const", "local", "param", "param::entry", "shared", "shared::cta"
_REMOTE = "shared::cluster"
_WITHIN_WINDOW = (1 << addresses.WINDOW_BITS) - 1

# It returns the memory, every thread's address in it, and the pieces that the active ones name.
type Locate = Callable[[Warpgroup, Lanes], tuple[Memory, np.ndarray, np.ndarray]]


def take_space(op: Decoder) -> str:
    """Consumes a state space modifier. It returns "" for the generic space."""
    space = op.choice(*_SPACES, _REMOTE)
    return space if space == _REMOTE else space.partition("::")[0].replace("const", "global")


@means("cvta")
def _convert_address(op: Decoder) -> Pure:
    is_from_generic, space, kind = op.flag("to"), take_space(op), op.type()
    start = np.uint64(addresses.of_window(_WINDOWS.get(space.partition("::")[0], 0)))
    return op.compute(lambda x: x - start if is_from_generic else x + start, kind, kind)


@means("mapa")
def _map_address(op: Decoder) -> Pure:
    take_space(op)
    kind = op.type()
    kept = ~kind.dtype.type(0xFF << addresses.RANK_BITS)

    def in_block(address: np.ndarray, rank: np.ndarray) -> np.ndarray:
        return address & kept | (rank + 1).astype(kind.dtype) << addresses.RANK_BITS

    return op.compute(in_block, kind, kind, U32)


def locator(op: Decoder, at: int, space: str, size: int, used: int | None = None) -> Locate:
    """Decodes the address operand of an access of `size` bytes: see `Memory.pieces`."""
    address, buffer = op.address(at), op.buffer()
    counts_conflicts = op.opcode not in ("atom", "red", "st.async")

    def locate(group: Warpgroup, lanes: Lanes) -> tuple[Memory, np.ndarray, np.ndarray]:
        memory, places = resolve(group, lanes, space, address(group.registers))
        pieces = memory.pieces(lanes.of(places), size, used, buffer)
        if group.grid.counts and counts_conflicts and memory is group.block.shared:
            group.grid.counts.add_shared_access(lanes.threads, lanes.of(places), size)
        return memory, places, pieces

    return locate


def resolve(
    group: Warpgroup, lanes: Lanes, space: str, address: np.ndarray
) -> tuple[Memory, np.ndarray]:
    """Returns the memory that these threads access, and every thread's address in it."""
    if space == "shared":
        return group.block.shared, address
    if space in _WINDOWS:
        address = address + addresses.of_window(_WINDOWS[space])
    window = addresses.SHARED
    if space != _REMOTE:
        window = lanes.uniform(address >> addresses.WINDOW_BITS)
    if space == "global" and window < addresses.CONSTANTS:
        raise RuleError(f"out-of-bounds access: {address[lanes.first]:#x} is not a global address")
    if window == addresses.SHARED:
        address = address & _WITHIN_WINDOW
        rank = lanes.uniform(address >> addresses.RANK_BITS) << addresses.RANK_BITS
        return group.owner(rank, lanes)[0].shared, address - rank
    if window == addresses.LOCAL:
        own = np.arange(len(address)) * group.grid.local_bytes
        return group.local, (address & _WITHIN_WINDOW) + own
    return group.grid.memory_at(int(address[lanes.first])), address


def shared_place(
    group: Warpgroup, lanes: Lanes, space: str, address: np.ndarray
) -> tuple[Block, int]:
    """Returns the block and local address of a shared address that all these threads name."""
    place = lanes.uniform(address)
    if not space and place >> addresses.WINDOW_BITS == addresses.SHARED:
        return group.owner(place & _WITHIN_WINDOW, lanes)
    return group.owner(place, lanes) if space == _REMOTE else (group.block, place)
