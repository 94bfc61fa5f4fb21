"""Follows an array back through casts, transposes, broadcasts, reshapes and slices.

Every such view is described in one way, as in NumPy: by its strides and its offset in its source.
`_runtime/hlo/slices.py` cannot use that form: it reads StableHLO, where a slice may start at an
index that is computed at run time, and must hold for any layout that XLA then picks.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend import core

from cubek_jax._core import Slice
from cubek_jax._rewrite.graph import VIEWS, Atom, Equation, Graph, is_fused

UNIT = "."  # Where axes are named by letters, this names any axis of size 1.

_LONGEST_CHAIN = 12
_TINY = float(np.finfo(np.float32).tiny)


class Strided(NamedTuple):
    """Says where an array's elements lie in its source. A broadcast axis has a stride of zero."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Strided":
        return cls(tuple(shape), tuple(math.prod(shape[n + 1 :]) for n in range(len(shape))))

    @property
    def runs(self) -> list[tuple[int, int]]:
        """Lists the sizes and strides of the fewest axes that reach the same elements in order."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size > 1:
                is_continued = runs and runs[-1][1] == size * stride
                runs.append((size * runs.pop()[0] if is_continued else size, stride))
        return runs

    @property
    def is_contiguous(self) -> bool:
        return self.runs == Strided.whole(self.shape).runs

    def reshaped(self, shape: Sequence[int]) -> "Strided | None":
        """Returns None if the reshape needs a copy."""
        runs, strides = self.runs, []
        for size in reversed(shape):
            extent, stride = runs.pop() if size > 1 and runs else (1, 0)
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
        """Returns the view that one of `VIEWS` makes of this one, or None if it needs a copy."""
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


class Operand(NamedTuple):
    """A call reads `atom` reshaped to `shape`, whose letters are `axes`, or a `part` of that."""

    atom: Atom
    shape: tuple[int, ...]
    axes: str
    part: Slice | None = None

    @property
    def dtype(self) -> str:
        return self.atom.aval.dtype.name


class Source(NamedTuple):
    atom: Atom
    view: Strided

    def as_operand(self, axes: str) -> Operand | None:
        """Drops the view's broadcast axes, and puts the rest of `axes` in memory's order."""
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
        return Operand(self.atom, part.whole, letters, None if part.shape == part.whole else part)


def sources(graph: Graph, atom: Atom, shape: Sequence[int] | None = None) -> list[Source]:
    """Lists the arrays that `atom`, reshaped to `shape`, is a view of. The farthest comes first.

    At most one cast lies between `atom` and any of them.
    """
    shape = atom.aval.shape if shape is None else shape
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


def copies(graph: Graph, atom: Atom) -> list[Source]:
    """Lists the `sources` that have `atom`'s dtype."""
    return [x for x in sources(graph, atom) if x.atom.aval.dtype == atom.aval.dtype]


def unreshaped(graph: Graph, atom: Atom) -> Atom:
    """Returns the farthest array that has the same elements in the same order."""
    whole = (x for x in copies(graph, atom) if x.atom.aval.size == atom.aval.size)
    return next(x.atom for x in whole if x.view.is_contiguous)


def constant(graph: Graph, atom: Atom) -> float | None:
    """Returns the literal number that fills `atom`, if there is one."""
    source = sources(graph, atom)[0].atom
    aval = source.aval
    if not isinstance(source, core.Literal) or aval.shape or aval.dtype.kind == "c":
        return None
    return float(np.asarray(source.val, aval.dtype).astype(atom.aval.dtype))


def reciprocal(graph: Graph, atom: Atom) -> float | None:
    """Returns `1 / atom`, if `atom` is a constant and f32 holds both."""
    value = constant(graph, atom)
    return 1 / value if value and _TINY <= abs(value) <= 1 / _TINY else None


def contiguous_start(equation: Equation, result: Atom) -> int | None:
    """If `result` is one unbroken run of the equation's operand, returns where the run starts."""
    if equation.primitive.name not in VIEWS or not is_fused(equation):
        return None
    source = equation.invars[0].aval
    view = Strided.whole(source.shape).after(equation, result)
    is_same_type = source.dtype == result.aval.dtype
    return view.offset if view and view.is_contiguous and is_same_type else None


def is_reshape(equation: Equation) -> bool:
    if len(equation.outvars) != 1 or contiguous_start(equation, equation.outvars[0]) is None:
        return False
    return equation.invars[0].aval.size == equation.outvars[0].aval.size
