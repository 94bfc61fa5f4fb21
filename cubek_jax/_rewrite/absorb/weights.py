"""Operations with a weight absorb its transpose, and a matmul absorbs a gate's gradient."""

import functools

from cubek_jax._arch import cost
from cubek_jax._core import Signature
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._ops.gated_linear.primitive import gate_gradient_p, matmul_and_gate_gradient_p
from cubek_jax._ops.gated_linear.reference import GateGradient
from cubek_jax._ops.matmul.primitive import matmul_p
from cubek_jax._rewrite.absorb.calls import Call, Site
from cubek_jax._rewrite.absorb.rules import Move, Rules
from cubek_jax._rewrite.graph import Graph
from cubek_jax._rewrite.views import Operand


class TransposeRules(Rules):
    """Operands are read, and gradients written, in any order of their axes."""

    def with_source(self, call: Call, number: int, new: Operand) -> Call | None:
        old = call.operands[number]
        is_taken = sorted(new.axes) == sorted(old.axes) and not new.part and new.dtype == old.dtype
        return call.with_operand(number, new) if is_taken else None


class GradientRules(TransposeRules):
    def moves(self) -> list[Move]:
        return [self.in_place, *(functools.partial(self.in_final_order, number=n) for n in (0, 1))]


def join_gate_gradients(graph: Graph, site: Site) -> None:
    """Makes a gate's gradient the epilogue of the matmul that gives its cotangent."""
    for gate in (x for x in graph.equations if x.primitive is gate_gradient_p):
        *products, cotangent = gate.invars
        matmul, after = graph.producer(cotangent), Call.of(gate)
        if not (matmul and matmul.primitive is matmul_p and len(graph.readers(cotangent)) == 1):
            continue
        before = Call.of(matmul)
        is_alike = len(set(after.signature.arrays)) == len({x.aval.dtype for x in gate.invars}) == 1
        is_free = before.problem.epilogue == Epilogue() and matmul.ctx == gate.ctx
        if not (is_alike and is_free and len(gate.outvars) == 2) or site.spread(matmul).is_split:
            continue
        (*inputs, out), epilogue = before.signature.arrays, GateGradient(gate.params["activation"])
        changes = {"signature": Signature((*inputs, out, out), out, (out,)), "epilogue": epilogue}
        joined = matmul.replace(
            primitive=matmul_and_gate_gradient_p,
            invars=[*matmul.invars, *products],
            outvars=gate.outvars,
            params=matmul.params | changes,
        )
        device = site.target_of(matmul).device
        apart = site.seconds(before) + cost.copy_seconds(device, after.problem.nbytes // 2)
        if site.seconds(Call.of(joined)) < apart and not site.is_tuned(before):
            graph.replace([matmul, gate], [joined])
