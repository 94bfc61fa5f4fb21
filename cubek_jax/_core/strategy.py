"""A strategy says how a call gets its blueprint: forced by the caller, or inferred from hints."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubek_jax._core.tiling import TileMatmulKind
from cubek_jax._core.validation import Checked


class BlueprintStrategy:
    """This is the base of `Forced` and `Inferred`. One of `.blueprint` and `.hints` is None."""

    blueprint: Any
    hints: Any

    @staticmethod
    def maybe_forced_default(blueprint: Any) -> "BlueprintStrategy":
        """Returns `Forced(blueprint)`, or `Inferred()` when `blueprint` is None."""
        return BlueprintStrategy.maybe_forced_or(blueprint, None)

    @staticmethod
    def maybe_forced_or(blueprint: Any, hints: Any) -> "BlueprintStrategy":
        """Returns `Forced(blueprint)`, or `Inferred(hints)` when `blueprint` is None."""
        return Inferred(hints) if blueprint is None else Forced(blueprint)


@dataclass(frozen=True)
class Forced(BlueprintStrategy):
    """Use exactly this blueprint. An illegal one raises `InvalidBlueprintError` at trace time."""

    blueprint: Any
    hints: None = dataclasses.field(default=None, init=False, repr=False)

    def __str__(self) -> str:
        return "_forced"


@dataclass(frozen=True)
class Inferred(BlueprintStrategy):
    """Let the selector choose. What `hints` sets is obeyed, and the rest is inferred."""

    hints: Any = None
    blueprint: None = dataclasses.field(default=None, init=False, repr=False)

    def __str__(self) -> str:
        return "" if self.hints is None else str(self.hints)


@dataclass(frozen=True)
class Inherited(Inferred):
    """Holds hints from a forward call. Its derivatives ignore them if they are illegal there."""


def inherited(strategy: BlueprintStrategy, hints_type: type) -> Inferred:
    """Returns the strategy of a call's derivatives, which inherit only a choice of `MMA` tiles."""
    if isinstance(strategy, Inherited) and isinstance(strategy.hints, hints_type):
        return strategy
    kind = getattr(strategy.blueprint or strategy.hints, "tile_matmul", None)
    return Inherited(hints_type(tile_matmul=kind)) if kind is TileMatmulKind.MMA else Inferred()


class CatalogEntry(NamedTuple):
    """An entry names a strategy, with a short `id` for programs and a `label` for people."""

    id: str
    label: str
    strategy: BlueprintStrategy


class AutotuneLevel(enum.Enum):
    """The level sets how coarsely a tuning key rounds sizes, and so which calls share a tuning.

    `FULL` is exact. `MINIMAL`, `BALANCED` and `EXTENSIVE` round up to a power of 2.5, 2 and 1.5.
    """

    MINIMAL = "minimal"
    BALANCED = "balanced"
    EXTENSIVE = "extensive"
    FULL = "full"

    def __repr__(self) -> str:
        return f"AutotuneLevel.{self.name}"


class Hints(Checked):
    """Every operation's hints derive from this dataclass base. A field left at None is inferred."""

    def constraints(self) -> dict[str, Any]:
        """Returns the fields that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def _allow(self, blueprint: Any) -> bool:
        """Returns whether `blueprint` meets every constraint."""
        every = vars(getattr(blueprint, "tiling", blueprint)) | vars(blueprint)
        fields = {name: value for name, value in every.items() if value is not None}

        def grants(wanted: Any, have: Any) -> bool:
            return (
                all(map(grants, wanted, have)) if type(wanted) is tuple else wanted in (None, have)
            )

        return all(
            grants(wanted, fields.get(name, wanted)) for name, wanted in self.constraints().items()
        )

    def __str__(self) -> str:
        """Returns a suffix for a kernel's name, such as `_tile_64xAx16`. "A" means inferred."""
        return "".join(f"_{name}_{_spell(value)}" for name, value in self.constraints().items())


def _spell(value: object) -> str:
    if isinstance(value, tuple):
        return "x".join("A" if part is None else str(part) for part in value)
    return str(getattr(value, "value", value))
