"""What any operation can absorb. Each operation's rules add to these, and limit them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from jax import lax

from cubek_jax._arch import Device
from cubek_jax._core import HALVES, Plan, Signature
from cubek_jax._rewrite.absorb.calls import Call, Operand
from cubek_jax._rewrite.absorb.traffic import Traffic
from cubek_jax._rewrite.graph import Atom, Equation, Graph, nbytes
from cubek_jax._rewrite.views import Arrangement, Strided, is_reshape, sources

type Move = Callable[[Call], Iterable[Call]]  # Gives the rewrites of a call to choose among.


@dataclass(frozen=True)
class Rules:
    graph: Graph
    traffic: Traffic
    takes_slices: bool  # Not where the call is split over devices.

    def moves(self) -> list[Move]:
        return [self.in_place]

    def with_source(self, call: Call, number: int, atom: Atom, how: Arrangement) -> Call | None:
        """The call, reading its operand `number` from `atom`; or None if its kernels cannot."""
        raise NotImplementedError

    def bytes_moved(self, call: Call, plan: Plan, device: Device) -> tuple[int, int] | None:
        """With the kernel, and with XLA. None if XLA could fuse nothing that is left."""
        return None

    def in_place(self, call: Call) -> Iterator[Call]:
        """All operands at once, since two casts may pay only together, and then each alone."""
        numbers = range(len(call.operands))
        alone = {n: x for n in numbers if (x := self._from_source(call, n)) is not call}
        if len(alone) > 1:
            yield functools.reduce(self._from_source, alone, call)
        yield from alone.values()

    def in_final_order(self, call: Call, number: int = 0) -> Iterator[Call]:
        """Writes a result in the order of a transpose that alone reads it."""
        axes, chain = call.signature.outputs[number], self.reshapes_after(call, number)
        last = self.follower(call, chain[-1].outvars[0] if chain else call.results[number])
        if not (last and last.primitive is lax.transpose_p):
            return
        own = Strided.whole(call.problem.results[number].shape)
        runs = Strided.whole(last.invars[0].aval.shape).transposed(last.params["permutation"]).runs

        def place(axis: int) -> tuple[int, int]:
            stride = own.strides[axis]
            within = (n for n, (size, step) in enumerate(runs) if step <= stride < size * step)
            return next(within, 0), -stride

        moving = sorted((x for x, size in enumerate(own.shape) if size > 1), key=place)
        order = [moving.pop(0) if size > 1 else x for x, size in enumerate(own.shape)]
        if own.transposed(order).runs == runs:
            outputs = list(call.signature.outputs)
            outputs[number] = "".join(axes[x] for x in order)
            signature = Signature(call.signature.inputs, outputs[0], tuple(outputs[1:]))
            saving = 2 * nbytes(last.outvars[0]) * self.traffic.is_needed(last.outvars[0])
            yield call.followed_by([*chain, last], number).changed(
                signature=signature, saving=saving
            )

    def narrowed(self, call: Call) -> Iterator[Call]:
        """Rounds an f32 result as a cast that alone reads it would."""
        chain = self.reshapes_after(call)
        last = self.follower(call, chain[-1].outvars[0] if chain else call.results[0])
        if last and last.primitive is lax.convert_element_type_p:
            dtype = last.outvars[0].aval.dtype.name
            if call.problem.out_dtype == "float32" and dtype in HALVES:
                saving = nbytes(call.results[0]) + nbytes(last.outvars[0])
                yield call.followed_by([*chain, last]).changed(out_dtype=dtype, saving=saving)

    def follower(self, call: Call, atom: Atom) -> Equation | None:
        reader = self.graph.sole_reader(atom)
        return reader if reader and reader.ctx == call.equation.ctx else None

    def reshapes_after(self, call: Call, number: int = 0) -> list[Equation]:
        chain, atom = [], call.results[number]
        while (reader := self.follower(call, atom)) and is_reshape(reader):
            chain.append(reader)
            atom = reader.outvars[0]
        return chain

    def saving(self, old: Atom, new: Atom) -> int:
        """XLA's traffic, if a call reads `new` in place of `old`."""
        return self.traffic.to_store(old) - self.traffic.to_store(new)

    def _from_source(self, call: Call, number: int) -> Call:
        operand, axes = call.operands[number], call.signature.inputs[number]
        if call.problem.slice_of(number) or not axes:
            return call
        for source in sources(self.graph, operand.atom, operand.shape):
            how = source.arranged(axes)
            if not how or (how.part and not self.takes_slices):
                continue
            if (how.axes, how.part, source.atom.aval.dtype) == (axes, None, operand.aval.dtype):
                break
            # An axis that no operand has would have no size.
            others = [x for n, x in enumerate(call.signature.inputs) if n != number]
            is_sized = set(axes) <= set(how.axes).union(*others)
            if is_sized and (changed := self.with_source(call, number, source.atom, how)):
                return changed.changed(saving=self.saving(operand.atom, source.atom))
        return call


def reading(call: Call, number: int, atom: Atom, how: Arrangement) -> Call:
    return call.with_operand(number, Operand(atom, how.whole), how.axes, how.part)


def is_exact(atom: Atom, operand: Operand) -> bool:
    """Whether `atom` has the operand's dtype, or one that a kernel widens to it anyway."""
    source, target = atom.aval.dtype.name, operand.aval.dtype.name
    return source == target or (source in HALVES and target == "float32")
