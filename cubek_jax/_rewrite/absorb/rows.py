"""These rules serve the memory-bound operations, whose neighbours XLA would fuse at no cost."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from cubek_jax._arch import Device
from cubek_jax._core import FLOATS, HALVES, Inferred, Plan
from cubek_jax._kernels.rows.geometry import Pass, Rows
from cubek_jax._ops.reduce.primitive import STORED
from cubek_jax._ops.scale_and_mask.primitive import scale_and_mask_p
from cubek_jax._ops.softmax.selector import holds_rows
from cubek_jax._rewrite.absorb.calls import Call
from cubek_jax._rewrite.absorb.explicit import before_reshard, retyped
from cubek_jax._rewrite.absorb.rules import Move, Rules, is_exact
from cubek_jax._rewrite.graph import Atom, Equation, Graph, nbytes, spliced
from cubek_jax._rewrite.views import Operand, constant, copies, reciprocal, unreshaped

_LONGEST_FUSED_ROW = 2**14  # XLA keeps a longer row in no single fusion.


class RowRules(Rules):
    keeps_order = True  # The kernel writes its result in the order of its first operand.

    def moves(self) -> list[Move]:
        return [self.in_place, self.narrowed]

    def with_source(self, call: Call, number: int, new: Operand) -> Call | None:
        old = call.operands[number]
        kept = old.axes if number == 0 else "".join(c for c in old.axes if c in new.axes)
        is_kept = new.axes == kept if self.keeps_order else sorted(new.axes) == sorted(kept)
        is_taken = is_kept and not new.part and is_exact(new.dtype, old.dtype)
        return call.with_operand(number, new) if is_taken else None

    def reads(self, call: Call, plan: Plan) -> tuple[int, int]:
        """Returns how many times the kernel reads the operands, and how many times XLA does."""
        return 1, 1

    def bytes_moved(self, call: Call, plan: Plan, device: Device) -> tuple[int, int] | None:
        traffic, atoms, result = self.traffic, [x.atom for x in call.operands], call.results[0]
        leaves = {leaf: size for x in atoms for leaf, size in traffic.leaves(x).items()}
        written = nbytes(result) * traffic.is_needed(result)
        extra = sum(map(traffic.to_store, atoms)) + 2 * (nbytes(result) - written)
        if self.joins_rows(call):
            again = sum(size for x, size in leaves.items() if traffic.is_read_after(x, result))
            extra, written = extra + again, written + again
        our_reads, their_reads = self.reads(call, plan)
        ours = our_reads * sum(map(nbytes, atoms)) + written + extra
        return (ours, their_reads * sum(leaves.values()) + written) if extra else None

    def joins_rows(self, call: Call) -> bool:
        """Says whether XLA keeps a row on chip, for work that follows and reads it again."""
        return False


class ReduceRules(RowRules):
    keeps_order = False

    def moves(self) -> list[Move]:
        return [self.in_place]

    def reads(self, call: Call, plan: Plan) -> tuple[int, int]:
        return 1, 2 if call.problem.reduction == "logsumexp" else 1

    def joins_rows(self, call: Call) -> bool:
        rows = call.problem.start.rows
        is_one_pass = rows.length == call.problem.count and call.problem.reduction != "logsumexp"
        return _stays_on_chip(rows) and is_one_pass


class SoftmaxRules(RowRules):
    """These rules serve a softmax and its derivative, which must both see the same logits."""

    def moves(self) -> list[Move]:
        return [self.in_place, self._scaled, self._masked, self.in_place, self.narrowed]

    def reads(self, call: Call, plan: Plan) -> tuple[int, int]:
        problem = call.problem
        is_held = holds_rows(problem, Pass(problem.rows, plan.blueprint))
        return 1 if is_held else 2, 1 if _stays_on_chip(problem.rows) else 3

    def joins_rows(self, call: Call) -> bool:
        return _stays_on_chip(call.problem.rows)

    def _scaled(self, call: Call) -> Iterator[Call]:
        """Absorbs a multiplication by a scalar, and in a derivative the same one on the result."""
        x, scale, *_ = call.operands
        before = _scaling(self.graph, self.graph.producer(unreshaped(self.graph, x.atom)))
        if before and constant(self.graph, scale.atom) == 1:
            source, factor = before
            last = self.follower(call, result := call.results[0])
            after = _scaling(self.graph, last)
            undoes = after and after[0] is result and _is_same(self.graph, after[1], factor)
            yield self._from(call, source, Operand(factor, (), ""), last if undoes else None)

    def _masked(self, call: Call) -> Iterator[Call]:
        """Absorbs a `scale_and_mask` whose fill is -inf."""
        (x, scale, *_), problem = call.operands, call.problem
        before = self.graph.producer(x.atom)
        has_mask = problem.mask or len(call.operands) > problem.float_operands
        if not before or before.primitive is not scale_and_mask_p or has_mask:
            return
        inner = Call.of(before)
        if (
            constant(self.graph, scale.atom) != 1
            or inner.problem.why_no_kernel()
            or inner.problem.out_dtype not in (inner.problem.operands[0].dtype, "float32")
            or float.fromhex(inner.problem.fill) != -math.inf
            or inner.params["strategy"] != Inferred()
            or not inner.params["placement"].runs_like(call.params["placement"])
            or inner.signature.inputs[0] != inner.signature.output
            or x.shape != x.atom.aval.shape
        ):
            return
        letters = str.maketrans(inner.signature.output, call.signature.inputs[0])
        source, factor, *keep = (x._replace(axes=x.axes.translate(letters)) for x in inner.operands)
        last = self.follower(call, call.results[0])
        undoing = last if self._undoes(last, call, inner) else None
        fused = self._from(call, source.atom, factor, undoing)
        for operand in keep:
            fused = fused.with_operand(len(fused.operands), operand)
        mask, axes = inner.problem.mask, inner.problem.mask_axes.translate(letters)
        yield fused.changed(mask=mask, mask_axes=axes, saving=inner.problem.nbytes)

    def _from(self, call: Call, x: Atom, scale: Operand, follower: Equation | None) -> Call:
        """Reads `x * scale`. A derivative scales its result only if it absorbs `follower` too."""
        old = call.operands[0]
        call = call.with_operand(0, old._replace(atom=x)).with_operand(1, scale)
        call = call.changed(saving=self.saving(old.atom, x))
        if "is_scaled" not in call.params:
            return call
        if follower:
            call = call.followed_by([follower]).changed(saving=2 * nbytes(call.results[0]))
        return call.changed(is_scaled=bool(follower))

    def _undoes(self, equation: Equation | None, call: Call, inner: Call) -> bool:
        """Says whether `equation` applies the masked scale's transpose to the call's result."""
        if not equation or equation.primitive is not scale_and_mask_p:
            return False
        expected = {**inner.params, "fill": (0.0).hex(), "out_dtype": call.problem.out_dtype}
        pairs = zip(equation.invars[1:], inner.equation.invars[1:], strict=False)
        return (
            all(equation.params.get(name, ()) == value for name, value in expected.items())
            and call.signature.output == call.signature.inputs[0]
            and equation.invars[0] is call.results[0]
            and all(_is_same(self.graph, *pair) for pair in pairs)
        )


def _scaling(graph: Graph, equation: Equation | None) -> tuple[Atom, Atom] | None:
    """Returns an array and a scalar, if the equation computes their product."""
    if not equation or (name := equation.primitive.name) not in ("mul", "div"):
        return None
    (x, y), result = equation.invars, equation.outvars[0].aval
    if name == "mul":
        orders = (x, y), (y, x)
        pairs = [(a, z.atom) for a, b in orders for z in copies(graph, b) if z.atom.aval.size == 1]
    else:
        factor = np.float32(reciprocal(graph, y) or 0)
        pairs = [(x, core.Literal(factor, jax.typeof(factor)))] if factor else []
    alike = (p for p in pairs if (p[0].aval.shape, p[0].aval.dtype) == (result.shape, result.dtype))
    return next(alike, None) if result.dtype.name in FLOATS else None


def _is_same(graph: Graph, first: Atom, second: Atom) -> bool:
    value = constant(graph, first)
    is_equal = value is not None and value == constant(graph, second)
    return is_equal or unreshaped(graph, first) is unreshaped(graph, second)


def _stays_on_chip(rows: Rows) -> bool:
    return rows.is_contiguous and rows.length <= _LONGEST_FUSED_ROW


def widen_after_barriers(graph: Graph) -> None:
    """Moves a cast past the barrier that stores a reduction's input, so 16 bits are stored."""
    for equation in graph.equations:
        is_ours = equation.primitive is lax.optimization_barrier_p and len(equation.invars) == 1
        if is_ours and STORED in str(equation.source_info.name_stack) and equation in graph:
            (old,), (result,) = equation.invars, equation.outvars
            cast = graph.producer(before_reshard(graph, old))
            if cast and cast.primitive is lax.convert_element_type_p:
                (source,) = cast.invars
                if source.aval.dtype.name in HALVES and old.aval.dtype == jnp.float32:
                    widened = functools.partial(_widened, result.aval.sharding)
                    graph.replace([equation], spliced(widened, [source], [result], equation))


def _widened(sharding: Any, x: jax.Array) -> jax.Array:
    return lax.optimization_barrier(retyped(x, sharding)).astype(jnp.float32)
