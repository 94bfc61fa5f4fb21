"""This module tracks one warpgroup's wgmmas, from their issue until it has waited for them."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cubek_jax._emulator.faults import RuleError
from cubek_jax._emulator.settings import WARPGROUP
from cubek_jax._emulator.sync.clocks import stamp

_IN_FLIGHT = "register in flight: a wgmma that has not been waited for may still be {} {}"

type Registers = list[np.ndarray]


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Computes `a @ b.T` rounded once, so that swapping them changes no bit, as on tensor cores.

    In f32, BLAS orders each sum by the CPU and by the element's place.
    """
    return (a.astype(np.float64) @ b.astype(np.float64).mT).astype(a.dtype)


class Product(NamedTuple):
    """A product is one wgmma. Its operands are read, as [64, k] and [n, k], when it completes."""

    group: int
    a: Callable[[], np.ndarray]
    b: Callable[[], np.ndarray]
    adds: bool


@dataclass(eq=False)
class _Accumulator:
    """The registers are views of `sums`, so a move of one follows it, as it does after ptxas."""

    sums: np.ndarray
    registers: Sequence[np.ndarray]
    slots: set[int]
    group: int = 0
    products: list[Product] = field(default_factory=list)
    moved: set[int] = field(default_factory=set)


class TensorCore:
    """This is an agent whose time counts commit groups. `busy` holds the registers in use."""

    def __init__(self, agent: int) -> None:
        self.agent, self.open_group = agent, 1
        self.busy: set[int] = set()
        self._accumulators: list[_Accumulator] = []
        self._clocks: dict[int, np.ndarray] = {}  # Each group in flight has a clock.
        self._operands: dict[int, int] = {}  # This maps a register to the last group to read it.

    def issue(
        self,
        registers: Registers,
        slots: Sequence[int],
        operand_slots: Sequence[int],
        dtype: np.dtype,
        product: Product,
    ) -> None:
        for each in self._accumulators:
            if not each.slots.isdisjoint(operand_slots):
                raise RuleError(_IN_FLIGHT.format("writing", "its left operand"))
        accumulator = self._accumulator(registers, slots, dtype)
        accumulator.group = self.open_group
        accumulator.products.append(product)
        self._operands.update(dict.fromkeys(operand_slots, self.open_group))
        self.busy.update(operand_slots)

    def commit(self, clock: np.ndarray) -> None:
        """`clock` is what the four warps know: a group cannot end before each has issued it."""
        self._clocks[self.open_group] = clock
        clock[self.agent] = stamp(self.agent, self.open_group)
        self.open_group += 1

    def land(self, left: int) -> int:
        """Computes all but the last `left` groups, and returns the number of the last computed."""
        done = max(self.open_group - 1 - left, 0)
        for accumulator in self._accumulators:
            _land(accumulator, done)
        return done

    def wait(self, left: int) -> np.ndarray | None:
        """Completes all but the last `left` groups, and returns the clock to acquire."""
        done = self.land(left)
        clock = self._clocks.get(done)
        self._clocks = {group: x for group, x in self._clocks.items() if group > done}
        self._accumulators = [each for each in self._accumulators if each.group > done]
        self._operands = {slot: group for slot, group in self._operands.items() if group > done}
        self.busy.clear()
        self.busy.update(self._operands, *(each.slots for each in self._accumulators))
        return clock

    def check(self, reads: Collection[int], writes: Collection[int], names: Sequence[str]) -> None:
        for accumulator in self._accumulators:
            for slot in accumulator.slots.intersection([*reads, *writes]):
                raise RuleError(_IN_FLIGHT.format("writing", names[slot]))
        for slot in self._operands.keys() & writes:
            raise RuleError(_IN_FLIGHT.format("reading", names[slot]))

    def move(self, source: int, target: int, names: Sequence[str], *, is_masked: bool) -> None:
        """LLVM copies accumulators between wgmmas, and ptxas gives both names one register."""
        origin = next((each for each in self._accumulators if source in each.slots), None)
        for each in self._accumulators:
            if target in each.slots and (origin or target in each.moved):
                each.slots.remove(target)
                each.moved.discard(target)
        self.check((), [target], names)
        if origin:
            origin.slots.add(target)
            origin.moved.add(source)
            self.busy.add(target)
        if is_masked:  # The register will be a blend, and no longer a view.
            self.land(-1)

    def _accumulator(
        self, registers: Registers, slots: Sequence[int], dtype: np.dtype
    ) -> _Accumulator:
        held = [registers[slot] for slot in slots]
        for each in self._accumulators:
            if len(held) == len(each.registers) and all(map(operator.is_, held, each.registers)):
                return each
        if not self.busy.isdisjoint(slots):
            self.land(-1)
        sums = np.frombuffer(bytearray().join(held), dtype)
        views = list((sums.view(np.uint32) if dtype.itemsize == 2 else sums).reshape(-1, WARPGROUP))
        for slot, view in zip(slots, views, strict=True):
            registers[slot] = view
        self._accumulators.append(_Accumulator(sums, views, set(slots)))
        self.busy.update(slots)
        return self._accumulators[-1]


def _land(accumulator: _Accumulator, last_group: int) -> None:
    """Thread 32w + 4g + q holds rows 16w + g + 8h and columns 8j + 2q + c, in the order j, h, c."""
    products = [each for each in accumulator.products if each.group <= last_group]
    if not products:
        return
    del accumulator.products[: len(products)]
    sums, total = accumulator.sums, None
    for product in products:
        term = dot(product.a(), product.b())
        if not product.adds:
            sums[:], total = 0, None
        total = term if total is None else np.add(total, term, out=total)
    assert total is not None
    if sums.dtype.kind == "i":
        total = total.astype(np.int64).astype(sums.dtype)
    order = (3, 1, 0, 2, 4, 5) if sums.dtype.itemsize == 2 else (3, 1, 5, 0, 2, 4)
    sums += total.reshape(4, 2, 8, -1, 4, 2).transpose(order).ravel()
