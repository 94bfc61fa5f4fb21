"""The rules of the memory-bound operations, whose neighbours XLA would fuse at no cost."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._arch import Device
from cubek_jax._core import HALVES, Inferred, Plan
from cubek_jax._kernels.rows.geometry import Pass, Rows
from cubek_jax._ops.reduce.primitive import STORED
from cubek_jax._ops.scale_and_mask.primitive import scale_and_mask_p
from cubek_jax._ops.softmax.selector import holds_rows
from cubek_jax._rewrite.absorb.calls import Call, Operand
from cubek_jax._rewrite.absorb.rules import Move, Rules, is_exact, reading
from cubek_jax._rewrite.graph import Atom, Equation, Graph, nbytes, spliced
from cubek_jax._rewrite.views import Arrangement, constant, is_same, scaling, unreshaped

_LONGEST_FUSED_ROW = 2**14  # XLA keeps a longer row in no single fusion.


class RowRules(Rules):
    """Its kernels write their result in the order of their first operand."""

    def moves(self) -> list[Move]:
        return [self.in_place, self.narrowed]

    def with_source(self, call: Call, number: int, atom: Atom, how: Arrangement) -> Call | None:
        axes = call.signature.inputs[number]
        in_order = axes if number == 0 else "".join(c for c in axes if c in how.axes)
        is_taken = how.axes == in_order and not how.part and is_exact(atom, call.operands[number])
        return reading(call, number, atom, how) if is_taken else None

    def reads(self, call: Call, plan: Plan) -> tuple[int, int]:
        """How often the kernel reads the operands, and how often XLA does."""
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
        """Whether XLA keeps a row on chip, for work that follows and reads it again."""
        return False


class ReduceRules(RowRules):
    def moves(self) -> list[Move]:
        return [self.in_place]

    def with_source(self, call: Call, number: int, atom: Atom, how: Arrangement) -> Call | None:
        is_taken = not how.part and is_exact(atom, call.operands[number])
        is_whole = number > 0 or len(how.axes) == len(call.signature.inputs[0])
        return reading(call, number, atom, how) if is_taken and is_whole else None

    def reads(self, call: Call, plan: Plan) -> tuple[int, int]:
        return 1, 2 if call.problem.reduction == "logsumexp" else 1

    def joins_rows(self, call: Call) -> bool:
        rows = call.problem.start.rows
        is_one_pass = rows.length == call.problem.count and call.problem.reduction != "logsumexp"
        return _stays_on_chip(rows) and is_one_pass


class SoftmaxRules(RowRules):
    """For its derivative too, which must see the logits that the forward pass did."""

    def moves(self) -> list[Move]:
        return [self.in_place, self._scaled, self._masked, self.in_place, self.narrowed]

    def reads(self, call: Call, plan: Plan) -> tuple[int, int]:
        problem = call.problem
        is_held = holds_rows(problem, Pass(problem.rows, plan.blueprint))
        return 1 if is_held else 2, 1 if _stays_on_chip(problem.rows) else 3

    def joins_rows(self, call: Call) -> bool:
        return _stays_on_chip(call.problem.rows)

    def _scaled(self, call: Call) -> Iterator[Call]:
        x, scale, *_ = call.operands
        before = scaling(self.graph, self.graph.producer(unreshaped(self.graph, x.atom)))
        if before and constant(self.graph, scale.atom) == 1:
            scaled = self._from(call, before.source, Operand(before.factor, ()), "")
            after = scaling(self.graph, last := self.follower(call, call.results[0]))
            is_undone = after and after.source is call.results[0]
            is_undone = after and is_undone and is_same(self.graph, after.factor, before.factor)
            yield _derivative_scaled(scaled, last if is_undone else None)

    def _masked(self, call: Call) -> Iterator[Call]:
        """Takes over a `scale_and_mask` whose fill is -inf."""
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
            or inner.params["placement"] != call.params["placement"]
            or inner.signature.inputs[0] != inner.signature.output
            or x.shape != x.atom.aval.shape
        ):
            return
        letters = str.maketrans(inner.signature.output, call.signature.inputs[0])
        source, factor, *keep = inner.operands
        _, factor_axes, *keep_axes = (axes.translate(letters) for axes in inner.signature.inputs)
        fused = self._from(call, source.atom, factor, factor_axes).changed(
            mask=inner.problem.mask,
            mask_axes=inner.problem.mask_axes.translate(letters),
            saving=inner.problem.nbytes,
        )
        for operand, axes in zip(keep, keep_axes, strict=True):
            fused = fused.with_operand(len(fused.operands), operand, axes)
        last = self.follower(call, call.results[0])
        yield _derivative_scaled(fused, last if self._undoes(last, call, inner) else None)

    def _from(self, call: Call, x: Atom, scale: Operand, scale_axes: str) -> Call:
        old = call.operands[0]
        call = call.with_operand(0, old._replace(atom=x), call.signature.inputs[0])
        return call.with_operand(1, scale, scale_axes).changed(saving=self.saving(old.atom, x))

    def _undoes(self, equation: Equation | None, call: Call, inner: Call) -> bool:
        """Whether `equation` is the transpose of the masked scale `inner`, on the call's result."""
        if not equation or equation.primitive is not scale_and_mask_p:
            return False
        expected = {**inner.params, "fill": (0.0).hex(), "out_dtype": call.problem.out_dtype}
        pairs = zip(equation.invars[1:], inner.equation.invars[1:], strict=False)
        return (
            all(equation.params.get(name, ()) == value for name, value in expected.items())
            and call.signature.output == call.signature.inputs[0]
            and equation.invars[0] is call.results[0]
            and all(is_same(self.graph, *pair) for pair in pairs)
        )


def _derivative_scaled(call: Call, follower: Equation | None) -> Call:
    """A derivative multiplied its result by a scale of 1. It takes the new one from `follower`."""
    if "is_scaled" not in call.params:
        return call
    if follower:
        return call.followed_by([follower]).changed(
            is_scaled=True, saving=2 * nbytes(call.results[0])
        )
    return call.changed(is_scaled=False)


def _stays_on_chip(rows: Rows) -> bool:
    return rows.is_contiguous and rows.length <= _LONGEST_FUSED_ROW


def widen_after_barriers(graph: Graph) -> None:
    """A reduction's derivative keeps its input in memory. Keeping that before a cast is as good."""
    for equation in graph.equations:
        is_ours = equation.primitive is lax.optimization_barrier_p and len(equation.invars) == 1
        if is_ours and STORED in str(equation.source_info.name_stack) and equation in graph:
            (old,), (result,) = equation.invars, equation.outvars
            cast = graph.producer(old)
            if cast and cast.primitive is lax.convert_element_type_p:
                (source,) = cast.invars
                if source.aval.dtype.name in HALVES and old.aval.dtype == jnp.float32:
                    graph.replace([equation], spliced(_widened, [source], [result], equation))


def _widened(x: jax.Array) -> jax.Array:
    return lax.optimization_barrier(x).astype(jnp.float32)
