"""Lists the operations that a program may use in a kernel, and runs them on a tile.

Every float is held as f32. Nothing here makes a call, which would serialise the wgmmas near it.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax._expr import activations, program
from cubek_jax._expr.program import Step, Values
from cubek_jax._expr.selection import mask, select

type Rule = Callable[..., Any]

_DTYPES = "bool", "int32", "uint32", "bfloat16", "float16", "float32", "float64"
_SERIES_RANGE = 2.0**-5


def obstacle(steps: Sequence[Step], dtypes: Collection[str] = _DTYPES) -> str | None:
    """Says why no kernel can run these steps, in a phrase such as "uses sort", or returns None."""
    if wide := next((x.dtype for x in steps if x.op == "input" and x.dtype.itemsize > 4), None):
        return f"reads {wide} for each logit, and kernels take 32 bits; cast it first"
    for step in sorted((x for x in steps if x.primitive), key=lambda x: x.op in RULES):
        inputs = [steps[x] for x in step.inputs]
        if step.op not in RULES:
            return f"uses {step.op}, which has no kernel"
        if any(x.shape for x in (step, *inputs)):
            return f"uses {step.op} on an array for each logit, and kernels take scalars"
        if dtype := next((x.dtype for x in (step, *inputs) if x.dtype.name not in dtypes), None):
            return f"uses {step.op} on {dtype}; use floats, bool, int32 or uint32"
        if not _has_a_rule(step, inputs):
            return f"uses {step.op} in a way that has no kernel"
    return None


def _has_a_rule(step: Step, inputs: list[Step]) -> bool:
    if step.op.startswith("shift"):  # Past 31 places, XLA and the GPU disagree.
        return inputs[1].op == "constant" and 0 <= inputs[1].constant.item() < 32
    if step.op == "select_n":
        return inputs[0].dtype == np.bool_
    return step.op != "rem" or not jnp.issubdtype(step.dtype, jnp.floating)


def evaluator(steps: Sequence[Step], inputs: Rule, fill: Rule, **own: Rule) -> Values[jax.Array]:
    """Returns a function that gives any step's value, as a tile in registers.

    The caller supplies what depends on the tiles' layout: `inputs` gives an input by its name, and
    `fill` gives a tile that holds one number. The rules in `own` replace those in `RULES`. If the
    steps use a table, `own` has a `read`, which takes the table's name and a tile of positions.
    """
    rules = RULES | own

    def compute(step: Step, value: Values[jax.Array]) -> jax.Array:
        if step.op == "input":
            return inputs(step.value)
        if step.op == "constant":
            return fill(step.constant.astype(_held_as(step.dtype)))
        if step.op == "read":
            return rules["read"](steps[step.inputs[0]].value, value(step.inputs[1]))
        result, dtype = unrounded(step, value), step.dtype
        return result.astype(dtype).astype(jnp.float32) if dtype.itemsize == 2 else result

    def unrounded(step: Step, value: Values[jax.Array]) -> jax.Array:
        rule, x, last = rules[step.op], value(step.inputs[0]), steps[step.inputs[-1]]
        if step.op == "convert_element_type":
            return rule(x, _held_as(step.dtype))
        if step.op == "integer_pow":
            return rule(x, dict(step.value)["y"])
        if step.op == "div" and last.op == "constant" and "float" in step.dtype.name:
            divisor = last.constant.astype(np.float32)
            with np.errstate(divide="ignore", over="ignore"):
                reciprocal = fill(1 / divisor)
            is_exact = abs(np.frexp(divisor)[0]) == 0.5  # The divisor is a power of two.
            return x * reciprocal if is_exact else _quotient(x, fill(divisor), reciprocal)
        return rule(*map(value, step.inputs))

    return program.evaluator(steps, compute)


def _held_as(dtype: Any) -> np.dtype:
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _converted(x: jax.Array, dtype: Any) -> jax.Array:
    if dtype == np.bool_:
        return x != 0
    if x.dtype == np.bool_:
        return select(x, lax.full(x.shape, 1, dtype), lax.full(x.shape, 0, dtype))
    if x.dtype == np.float32 and dtype != np.float32:  # XLA saturates, where LLVM promises nothing.
        limits = np.iinfo(dtype)
        highest = np.nextafter(np.float32(limits.max), np.float32(0))
        inside = lax.min(lax.max(mask(x, x != x, 0), np.float32(limits.min)), highest)
        return mask(inside.astype(dtype), x > highest, limits.max)
    return x.astype(dtype)


def _reciprocal(x: jax.Array) -> jax.Array:
    root = lax.rsqrt(lax.abs(x))
    return select(lax.bitcast_convert_type(x, jnp.int32) < 0, -root, root) * root


def _quotient(x: jax.Array, y: jax.Array, reciprocal: jax.Array) -> jax.Array:
    """Divides with IEEE rounding, given a rough `1 / y`. Users may compare or floor the result."""
    rough = x * reciprocal
    return _corrected(rough, x - rough * y, reciprocal)


def _corrected(rough: jax.Array, residual: jax.Array, slope: jax.Array) -> jax.Array:
    """Takes one Newton step. A multiply-add gives the residual exactly, or NaN at an infinity."""
    better = rough + residual * slope
    return select(lax.abs(better) < math.inf, better, rough)


def _divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """Divides. Integer division by zero, which LLVM leaves undefined, gives all ones as in XLA."""
    if x.dtype == np.float32:
        return _quotient(x, y, _reciprocal(y))
    is_zero = y == 0
    return mask(lax.div(x, mask(y, is_zero, 1)), is_zero, ~x.dtype.type(0))


def _remainder(x: jax.Array, y: jax.Array) -> jax.Array:
    return select(y == 0, x, lax.rem(x, mask(y, y == 0, 1)))


def _power(x: jax.Array, exponent: int) -> jax.Array:
    product = functools.reduce(lax.mul, [x] * abs(exponent)) if exponent else lax.full_like(x, 1)
    return _divide(lax.full_like(x, 1), product) if exponent < 0 else product


def _sqrt(x: jax.Array) -> jax.Array:
    reciprocal = lax.rsqrt(x)
    rough = select((x == 0) | (x == math.inf), x, x * reciprocal)
    return _corrected(rough, x - rough * rough, 0.5 * reciprocal)


def _sigmoid(x: jax.Array) -> jax.Array:
    """Computes a sigmoid that is exactly 0.5 at zero, since a user may compare it with 0.5."""
    return mask(activations.sigmoid(x), x == 0, 0.5)


def _log1p(x: jax.Array) -> jax.Array:
    series = x * (1.0 + x * (x * (1 / 3 - x * 0.25) - 0.5))
    return select(lax.abs(x) < _SERIES_RANGE, series, lax.log(1.0 + x))


def _expm1(x: jax.Array) -> jax.Array:
    series = x * (1.0 + x * (0.5 + x * (1 / 6 + x * (1 / 24))))
    return select(lax.abs(x) < _SERIES_RANGE, series, activations.exp(x) - 1.0)


def _not(x: jax.Array) -> jax.Array:
    """Computes `~x` as an XOR, since Mosaic cannot compile `~` for booleans."""
    return lax.bitwise_xor(x, lax.full(x.shape, ~x.dtype.type(0), x.dtype))


_AS_THEY_ARE = """
    add sub mul neg abs sign max min eq ne lt le gt ge exp2 log rsqrt
    shift_left shift_right_arithmetic shift_right_logical
"""
# The keys are the names of JAX's primitives, and of the activations that `ck.linear` takes.
RULES: dict[str, Rule] = {
    **{name: getattr(lax, name) for name in _AS_THEY_ARE.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{x: functools.partial(activations.activate, name=x) for x in ("relu", "gelu", "silu")},
    "add_any": lax.add,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "convert_element_type": _converted,
    "div": _divide,
    "exp": activations.exp,
    "expm1": _expm1,
    "integer_pow": _power,
    "is_finite": lambda x: lax.abs(x) < math.inf,
    "log1p": _log1p,
    "logistic": _sigmoid,
    "not": _not,
    "one_minus_square": lambda x: 1.0 - x * x,
    "rem": _remainder,
    "select_n": lambda condition, if_false, if_true: select(condition, if_true, if_false),
    "sqrt": _sqrt,
    "square": lambda x: x * x,
    "stop_gradient": lambda x: x,
    "tanh": activations.tanh,
}
