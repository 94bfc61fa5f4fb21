"""`ck.with_kernels`: rewrites a function's jaxpr so that its matmuls and its attention are ours."""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core, linear_util

from cubek_jax._compat.tracing import CONTAINERS, RULES_THAT_GIVE_A_JAXPR
from cubek_jax._core import Signature
from cubek_jax._ops.matmul import api
from cubek_jax._ops.ragged_dot.api import grouped
from cubek_jax._rewrite.graph import spliced
from cubek_jax._rewrite.recognise.rewrite import with_attention
from cubek_jax._runtime import implementation
from cubek_jax._runtime.frontend.arguments import conform, spec_of
from cubek_jax._runtime.placement import Placement

# By the operands' ranks, the two summed axes, the ragged one and any of the groups.
_RAGGED_FORMS = {
    (2, 3, 1, 1, 1, 0, 0): Signature(("mk", "gkn"), "mn"),
    (2, 3, 1, 1, 2, 0, 0): Signature(("mk", "gnk"), "mn"),
    (2, 2, 1, 0, 0, 0): Signature(("mk", "mn"), "gkn"),
}

_ARRAY = object()  # It stands for a traced result, which must not outlive its trace.

# So that a function that JAX traced once stays one function. None stands for "unchanged".
_rewritten: weakref.WeakKeyDictionary[Any, dict[Placement, Any]] = weakref.WeakKeyDictionary()


def with_kernels[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, unchanged, with its attention fused and its `dot_general`s and `ragged_dot`s on ours.

    It reaches through `jit`, `scan`, `while_loop`, `cond`, `checkpoint`, `shard_map` and custom
    derivatives. Each matmul absorbs the casts and transposes before it, and the bias, activation,
    scale or residual after it. Other elementwise work and reductions stay with XLA.

    Attention is a matmul, any scales, caps, biases and masks, a softmax, any dropout and a matmul.
    `ck.explain` says which were fused, and why any was not.

    `fn` is traced, as under `jit`, so it must be pure: split an NNX module first. Its arguments and
    results may be any pytrees, Equinox modules included, and what is not an array stays as it is.
    Put `jit`, `grad` and `vmap` outside.
    """

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        return _run(implementation.current(), functools.partial(fn, *args, **kwargs))

    return wrapped


def _run(placement: Placement, thunk: Callable[[], Any]) -> Any:
    others: list[Any] = []  # The results' tree, and their leaves that are not arrays.

    def arrays() -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(thunk())
        others[:] = tree, *(_ARRAY if isinstance(x, jax.Array) else x for x in leaves)
        return [x for x in leaves if isinstance(x, jax.Array)]

    results = iter(core.jaxpr_as_fun(_rewrite(placement, jax.make_jaxpr(arrays)()))())
    tree, *leaves = others
    return tree.unflatten(next(results) if x is _ARRAY else x for x in leaves)


def _rewrite(placement: Placement, jaxpr: Any) -> Any:
    known = _rewritten.setdefault(jaxpr, {})
    if placement not in known:
        with implementation.restored(placement):
            recognised = with_attention(jaxpr)
        equations = _Rewriter(placement, recognised).equations()
        is_same = list(map(id, equations)) == list(map(id, jaxpr.eqns))
        known[placement] = None if is_same else jaxpr.replace(eqns=equations)
    return jaxpr if known[placement] is None else known[placement]


class _Rewriter:
    def __init__(self, placement: Placement, jaxpr: Any) -> None:
        self.placement, self.jaxpr = placement, jaxpr
        readers: dict[Any, list[Any]] = collections.defaultdict(list)
        for reader, atoms in (None, jaxpr.outvars), *((e, e.invars) for e in jaxpr.eqns):
            for atom in atoms:
                if isinstance(atom, core.Var):
                    readers[atom].append(reader and reader.primitive)
        products = {e.outvars[0] for e in jaxpr.eqns if e.primitive is lax.dot_general_p}
        self.following: dict[Any, Any] = {}  # The transpose that alone reads each product.
        self.transposes: dict[Any, Any] = {}  # The others, by their results.
        self.absorbed: set[int] = set()
        for equation in (e for e in jaxpr.eqns if e.primitive is lax.transpose_p):
            (source,), (result,) = equation.invars, equation.outvars
            follows = isinstance(source, core.Var) and source in products
            if follows := follows and len(readers[source]) == 1:
                self.following[source] = equation
            else:
                self.transposes[result] = equation
            if follows or set(readers[result]) == {lax.dot_general_p}:
                self.absorbed.add(id(equation))

    def equations(self) -> list[Any]:
        kept = (e for e in self.jaxpr.eqns if id(e) not in self.absorbed)
        return [new for equation in kept for new in self._replacement(equation)]

    def _replacement(self, equation: Any) -> list[Any]:
        if equation.primitive is lax.dot_general_p:
            return self._matmul(equation)
        if equation.primitive.name == "ragged_dot_general":
            return self._ragged_dot(equation)
        if equation.primitive.name not in CONTAINERS:
            return [equation]
        params = {key: _parameter(self.placement, key, x) for key, x in equation.params.items()}
        is_same = all(params[key] is x for key, x in equation.params.items())
        return [equation if is_same else equation.replace(params=params)]

    def _matmul(self, equation: Any) -> list[Any]:
        """A call of our matmul, with any transposes folded into its signature."""
        params, (result,) = equation.params, equation.outvars
        lhs, rhs = (atom.aval.ndim for atom in equation.invars)
        plain = api.signature_of(lhs, rhs, params["dimension_numbers"])
        operands, inputs = zip(*map(self._untransposed, equation.invars, plain.inputs), strict=True)
        output = plain.output
        if after := self.following.get(result):
            (result,), output = (
                after.outvars,
                "".join(output[i] for i in after.params["permutation"]),
            )
        static = (
            Signature(inputs, output),
            params["precision"] or lax.Precision.DEFAULT,
            result.aval,
        )
        with implementation.restored(self.placement):
            return spliced(lambda a, b: _contract(a, b, *static), operands, [result], equation)

    def _ragged_dot(self, equation: Any) -> list[Any]:
        """`lax.ragged_dot` or one of its gradients. Any other form stays as it is."""
        params, like = equation.params, equation.outvars[0].aval
        numbers = params["ragged_dot_dimension_numbers"]
        axes = *numbers.dot_dimension_numbers[0], numbers.lhs_ragged_dimensions
        form = (
            *(x.aval.ndim for x in equation.invars),
            *itertools.chain(*axes, numbers.rhs_group_dimensions),
        )
        if not (signature := _RAGGED_FORMS.get(form)) or any(numbers.dot_dimension_numbers[1]):
            return [equation]

        def product(*operands: jax.Array) -> jax.Array:
            a, b, sizes = operands
            precision = params["precision"] or lax.Precision.DEFAULT
            return conform(grouped(a, b, sizes, signature, like, precision), like)

        with implementation.restored(self.placement):
            return spliced(product, equation.invars, equation.outvars, equation)

    def _untransposed(self, atom: Any, axes: str) -> tuple[Any, str]:
        if not (isinstance(atom, core.Var) and (before := self.transposes.get(atom))):
            return atom, axes
        order = before.params["permutation"]
        return before.invars[0], "".join(axes[order.index(i)] for i in range(len(axes)))


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=jax.Inline.JAX_EARLY)
def _contract(a: jax.Array, b: jax.Array, signature: Signature, precision: Any, like: Any) -> Any:
    return conform(api.contract(a, b, signature, like.dtype, precision, None, spec_of(like)), like)


def _parameter(placement: Placement, key: str, value: Any) -> Any:
    if isinstance(value, core.Jaxpr):
        return _rewrite(placement, value)
    if key == "branches":
        branches = tuple(_rewrite(placement, branch) for branch in value)
        return value if branches == value else branches
    if key in RULES_THAT_GIVE_A_JAXPR:
        return linear_util.wrap_init(
            functools.partial(_rule, placement, value), debug_info=value.debug_info
        )
    if key == "bwd":
        return linear_util.wrap_init(
            functools.partial(_backward, placement, value), debug_info=value.debug_info
        )
    return value


def _rule(placement: Placement, thunk: Any, *arguments: Any) -> tuple[Any, ...]:
    jaxpr, *rest = thunk.call_wrapped(*arguments)
    return _rewrite(placement, jaxpr), *rest


def _backward(placement: Placement, bwd: Any, *arguments: Any) -> Any:
    return _run(placement, functools.partial(bwd.call_wrapped, *arguments))
