"""Warns of large attention that `with_kernels` left unfused.

It waits until the program is lowered, since only then are its platform and its size known.
"""

from collections.abc import Iterator
from typing import Any

from jax.extend import core

from cubek_jax._ops.matmul.primitive import matmul_p
from cubek_jax._rewrite.graph import Atom, Equation, has_fixed_shape
from cubek_jax._runtime.lowering import warn_once
from cubek_jax._runtime.notes import in_scope, notes_on

UNFUSED_ATTENTION = "not fused as attention"  # A note on a matmul starts with this.
_LARGE = 2**25  # Attention is worth a warning from this many logits on.
_OF_LOGITS = "cubek_logits"  # This scope holds a matmul whose largest array is the logits.


def marked(matmul: Equation, logits: Atom) -> Equation:
    """Marks a matmul as worth a warning, unless it has a larger array, as in decoding."""
    if any(x.aval.size > logits.aval.size for x in _arrays_of(matmul)):
        return matmul
    return in_scope(matmul, _OF_LOGITS)


def warn_of_unfused_attention(jaxpr: Any) -> None:
    seen, pending = {jaxpr}, [jaxpr]
    while pending:
        for equation in pending.pop().eqns:
            inner = [x for x in core.jaxprs_in_params(equation.params) if x not in seen]
            seen.update(inner)
            pending += inner
            for note in notes_on(equation) if _is_large_matmul(equation) else ():
                if note.startswith(UNFUSED_ATTENTION):
                    warn_once(f"with_kernels stores every logit of a large softmax, {note}")


def _is_large_matmul(equation: Equation) -> bool:
    if equation.primitive is not matmul_p or equation.params["placement"].executor.why_no_kernel:
        return False
    is_marked = _OF_LOGITS in str(equation.source_info.name_stack)
    return is_marked and any(x.aval.size >= _LARGE for x in _arrays_of(equation))


def _arrays_of(equation: Equation) -> Iterator[Atom]:
    return filter(has_fixed_shape, (*equation.invars, *equation.outvars))
