"""These rules say what any call can absorb. Each operation's subclass extends or limits them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax

from cubek_jax._arch import Device
from cubek_jax._core import HALVES, Plan, Signature
from cubek_jax._rewrite.absorb.calls import Call
from cubek_jax._rewrite.absorb.traffic import Traffic
from cubek_jax._rewrite.graph import Atom, Equation, Graph, nbytes
from cubek_jax._rewrite.views import Operand, Source, Strided, is_reshape, sources
from cubek_jax._runtime.sharding.partitioning import Spread

type Move = Callable[[Call], Iterable[Call]]  # It yields rewrites of a call to choose among.


@dataclass(frozen=True)
class Rules:
    """By default a call reads its operands through transposes, and absorbs nothing else."""

    graph: Graph
    traffic: Traffic
    spread: Spread

    def moves(self) -> list[Move]:
        """Lists the moves in order. After each, the call with the least estimated time is kept."""
        return [self.in_place]

    def with_source(self, call: Call, number: int, new: Operand) -> Call | None:
        """Returns the call with `new` as its operand `number`, or None if no kernel can read it."""
        old = call.operands[number]
        is_taken = sorted(new.axes) == sorted(old.axes) and not new.part and new.dtype == old.dtype
        return call.with_operand(number, new) if is_taken else None

    def bytes_moved(self, call: Call, plan: Plan, device: Device) -> tuple[int, int] | None:
        """Counts the kernel's bytes and XLA's, or returns None if XLA could fuse nothing more."""
        return None

    def in_place(self, call: Call) -> Iterator[Call]:
        """Reads operands from their sources: all at once, since two casts may pay only together."""
        numbers = range(len(call.operands))
        alone = {n: x for n in numbers if (x := self._from_source(call, n)) is not call}
        if len(alone) > 1:
            yield functools.reduce(self._from_source, alone, call)
        yield from alone.values()

    def in_final_order(self, call: Call, number: int = 0) -> Iterator[Call]:
        """Writes a result in the order of a transpose that alone reads it."""
        chain = number < len(call.results) and self._chain_to(lax.transpose_p, call, number)
        if not chain:
            return
        (result,), outputs = chain[-1].outvars, list(call.signature.outputs)
        # The call's own result is a view of the transposed one, which it could write in its place.
        inverse = np.argsort(chain[-1].params["permutation"]).tolist()
        undone = Strided.whole(result.aval.shape).transposed(inverse)
        view = undone.reshaped(call.problem.results[number].shape)
        if new := view and Source(result, view).as_operand(outputs[number]):
            outputs[number] = new.axes
            signature = Signature(call.signature.inputs, outputs[0], tuple(outputs[1:]))
            saving = 2 * nbytes(result) * self.traffic.is_needed(result)
            yield call.followed_by(chain, number).changed(signature=signature, saving=saving)

    def narrowed(self, call: Call) -> Iterator[Call]:
        """Rounds an f32 result as a cast that alone reads it would."""
        if chain := self._chain_to(lax.convert_element_type_p, call, 0):
            (result,) = chain[-1].outvars
            if call.problem.out_dtype == "float32" and (dtype := result.aval.dtype.name) in HALVES:
                saving = nbytes(call.results[0]) + nbytes(result)
                yield call.followed_by(chain).changed(out_dtype=dtype, saving=saving)

    def follower(self, call: Call, atom: Atom) -> Equation | None:
        reader = self.graph.sole_reader(atom)
        return reader if reader and reader.ctx == call.equation.ctx else None

    def saving(self, old: Atom, new: Atom) -> int:
        """Counts the bytes that XLA is spared if a call reads `new` in place of `old`."""
        return self.traffic.to_store(old) - self.traffic.to_store(new)

    def _chain_to(self, primitive: Any, call: Call, number: int) -> list[Equation]:
        """Lists the reshapes and then the `primitive` that alone read a result, if those do."""
        chain, atom = [], call.results[number]
        while (reader := self.follower(call, atom)) and is_reshape(reader):
            chain.append(reader)
            atom = reader.outvars[0]
        return [*chain, reader] if reader and reader.primitive is primitive else []

    def _from_source(self, call: Call, number: int) -> Call:
        old = call.operands[number]
        if old.part or not old.axes:
            return call
        others = "".join(x.axes for n, x in enumerate(call.operands) if n != number)
        for source in sources(self.graph, old.atom, old.shape):
            new = source.as_operand(old.axes)
            if not new or (new.part and self.spread.is_split):
                continue  # A shard's slices are left to `_runtime/hlo/alignment.py`.
            is_narrowed = new.atom.aval.dtype.itemsize > old.atom.aval.dtype.itemsize
            if is_narrowed and (self.spread.is_auto or call.may_gather(number)):
                continue  # The devices would exchange the array before its cast had narrowed it.
            if (new.axes, new.part, new.dtype) == (old.axes, None, old.dtype):
                break
            is_sized = set(old.axes) <= set(new.axes + others)  # Each axis needs an operand.
            if is_sized and (changed := self.with_source(call, number, new)):
                return changed.changed(saving=self.saving(old.atom, new.atom))
        return call


class GradientRules(Rules):
    """A call that gives gradients also writes each of them in the order that its reader wants."""

    def moves(self) -> list[Move]:
        return [self.in_place, *(functools.partial(self.in_final_order, number=n) for n in (0, 1))]


def is_exact(source: str, target: str) -> bool:
    """Says whether the dtypes are equal, or a kernel would widen `source` to `target` anyway."""
    return source == target or (source in HALVES and target == "float32")
