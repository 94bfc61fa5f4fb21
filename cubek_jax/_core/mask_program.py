"""A mask object, recorded as straight-line arithmetic on a row and a column index."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class MaskStep:
    """`op` names a `jax.lax` function, or is "constant". `inputs` number earlier values."""

    op: str
    inputs: tuple[int, ...]
    dtype: str
    constant: Any = None


@dataclass(frozen=True)
class MaskProgram:
    """Values 0 and 1 are the row and the column, and each step adds one more.

    Programs compare by what they compute. So a compiled kernel is never reused for a different
    mask, even if the user's class is mutable or defines equality loosely.
    """

    steps: tuple[MaskStep, ...]
    hidden: int
    label: str = field(compare=False)

    def __repr__(self) -> str:
        return self.label
