"""Where a call runs, and which mesh axes split each of its own."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from cubek_jax._arch import H100, Device
from cubek_jax._core import Signature
from cubek_jax._runtime.execution.executors import Executor
from cubek_jax._runtime.tuning_keys import Table

type MeshAxes = tuple[Any, ...]
type Split = Mapping[str, MeshAxes]  # By the letter of a signature.


@dataclass(frozen=True)
class Placement:
    """A parameter of every primitive. Rules pass it on, so a gradient runs where its call did."""

    executor: Executor
    tuning: Table = Table()  # noqa: RUF009
    device: Device = H100  # What to plan for where the call does not run on a GPU.
    explicit_axes: MeshAxes = ()  # The mesh axes that were Explicit at the call.
    split: tuple[tuple[str, MeshAxes], ...] = ()  # How those axes split its letters.
    wanted: tuple[tuple[str, MeshAxes], ...] = ()  # How the caller splits the result and operands.

    def __repr__(self) -> str:
        tuning = [repr(self.tuning)] if self.tuning.entries else []
        return " ".join([self.executor.name, *tuning, *(f"{c}@{axes}" for c, axes in self.split)])

    def batched(self, letter: str, axes: MeshAxes) -> Self:
        """A mapped axis keeps its mesh axes, and any other letter gives them up."""
        kept = [(c, own) for c, own in self.split if c != letter and not set(own) & set(axes)]
        return replace(
            self,
            explicit_axes=tuple(dict.fromkeys([*self.explicit_axes, *axes])),
            split=(*kept, *[(letter, axes)] * bool(axes)),
        )


def constraints(axes: str, spec: Sequence[Any]) -> list[tuple[str, MeshAxes]]:
    """The letters that `spec` splits, with their mesh axes."""
    pairs = zip(axes, spec, strict=False)
    return [(c, entry if isinstance(entry, tuple) else (entry,)) for c, entry in pairs if entry]


def choose_split(
    signature: Signature, specs: Iterable[Sequence[Any]], result_spec: Sequence[Any] = ()
) -> dict[str, MeshAxes]:
    """One split that suits the operands' `specs`, where each mesh axis serves one letter.

    What an operand and the result agree on comes first. Then come the result's other letters, as
    splitting them needs no exchange afterwards: a batch stays split, and a weight that shares its
    mesh axis is gathered. What only the result asks for takes the axes that are left.
    """

    of_result, kept = constraints(signature.output, result_spec), "".join(signature.outputs)
    of_operands = [
        x for pair in zip(signature.inputs, specs, strict=True) for x in constraints(*pair)
    ]
    of_operands.sort(key=lambda wanted: (wanted not in of_result, wanted[0] not in kept))
    split: dict[str, MeshAxes] = {}
    for letter, axes in *of_operands, *of_result:
        if not any(set(axes) & set(taken) for taken in split.values()):
            split.setdefault(letter, axes)
    return split


def usable_split(
    split: Split, sizes: Mapping[str, int], whole: Collection[str], mesh_sizes: Mapping[Any, int]
) -> dict[str, MeshAxes]:
    """The part that gives equal shards, and leaves whole what a kernel needs whole."""
    counts = {c: math.prod(mesh_sizes[axis] for axis in axes) for c, axes in split.items()}
    return {
        c: axes
        for c, axes in split.items()
        if c in sizes and c not in whole and counts[c] > 1 and sizes[c] % counts[c] == 0
    }


def scattered(
    split: Split, wanted: Iterable[tuple[str, MeshAxes]], output: str
) -> dict[str, MeshAxes]:
    """The result's letters that are `wanted` on mesh axes over which it is still to be summed."""
    summed = {axis for c, axes in split.items() if c not in output for axis in axes}
    found: dict[str, MeshAxes] = {}
    for letter, axes in wanted:
        if letter in output and letter not in {*split, *found} and set(axes) <= summed:
            found[letter] = axes
            summed -= set(axes)
    return found
