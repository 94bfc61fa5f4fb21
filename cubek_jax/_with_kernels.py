"""`ck.with_kernels` rewrites a function so that our kernels run its matmuls, attention and loss."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core, linear_util

from cubek_jax._compat.tracing import RULES_THAT_GIVE_A_JAXPR
from cubek_jax._rewrite.graph import Equation, Graph
from cubek_jax._rewrite.recognise.attention import with_attention
from cubek_jax._rewrite.recognise.loss.replacement import with_cross_entropy
from cubek_jax._rewrite.recognise.matmuls import replace_matmuls
from cubek_jax._rewrite.walk import Pass
from cubek_jax._runtime import implementation
from cubek_jax._runtime.placement import Placement

_ARRAY = object()  # It stands for a traced result, which must not outlive its trace.


def with_kernels[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """Returns `fn` with its attention and cross-entropy fused, and its matmuls on our kernels.

    It reaches through `jit`, `scan`, `while_loop`, `cond`, `checkpoint`, `shard_map` and custom
    derivatives, and takes `ragged_dot` too. Each matmul absorbs the casts and transposes before it,
    and the bias, activation, scale or residual after it. Other work stays with XLA.

    Attention is a matmul, any scales, caps, biases and masks, a softmax, any dropout and a matmul.
    Cross-entropy is a matmul whose logits serve only for their logsumexp and one label's logit.
    `ck.explain` says which were fused, and why any was not. On a GPU, large attention that stays
    unfused gives a `FallbackWarning`.

    `fn` is traced, as under `jit`, so it must be pure: split an NNX module first. Its arguments and
    results may be any pytrees, Equinox modules included, and what is not an array stays as it is.
    Put `jit`, `grad` and `vmap` outside.
    """

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        return _Recognition(implementation.current()).call(fn, *args, **kwargs)

    return wrapped


@dataclass(frozen=True)
class _Recognition(Pass):
    placement: Placement

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        others: list[Any] = []  # These are the results' tree, and its leaves that are not arrays.

        def arrays() -> list[jax.Array]:
            leaves, tree = jax.tree.flatten(fn(*args, **kwargs))
            others[:] = tree, *(_ARRAY if isinstance(x, jax.Array) else x for x in leaves)
            return [x for x in leaves if isinstance(x, jax.Array)]

        results = iter(core.jaxpr_as_fun(self(jax.make_jaxpr(arrays)()))())
        tree, *leaves = others
        return tree.unflatten(next(results) if x is _ARRAY else x for x in leaves)

    def edit(self, jaxpr: Any) -> list[Equation]:
        with implementation.restored(self.placement):
            fused = with_attention(with_cross_entropy(jaxpr))
            graph = Graph(list(map(self.enter, fused.eqns)), jaxpr.outvars)
            replace_matmuls(graph)
        return graph.equations

    def parameter(self, name: str, value: Any) -> Any:
        """A custom derivative's rules are Python functions, and are rewritten when they run."""
        if name not in ("bwd", *RULES_THAT_GIVE_A_JAXPR):
            return super().parameter(name, value)
        rule = functools.partial(self.call if name == "bwd" else self._rule, value.call_wrapped)
        return linear_util.wrap_init(rule, debug_info=value.debug_info)

    def _rule(self, thunk: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
        jaxpr, *rest = thunk(*arguments)
        return self(jaxpr), *rest
