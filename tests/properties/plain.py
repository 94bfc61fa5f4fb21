"""Each operation as a user would write it in plain JAX, rounding as a GPU would.

A CPU multiplies f32 exactly, so a matmul here rounds its own operands, in derivatives too. It also
keeps several partial sums, as many as suit that CPU, so an exact matmul here adds in order.
"""

import functools
import re

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

ADDS_IN_ORDER = True


def widened(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def tf32(x):
    return lax.reduce_precision(x, 8, 10) if x.dtype == jnp.float32 else x


def einsum(subscripts, a, b, precision=None):
    """The sums are not rounded. f32 operands are TF32, unless the precision is the highest."""
    exact = functools.partial(jnp.einsum, subscripts, precision="highest")
    if a.dtype != jnp.float32 or (precision and not ADDS_IN_ORDER):
        return exact(widened(a), widened(b))
    if precision:
        return _in_order_p.bind(a, widened(b), subscripts=subscripts)
    # The derivative of a rounding rounds too. The last one here acts on the cotangent alone.
    return _with_rounded_cotangent(exact(tf32(a), tf32(b)))


def _in_order(a, b, subscripts):
    """One multiply-add after another, as a thread of a GPU does."""
    left, right, out = re.split(",|->", subscripts)
    summed = "".join(c for c in left if c not in out)

    def terms(x, axes):
        kept = "".join(c for c in axes if c not in summed)
        return lax.collapse(jnp.einsum(f"{axes}->{summed}{kept}", x), 0, len(summed)), kept

    (a, left), (b, right) = terms(a, left), terms(b, right)
    product = functools.partial(jnp.einsum, f"{left},{right}->{out}")
    zeros = jnp.zeros_like(product(a[0], b[0]))
    return lax.scan(lambda total, pair: (total + product(*pair), None), zeros, (a, b))[0]


def _transposed(template, other):
    def rule(cotangent, *operands, subscripts):
        subscripts = template.format(*re.split(",|->", subscripts))
        return _in_order_p.bind(cotangent, operands[other], subscripts=subscripts)

    return rule


_in_order_p = Primitive("einsum_in_order")
_in_order_p.def_abstract_eval(
    lambda *avals, **params: jax.make_jaxpr(functools.partial(_in_order, **params))(
        *avals
    ).out_avals[0]
)
ad.defbilinear(_in_order_p, _transposed("{2},{1}->{0}", 1), _transposed("{2},{0}->{1}", 0))
mlir.register_lowering(_in_order_p, mlir.lower_fun(_in_order, multiple_results=False))


@jax.custom_jvp
def _with_rounded_cotangent(x):
    return x


@_with_rounded_cotangent.defjvp
def _(primals, tangents):
    return primals[0], tf32(tangents[0])


def matmul(a, b, precision=None):
    return einsum("tk,kn->tn", a, b, precision).astype(a.dtype)


def linear(x, weight, bias, activation, precision=None):
    return getattr(jax.nn, activation)(matmul(x, weight, precision) + bias)


def quantised(x, weight, weight_scale, precision=None):
    """Only a scale for each group of rows is rounded into the weight."""
    if weight_scale.ndim < 2:
        return (einsum("tk,kn->tn", x, weight.astype(x.dtype), precision) * weight_scale).astype(
            x.dtype
        )
    dense = weight.astype(weight_scale.dtype) * weight_scale.repeat(
        len(weight) // len(weight_scale), 0
    )
    digits = lax.reduce_precision(dense, jnp.finfo(dense.dtype).nexp, jnp.finfo(x.dtype).nmant)
    return matmul(widened(x), digits, precision).astype(x.dtype)


def gated_linear(x, gate, up, activation, precision=None):
    return getattr(jax.nn, activation)(matmul(x, gate, precision)) * matmul(x, up, precision)


def ragged_dot(lhs, rhs, group_sizes, precision=None):
    group = jnp.repeat(jnp.arange(len(rhs)), group_sizes, total_repeat_length=len(lhs))
    if precision and not ADDS_IN_ORDER:
        return lax.ragged_dot(lhs, rhs, group_sizes, precision=precision)
    every = einsum("tk,gkn->gtn", lhs, rhs, precision)
    return every[group, jnp.arange(len(lhs))].astype(lhs.dtype)


def mixture_of_experts(x, experts, weights, gate, up, down, precision=None):
    """Sorts nothing. Each choice is a row, and only the sum over a token's choices is in f32."""
    rows, choices = x.repeat(experts.shape[1], 0), experts.ravel()

    def dot(rows, matrices):
        every = einsum("tk,gkn->gtn", rows, matrices, precision)
        return every[choices, jnp.arange(len(rows))].astype(x.dtype)

    rows = dot(jax.nn.silu(dot(rows, gate)) * dot(rows, up), down).reshape(*experts.shape, -1)
    return (widened(rows) * widened(weights)[..., None]).sum(1).astype(x.dtype)


def linear_cross_entropy(x, weight, labels, logits_soft_cap=None, precision=None):
    z, cap = einsum("tk,kn->tn", x, weight, precision), logits_soft_cap
    z = cap * jnp.tanh(z / cap) if cap else z
    return -jnp.take_along_axis(jax.nn.log_softmax(z), labels[:, None], -1)[:, 0]


def rms_norm(x, scale):
    y = widened(x)
    return (y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-6) * scale).astype(x.dtype)


def layer_norm(x, scale, bias):
    y = widened(x) - widened(x).mean(-1, keepdims=True)
    return (rms_norm(y, scale) + bias).astype(x.dtype)


def attention(q, k, v, *, keep=True, bias=0, sinks=None, scale=None, precision=None, **options):
    """The output and the logsumexp. As in `jax.nn`, weights are rounded to the values' dtype."""
    k, v = (x.repeat(q.shape[2] // k.shape[2], 2) for x in (k, v))
    logits = einsum("bthd,bshd->bhts", q, k, precision)
    logits *= q.shape[-1] ** -0.5 if scale is None else scale
    if cap := options.get("logits_soft_cap"):
        logits = cap * jnp.tanh(logits / cap)
    logits += bias
    if score_mod := options.get("score_mod"):
        logits = score_mod(logits, *jnp.indices(logits.shape, jnp.int32, sparse=True))
    logits = jnp.where(keep, logits, -jnp.inf)
    if sinks is not None:
        column = jnp.broadcast_to(sinks[:, None, None], (*logits.shape[:3], 1))
        logits = jnp.concatenate([logits, column], -1)
    weights = jax.nn.softmax(logits)[..., : k.shape[1]].astype(v.dtype)
    out = einsum("bhts,bshd->bthd", weights, v, precision).astype(v.dtype)
    return out, jax.nn.logsumexp(logits, -1).swapaxes(1, 2)
