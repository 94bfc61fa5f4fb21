"""Splits a score function in two: what XLA can compute in linear memory, and the rest.

A value that ignores the score, and depends on `q` alone, on `kv` alone or on `kv - q`, is a vector
for each example and head. XLA computes those *terms*, and JAX differentiates them. So the kernels
see T5's buckets and ALiBi's slopes alike, as one vector along the diagonals.
"""

import functools
import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax._expr import operations
from cubek_jax._expr.derivatives import with_derivatives
from cubek_jax._expr.program import Step, Steps
from cubek_jax._expr.tables import TableRecorder
from cubek_jax._expr.xla import evaluator
from cubek_jax._ops.attention.arguments import Operand, Part, Sizes, by_head, indices_of
from cubek_jax._ops.attention.problem import DIAGONALS, TERM
from cubek_jax._ops.attention.score_mod.program import TABLES, ScoreProgram, table_for
from cubek_jax._runtime.frontend.arguments import on_auto_axes

_ARGUMENTS = "score", "batch", "head", "q", "kv"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_RANK = 4  # The logits are [batch, heads, queries, keys].


class _Dependence(NamedTuple):
    """Says how a step depends on the score function's arguments."""

    arguments: frozenset[str]
    drift: int | None  # The step gains this when q and kv both gain 1. None means that it varies.

    @property
    def side(self) -> str | None:
        """Names the axis that the step is a vector along: "" for a scalar, None for a matrix."""
        if "score" in self.arguments:
            return None
        if {"q", "kv"} <= self.arguments:
            return DIAGONALS if self.drift == 0 else None
        return "t" * ("q" in self.arguments) + "s" * ("kv" in self.arguments)


def parse(
    score_mod: Any, sizes: Sizes, offset: Any, dtype: Any, part: Part
) -> tuple[ScoreProgram, dict[str, Operand]]:
    """Returns the program that runs on each score of this dtype, and the arrays that it reads."""
    whole = TableRecorder()
    inputs = [whole.input(x, dtype if x == "score" else jnp.int32) for x in _ARGUMENTS]
    (logit,) = whole.record(_traced(score_mod, dtype), inputs)
    split = _Split(whole.steps, dtype)
    split.finish(logit)
    label = f"score_mod {getattr(score_mod, '__name__', type(score_mod).__name__)}"
    program = _program(tuple(split.rest.steps), label)
    computed = functools.partial(split.arrays, sizes, part.devices)
    arrays = on_auto_axes(computed, whole.closed_over, offset, part.number)
    operands = {name: Operand(arrays[name], TABLES[name]) for name in split.tables}
    for name, number in split.terms.items():
        side = split.dependences[number].side
        is_diagonal = side == DIAGONALS and sizes["t"] != 1
        operands[name] = by_head(arrays[name], sizes, "t" + (DIAGONALS if is_diagonal else "s"))
    return program, operands


def _program(definition: Steps, label: str) -> ScoreProgram:
    """Adds the derivatives that the kernels need, or says why no kernel can run the function."""
    scalars = (x for x in definition if x.op == "input" and not x.shape)
    wrt = tuple(x.value for x in scalars if jnp.issubdtype(x.dtype, jnp.floating))
    has_arrays = any(x.shape and x.op != "input" for x in definition)
    # A loop may have no derivative, so the function is first checked by itself.
    why = operations.obstacle(definition if has_arrays else with_derivatives(definition, ()).steps)
    build = functools.partial(ScoreProgram, label=label, definition=definition)
    if not why:
        whole = with_derivatives(definition, wrt)
        if not (why := operations.obstacle(whole.steps)):
            return build(whole.steps, whole.results, wrt=wrt, obstacle=None)
    return build(definition, (len(definition) - 1,), wrt=(), obstacle=f"score_mod {why}")


def _traced(score_mod: Any, dtype: Any) -> Any:
    if not callable(score_mod):
        raise TypeError(
            f"score_mod must be a function of {', '.join(_ARGUMENTS)}, got {score_mod!r}; "
            "pass an array as bias="
        )

    try:
        inspect.signature(score_mod).bind(*_ARGUMENTS)
    except TypeError as error:
        raise TypeError(f"score_mod must take ({', '.join(_ARGUMENTS)}), but: {error}") from None

    def checked(*arguments: jax.Array) -> jax.Array:
        logit = score_mod(*arguments)
        if not isinstance(logit, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(f"score_mod must return the new logit, got {logit!r}")
        logit = jnp.asarray(logit)
        if logit.shape:
            raise ValueError(
                f"score_mod must return one logit for each score, but returned shape {logit.shape} "
                "for one; index every axis of the arrays that it reads, as in slopes[head]"
            )
        if logit.dtype == bool or jnp.iscomplexobj(logit):
            raise TypeError(
                f"score_mod must return a real logit, got {logit.dtype}; to hide keys, return "
                "jnp.where(keep, score, -jnp.inf)"
            )
        return logit.astype(dtype)

    try:
        types = jax.ShapeDtypeStruct((), dtype), *[jax.ShapeDtypeStruct((), jnp.int32)] * 4
        return jax.make_jaxpr(checked)(*types)
    except (
        jax.errors.ConcretizationTypeError,
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
    ) as error:
        raise TypeError(
            "score_mod is traced, so Python cannot branch on its arguments or index a list or a "
            "NumPy array with them; use jnp.where, and convert tables with jnp.asarray"
        ) from error


def _dependences(steps: Sequence[Step]) -> list[_Dependence]:
    found: list[_Dependence] = []
    for step in steps:
        if step.op == "input" and step.value in _ARGUMENTS:
            found.append(_Dependence(frozenset([step.value]), int(step.value in ("q", "kv"))))
        else:
            arguments = frozenset[str]().union(*(found[x].arguments for x in step.inputs))
            found.append(_Dependence(arguments, _drift(step, steps, found)))
    return found


def _drift(step: Step, steps: Sequence[Step], found: Sequence[_Dependence]) -> int | None:
    drifts: list[Any] = [found[x].drift for x in step.inputs]
    if None in drifts:
        return None
    if not any(drifts):
        return 0
    if any(steps[x].dtype != np.int32 for x in step.inputs):
        return None
    if step.op in ("add", "sub", "neg"):
        return sum(drifts[:-1]) + (drifts[-1] if step.op == "add" else -drifts[-1])
    if step.op in _COMPARISONS and drifts[0] == drifts[1]:
        return 0
    return None


class _Split:
    """Walks back from the logit. It stops at each term, and copies the other steps to `rest`."""

    def __init__(self, steps: Sequence[Step], dtype: Any) -> None:
        self.steps, self.dependences = steps, _dependences(steps)
        self.rest = TableRecorder()
        self.terms: dict[str, int] = {}
        self.tables: dict[str, list[int]] = {}  # Each table joins the arrays of these steps.
        self._usual = {"floats": dtype, "integers": jnp.int32}
        self._dtypes = dict(self._usual)  # A table widens if one of its arrays needs that.
        for step, dependence in zip(steps, self.dependences, strict=True):
            for x in step.inputs if dependence.side is None else ():
                if steps[x].shape and not self.dependences[x].arguments:
                    name = table_for(steps[x].dtype)
                    self._dtypes[name] = _holding(self._dtypes[name], steps[x].dtype)
        self._copies = {0: self.rest.input("score", dtype)}
        self._table_inputs: dict[str, int] = {}

    def finish(self, logit: int) -> None:
        """Leaves the logit as the last of `rest`'s steps, and gives the tables their sizes."""
        logit = self._copy(logit)
        if logit < len(self.rest.steps) - 1:
            self.rest.trace(lambda x: x * 1, logit)
        for name, number in self._table_inputs.items():
            size = sum(math.prod(self.steps[x].shape) for x in self.tables[name])
            self.rest.steps[number] = replace(self.rest.steps[number], shape=(size,))

    def arrays(
        self, sizes: Sizes, parts: int, closed_over: dict[int, Any], offset: Any, part: Any
    ) -> dict[str, jax.Array]:
        """Computes the terms, as `[batch, heads, queries, keys or diagonals]`, and the tables.

        `sizes` are those of one of the sequence's `parts`, but the diagonals are the whole's.
        """
        batch, head, q, kv = indices_of(sizes, offset, part)
        given: dict[Any, Any] = {"batch": batch, "head": head}
        given |= {n: lax.expand_dims(x, range(_RANK)) for n, x in closed_over.items()}
        # The first query meets every diagonal, if the keys go on to the left.
        first, queries = indices_of(sizes, offset, None)[2][:, :, :1], sizes["t"] * parts
        count = jax.core.max_dim(queries + sizes["s"] * parts - 1, 0)
        diagonals = lax.broadcasted_iota(jnp.int32, (1, 1, 1, count), 3) + 1 - queries
        along_sides = evaluator(self.steps, given | {"q": q, "kv": kv}, _RANK)
        along_diagonals = evaluator(self.steps, given | {"q": first, "kv": diagonals}, _RANK)

        def stored(number: int, dtype: Any) -> jax.Array:
            is_diagonal = self.dependences[number].side == DIAGONALS
            return (along_diagonals if is_diagonal else along_sides)(number).astype(dtype)

        terms = {name: stored(x, self._term_dtype(x)) for name, x in self.terms.items()}
        return terms | {
            name: jnp.concatenate([stored(x, self._dtypes[name]).ravel() for x in numbers])
            for name, numbers in self.tables.items()
        }

    def _term_dtype(self, number: int) -> Any:
        dtype = self.steps[number].dtype
        return _holding(self._usual[table_for(dtype)], dtype)

    def _copy(self, number: int) -> int:
        if number not in self._copies:
            self._copies[number] = self._copied(number)
        return self._copies[number]

    def _copied(self, number: int) -> int:
        step, dependence = self.steps[number], self.dependences[number]
        if step.op == "constant":
            return self.rest.constant(step.constant, step.dtype)
        if dependence.side is not None and not step.shape:
            self.terms[name := f"{TERM}{len(self.terms)}"] = number
            return self._restored(self.rest.input(name, self._term_dtype(number)), step)
        if not dependence.arguments:  # This uses a whole array, which only XLA can do.
            every = np.arange(math.prod(step.shape)).reshape(step.shape)
            return self._read(number, self.rest.constant(every, np.int32))
        if step.op == "read":
            return self._read(step.inputs[0], self._copy(step.inputs[1]))
        return self.rest.add(replace(step, inputs=tuple(map(self._copy, step.inputs))))

    def _read(self, array: int, positions: int) -> int:
        step = self.steps[array]
        members = self.tables.setdefault(name := table_for(step.dtype), [])
        if not members:
            self._table_inputs[name] = self.rest.input(name, self._dtypes[name], (1,))
        if array not in members:
            members.append(array)
        if start := sum(math.prod(self.steps[x].shape) for x in members[: members.index(array)]):
            (positions,) = self.rest.trace(lambda x: x + start, positions)
        inputs, dtype = (self._table_inputs[name], positions), np.dtype(self._dtypes[name])
        read = self.rest.add(Step("read", inputs, dtype, self.rest.steps[positions].shape))
        return self._restored(read, step)

    def _restored(self, number: int, original: Step) -> int:
        return self.rest.trace(lambda x: x.astype(original.dtype), number)[0]


def _holding(stored: Any, dtype: Any) -> Any:
    """Returns `stored`, or a wider dtype if `dtype` needs one. The call then falls back to XLA."""
    if dtype.itemsize <= 4:
        return stored
    return np.promote_types(stored, dtype) if table_for(dtype) == "floats" else np.dtype(np.int64)
