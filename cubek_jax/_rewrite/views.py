"""Sees through casts, transposes, broadcasts, reshapes and slices, by their strides."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from cubek_jax._core import FLOATS, Slice
from cubek_jax._rewrite.graph import VIEWS, Atom, Equation, Graph, is_fused

_LONGEST_CHAIN = 12
_TINY = float(np.finfo(np.float32).tiny)


class Strided(NamedTuple):
    """How an array's elements lie in its source. Along a broadcast axis the stride is zero."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Strided":
        return cls(tuple(shape), tuple(math.prod(shape[n + 1 :]) for n in range(len(shape))))

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The sizes and strides of the fewest axes that reach the same elements in order."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size > 1:
                is_continued = runs and runs[-1][1] == size * stride
                runs.append((size * runs.pop()[0] if is_continued else size, stride))
        return runs

    def reshaped(self, shape: Sequence[int]) -> "Strided | None":
        """None where that takes a copy."""
        runs, strides = self.runs, []
        for size in reversed(shape):
            extent, stride = runs.pop() if size > 1 else (1, 0)
            if not size or extent % size:
                return None
            strides.append(stride)
            if extent > size:
                runs.append((extent // size, stride * size))
        return Strided(tuple(shape), tuple(strides[::-1]), self.offset)

    def transposed(self, order: Sequence[int]) -> "Strided":
        shape, strides = (tuple(x[axis] for axis in order) for x in (self.shape, self.strides))
        return Strided(shape, strides, self.offset)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int]) -> "Strided":
        own = {axis: x for axis, n, x in zip(axes, self.shape, self.strides, strict=True) if n > 1}
        return Strided(tuple(shape), tuple(own.get(x, 0) for x in range(len(shape))), self.offset)

    def after(self, equation: Equation, result: Atom) -> "Strided | None":
        """`equation` is one of `VIEWS`, and reads this."""
        params, shape = equation.params, result.aval.shape
        match equation.primitive.name:
            case "transpose":
                return self.transposed(params["permutation"])
            case "broadcast_in_dim":
                return self.broadcast(shape, params["broadcast_dimensions"])
            case "slice" if set(params["strides"] or ()) <= {1}:
                start = sum(map(operator.mul, params["start_indices"], self.strides))
            case "split":
                before = params["sizes"][: equation.outvars.index(result)]
                start = sum(before) * self.strides[params["axis"]]
            case name:
                permutes = name == "reshape" and params["dimensions"] is not None
                return None if permutes or name == "slice" else self.reshaped(shape)
        return Strided(shape, self.strides, self.offset + int(start))


class Arrangement(NamedTuple):
    """A source, reshaped to `whole`, as an operand with these axes."""

    axes: str
    whole: tuple[int, ...]
    part: Slice | None


class Source(NamedTuple):
    atom: Atom
    view: Strided

    def arranged(self, axes: str) -> Arrangement | None:
        """`axes` name the view's. Those that are broadcast go, and the rest lie as in memory."""
        shape, strides, offset = self.view
        kept = [axis for axis, size in enumerate(shape) if size == 1 or strides[axis]]
        moving = sorted((axis for axis in kept if shape[axis] > 1), key=lambda x: -strides[x])
        sides, outer = dict.fromkeys(kept, (0, 1, 1)), math.prod(self.atom.aval.shape)
        for axis in moving:
            start, extent = offset % outer // strides[axis], outer // strides[axis]
            if outer % strides[axis] or start + shape[axis] > extent:
                return None
            sides[axis], outer = (start, shape[axis], extent), strides[axis]
        if outer != 1:
            return None
        order = [moving.pop(0) if shape[axis] > 1 else axis for axis in kept]
        part = Slice(*(tuple(sides[axis][field] for axis in order) for field in range(3)))
        letters = "".join(axes[axis] for axis in order)
        return Arrangement(letters, part.whole, None if part.shape == part.whole else part)


def sources(graph: Graph, atom: Atom, shape: Sequence[int]) -> list[Source]:
    """What `atom`, reshaped to `shape`, is a view of, through one cast at most. Farthest first."""
    chain: list[tuple[Equation, Atom]] = []
    found, dtype = [], atom.aval.dtype
    for _ in range(_LONGEST_CHAIN):
        view: Strided | None = Strided.whole(atom.aval.shape)
        for equation, result in reversed(chain):
            if not is_reshape(equation):  # One reshape may undo what made another a copy.
                view = view and view.reshaped(equation.invars[0].aval.shape)
                view = view and view.after(equation, result)
        if view := view and view.reshaped(shape):
            found.append(Source(atom, view))
        equation = graph.producer(atom)
        if not (equation and equation.primitive.name in VIEWS and is_fused(equation)):
            break
        if atom.aval.dtype not in (dtype, equation.invars[0].aval.dtype):
            break
        chain.append((equation, atom))
        atom = equation.invars[0]
    return found[::-1]


def unreshaped(graph: Graph, atom: Atom) -> Atom:
    """The farthest array with the same elements, in the same order."""
    size = math.prod(atom.aval.shape)
    return next(
        x.atom
        for x in sources(graph, atom, atom.aval.shape)
        if x.atom.aval.dtype == atom.aval.dtype
        and math.prod(x.atom.aval.shape) == size
        and x.view.runs == Strided.whole([size]).runs
    )


def scalar(graph: Graph, atom: Atom) -> Atom | None:
    """What `atom` repeats, if that is one number."""
    same = (x.atom for x in sources(graph, atom, atom.aval.shape))
    return next((x for x in same if x.aval.dtype == atom.aval.dtype and x.aval.size == 1), None)


def constant(graph: Graph, atom: Atom) -> float | None:
    source = sources(graph, atom, atom.aval.shape)[0].atom
    aval = source.aval
    if not isinstance(source, core.Literal) or aval.shape or aval.dtype.kind == "c":
        return None
    return float(np.asarray(source.val, aval.dtype).astype(atom.aval.dtype))


def reciprocal(graph: Graph, atom: Atom) -> float | None:
    """The factor that stands for a division by `atom`, if that is a constant and f32 holds it."""
    value = constant(graph, atom)
    return 1 / value if value and _TINY <= abs(value) <= 1 / _TINY else None


class Scaling(NamedTuple):
    """`source * factor`, for a scalar factor."""

    source: Atom
    factor: Atom


def scaling(graph: Graph, equation: Equation | None) -> Scaling | None:
    if not equation or (name := equation.primitive.name) not in ("mul", "div"):
        return None
    result = equation.outvars[0].aval
    for source, other in (equation.invars, equation.invars[::-1])[: 1 + (name == "mul")]:
        is_alike = (source.aval.shape, source.aval.dtype) == (result.shape, result.dtype)
        factor = scalar(graph, other) if name == "mul" else _literal(reciprocal(graph, other))
        if is_alike and result.dtype.name in FLOATS and factor:
            return Scaling(source, factor)
    return None


def _literal(number: float | None) -> Atom | None:
    return number and core.Literal(np.float32(number), jax.typeof(np.float32(number)))


def is_same(graph: Graph, first: Atom, second: Atom) -> bool:
    value = constant(graph, first)
    is_equal = value is not None and value == constant(graph, second)
    return is_equal or unreshaped(graph, first) is unreshaped(graph, second)


def is_reshape(equation: Equation) -> bool:
    name, (source, *_) = equation.primitive.name, equation.invars or [None]
    if name not in VIEWS or name == "split" or not is_fused(equation):
        return False
    result = equation.outvars[0]
    view = Strided.whole(source.aval.shape).after(equation, result)
    is_alike = (source.aval.dtype, source.aval.size) == (result.aval.dtype, result.aval.size)
    return bool(view and is_alike and view.runs == Strided.whole(view.shape).runs)
