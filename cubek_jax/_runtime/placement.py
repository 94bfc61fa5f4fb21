"""Records where a call runs, and chooses the mesh axes that shard each of the call's axes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from cubek_jax._arch import H100, Device
from cubek_jax._core import Signature
from cubek_jax._runtime.execution.executors import Executor
from cubek_jax._runtime.tuning_keys import Table

type MeshAxes = tuple[Any, ...]
type Split = Mapping[str, MeshAxes]  # It maps a signature's letter to the axes that shard it.


@dataclass(frozen=True)
class Placement:
    """Says where a call runs. Rules pass it on, so a gradient runs where its forward call did."""

    executor: Executor
    tuning: Table = Table()  # noqa: RUF009
    device: Device = H100  # A call that does not run on a GPU is planned for this one.
    explicit_axes: MeshAxes = ()  # These mesh axes were Explicit at the call.
    split: tuple[tuple[str, MeshAxes], ...] = ()  # This is how they shard the call's letters.
    wanted: tuple[tuple[str, MeshAxes], ...] = ()  # The caller shards its arrays this way.

    def __repr__(self) -> str:
        tuning = [repr(self.tuning)] if self.tuning.entries else []
        return " ".join([self.executor.name, *tuning, *(f"{c}@{axes}" for c, axes in self.split)])

    def runs_like(self, other: Self) -> bool:
        return replace(self, wanted=other.wanted) == other

    def batched(self, letter: str, axes: MeshAxes) -> Self:
        """Adds a `vmap` axis that `axes` shard. Any other letter gives those mesh axes up."""
        kept = [(c, own) for c, own in self.split if c != letter and not set(own) & set(axes)]
        return replace(
            self,
            explicit_axes=tuple(dict.fromkeys([*self.explicit_axes, *axes])),
            split=(*kept, *[(letter, axes)] * bool(axes)),
        )


def constraints(axes: str, spec: Sequence[Any]) -> list[tuple[str, MeshAxes]]:
    """Lists the letters that a `PartitionSpec` shards, each with its mesh axes."""
    pairs = zip(axes, spec, strict=False)
    return [(c, entry if isinstance(entry, tuple) else (entry,)) for c, entry in pairs if entry]


def choose_split(
    signature: Signature, specs: Iterable[Sequence[Any]], result_spec: Sequence[Any] = ()
) -> dict[str, MeshAxes]:
    """Chooses a sharding that suits the operands' `specs`, with one letter for each mesh axis.

    What an operand and the result agree on comes first. Then come the result's other letters, as
    sharding them needs no collective afterwards: a batch stays sharded, and a weight that shares
    its mesh axis is gathered. What only the result asks for takes the axes that are left.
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


def scattered(
    split: Split, wanted: Iterable[tuple[str, MeshAxes]], output: str
) -> dict[str, MeshAxes]:
    """Finds the result's letters that a reduce-scatter of partial sums can shard as `wanted`."""
    summed = {axis for c, axes in split.items() if c not in output for axis in axes}
    found: dict[str, MeshAxes] = {}
    for letter, axes in wanted:
        if letter in output and letter not in {*split, *found} and set(axes) <= summed:
            found[letter] = axes
            summed -= set(axes)
    return found
