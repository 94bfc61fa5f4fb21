"""How a call gets its blueprint: forced by the caller, or inferred from hints."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubek_jax._core.tiling import TileMatmulKind


class BlueprintStrategy:
    """The base of `Forced` and `Inferred`. Both have `.blueprint` and `.hints`; one is None."""

    blueprint: Any
    hints: Any

    @staticmethod
    def maybe_forced_default(blueprint: Any) -> "BlueprintStrategy":
        """`Forced(blueprint)`, or `Inferred()` when `blueprint` is None."""
        return BlueprintStrategy.maybe_forced_or(blueprint, None)

    @staticmethod
    def maybe_forced_or(blueprint: Any, hints: Any) -> "BlueprintStrategy":
        """`Forced(blueprint)`, or `Inferred(hints)` when `blueprint` is None."""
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
    """A derivative's. It obeys these hints where it can, and no error comes of them."""


def inherited(strategy: BlueprintStrategy, hints_type: type) -> Inferred:
    """For a call's derivatives, which infer their own blueprints but keep to `MMA` tiles."""
    kind = getattr(strategy.blueprint or strategy.hints, "tile_matmul", None)
    return Inherited(hints_type(tile_matmul=kind)) if kind is TileMatmulKind.MMA else Inferred()


class CatalogEntry(NamedTuple):
    """A strategy with a short `id` for programs and a `label` for people."""

    id: str
    label: str
    strategy: BlueprintStrategy


class AutotuneLevel(enum.Enum):
    """How coarsely sizes are bucketed in a tuning key.

    `FULL` is exact. `MINIMAL`, `BALANCED` and `EXTENSIVE` round up to a power of 2.5, 2 and 1.5.
    """

    MINIMAL = "minimal"
    BALANCED = "balanced"
    EXTENSIVE = "extensive"
    FULL = "full"

    def __repr__(self) -> str:
        return f"AutotuneLevel.{self.name}"


class Hints:
    """The base of every operation's hints: a dataclass in which None means "infer it"."""

    def constraints(self) -> dict[str, Any]:
        """The fields that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def wishes(self) -> dict[str, Any]:
        """Another name for `constraints`."""
        return self.constraints()

    def _allow(self, blueprint: Any) -> bool:
        """Whether `blueprint` meets every constraint."""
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
        """A suffix for a kernel's name, such as `_tile_64xAx16`, where A leaves an axis open."""
        return "".join(f"_{name}_{_spell(value)}" for name, value in self.constraints().items())


def _spell(value: object) -> str:
    if isinstance(value, tuple):
        return "x".join("A" if part is None else str(part) for part in value)
    return str(getattr(value, "value", value))
