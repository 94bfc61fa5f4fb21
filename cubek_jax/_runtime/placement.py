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
    exchanged: str = ""  # Plain JAX would exchange this product's sums, both ways, in this dtype.
    is_added: bool = False  # A result is added to something, so XLA may merge or defer its sum.

    def __repr__(self) -> str:
        tuning = [repr(self.tuning)] if self.tuning.entries else []
        return " ".join([self.executor.name, *tuning, *(f"{c}@{axes}" for c, axes in self.split)])

    def runs_like(self, other: Self) -> bool:
        return replace(self, wanted=other.wanted) == other

    def of_shard(self, executor: Executor) -> Self:
        """Forgets all that concerns other devices, so that equal shards share a kernel."""
        return type(self)(executor, self.tuning, self.device)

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
    signature: Signature,
    specs: Iterable[Sequence[Any]],
    result_spec: Sequence[Any] = (),
    first: str = "",
) -> dict[str, MeshAxes]:
    """Chooses a sharding that suits the operands' `specs`, with one letter for each mesh axis.

    After the letters in `first` comes what an operand and the result agree on. Then come the
    result's other letters, as sharding them needs no collective afterwards: a batch stays sharded,
    and a weight that shares its mesh axis is gathered. What only the result asks for takes the
    axes that are left. A letter that lost its inner axes keeps the outer ones.
    """
    of_result, kept = constraints(signature.output, result_spec), "".join(signature.outputs)
    of_operands = [
        x for pair in zip(signature.inputs, specs, strict=True) for x in constraints(*pair)
    ]
    of_operands.sort(key=lambda x: (x[0] not in first, x not in of_result, x[0] not in kept))
    outer = [(c, axes[:n]) for c, axes in of_operands for n in range(len(axes) - 1, 0, -1)]
    split: dict[str, MeshAxes] = {}
    for letter, axes in *of_operands, *of_result, *outer:
        if not any(set(axes) & set(taken) for taken in split.values()):
            split.setdefault(letter, axes)
    return split


def scattered(
    split: Split, wanted: Iterable[tuple[str, MeshAxes]], output: str
) -> dict[str, MeshAxes]:
    """Shards a result's letters as `wanted`, wherever a reduce-scatter of partial sums can.

    Each letter that it returns has its axes in `split`, and then those that are scattered.
    """
    summed = {axis for c, axes in split.items() if c not in output for axis in axes}
    found: dict[str, MeshAxes] = {}
    for letter, axes in wanted:
        own = split.get(letter, ())
        more = set(axes[len(own) :]) if axes[: len(own)] == own else set()
        if letter in output and letter not in found and more and more <= summed:
            found[letter] = axes
            summed -= more
    return found
