"""What a matmul absorbs: views and casts of its operands, and an epilogue.

A scale stays on its operand, since it may be what keeps the operand or the sums in range.
"""

from collections.abc import Iterator

from cubek_jax._arch import Device
from cubek_jax._core import FLOATS, FP8, Plan
from cubek_jax._ops.matmul.tiled.geometry import Geometry
from cubek_jax._rewrite.absorb import epilogues
from cubek_jax._rewrite.absorb.calls import Call
from cubek_jax._rewrite.absorb.rules import Move, Rules, reading
from cubek_jax._rewrite.absorb.traffic import Traffic
from cubek_jax._rewrite.graph import Atom, nbytes
from cubek_jax._rewrite.views import Arrangement, sources

_CAST_FROM = (*FLOATS, *FP8, "int8")
_NEGLIGIBLE = 0.1  # Of a matmul's time. A copy that takes less is worth the tensor cores' speed.


class MatmulRules(Rules):
    def moves(self) -> list[Move]:
        after = self.in_final_order, self._followed, self.in_final_order
        return [self.in_place, self.in_place, *after]

    def with_source(self, call: Call, number: int, atom: Atom, how: Arrangement) -> Call | None:
        if number > 1:
            return None
        problem, inputs = call.problem, call.signature.inputs
        if not set(inputs[number]) - set(how.axes) <= set(inputs[1 - number]) & set(
            call.signature.output
        ):
            return None
        dtype, old = atom.aval.dtype.name, problem.operands[number].dtype
        if dtype == old:
            return reading(call, number, atom, how)
        casts = problem.casts or tuple(x.dtype for x in problem.operands[:2])
        is_taken = dtype in _CAST_FROM and old in FLOATS and old == casts[number]
        return reading(call, number, atom, how).changed(casts=casts) if is_taken else None

    def bytes_moved(self, call: Call, plan: Plan, device: Device) -> tuple[int, int] | None:
        """XLA's own matmuls read through casts, views and the scales of quantised weights."""
        atoms, geometry = (
            [x.atom for x in call.operands[:2]],
            Geometry(call.problem, device, plan.blueprint),
        )
        traffic = Traffic(self.graph, needs_memory=lambda other: other is not call.equation)
        extra = spared = 0
        for array in geometry.lhs, geometry.rhs:
            atom = atoms[number := geometry.number_of(array)]
            read = sum(traffic.leaves(atom).values())
            source = sources(self.graph, atom, atom.aval.shape)[0].atom
            if not traffic.is_stored(atom) and (read < nbytes(atom) or traffic.is_stored(source)):
                extra, spared = extra + traffic.to_store(atom), spared + nbytes(atom) - read
            elif call.problem.casts and call.problem.operands[
                number
            ].dtype != geometry.loaded_dtype(array):
                extra += 2 * geometry.nbytes(array)
        if extra / device.memory_bytes_per_second <= _NEGLIGIBLE * (plan.estimated_seconds or 0):
            return None
        return call.problem.nbytes + extra, call.problem.nbytes - spared

    def _followed(self, call: Call) -> Iterator[Call]:
        problem = call.problem
        if problem.out_dtype in (*FLOATS, "int32"):
            # A float result must not change how integers are summed.
            longer = epilogues.extended(self, call)
            yield from [x for x in longer if x.problem.numerics == problem.numerics][::-1][:2]
