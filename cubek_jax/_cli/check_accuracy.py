"""The inputs that `check` draws, and how it measures an error."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cubek_jax._cli.cases.case import CheckCase

# Rounding to 16 bits once errs by half an eps. f32 has room for the order of summation.
_TOLERANCE = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-17, "int32": 2**-40}

type Arrays = Sequence[np.ndarray]


def draw_arrays(case: CheckCase, random: np.random.Generator) -> list[np.ndarray]:
    """The result's cotangent, then the inputs."""
    result = jax.eval_shape(case.ours, *case.inputs)
    cotangent, *inputs = (_draw(x, random) for x in (result, *case.inputs))
    return [cotangent, *(case.adjusted(*inputs) if case.adjusted else inputs)]


def worst_errors(case: CheckCase, ours: Arrays, truth: Arrays, plain: Arrays | None) -> list[float]:
    """The worst error of the result, and of any gradients, as shares of the tolerance.

    `ours`, `truth` and `plain` each hold the result, then the gradients. `plain` is the
    reference in the inputs' own dtypes, for a case that rounds on the way.
    """
    if plain is None:
        errors = [_error(got, want, case.tolerance) for got, want in zip(ours, truth, strict=True)]
    else:
        slacks = map(_one_rounding, ours, truth) if case.one_rounding_more else [0.0] * len(ours)
        errors = [_error_beside(*each) for each in zip(ours, plain, truth, slacks, strict=True)]
    forward, *backward = errors
    return [forward, max(backward)] if backward else [forward]


def _draw(like: jax.ShapeDtypeStruct, random: np.random.Generator) -> np.ndarray:
    # Off centre, so that a long sum does not cancel to where no relative error is small.
    values = np.asarray(random.standard_normal(like.shape, np.float32) + 0.25)
    if jnp.issubdtype(like.dtype, jnp.integer):
        values = np.clip(32 * values, -128, 127) / (16 if like.dtype == jnp.int4 else 1)
    return values > 0 if like.dtype == bool else values.astype(like.dtype)


def _error(got: Any, want: Any, tolerance: float | None) -> float:
    """Each element is judged against its own size plus the typical size. NaN never passes."""
    tolerance, got = tolerance or _TOLERANCE[got.dtype.name], np.asarray(got, np.float64)
    finite = np.isfinite(want)
    if got.shape != want.shape or not np.array_equal(got[~finite], want[~finite]):
        return math.inf
    got, want = got[finite], want[finite]
    typical = np.sqrt(np.sum(want**2) / max(want.size, 1))
    error = np.max(np.abs(got - want) / (np.abs(want) + typical + 1e-300), initial=0.0)
    return math.inf if np.isnan(error) else float(error / tolerance)


def _one_rounding(got: Any, want: Any) -> float:
    return float(np.abs(want).max()) * float(jnp.finfo(got.dtype).eps) / 2


def _error_beside(got: Any, plain: Any, want: Any, slack: float) -> float:
    """The worst error, as a share of `slack` plus twice plain JAX's at the same precision."""
    ours, theirs = (np.abs(np.asarray(x, np.float64) - want).max() for x in (got, plain))
    return math.inf if np.isnan(ours) else float(ours / (2 * theirs + slack))
