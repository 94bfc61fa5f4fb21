"""These masks are computed from indices inside a kernel, and so cost no memory.

A boolean array *keeps* where it is True. A mask object *hides* where `should_mask` is True.
Operators act on what is visible, as they do on arrays: `a & b` keeps what both keep, `a | b`
keeps what either keeps, and `~a` keeps the rest.
"""

import abc
import operator
from dataclasses import dataclass

import jax

__all__ = ["Causal", "Mask", "Window"]


class Mask(abc.ABC):
    """Subclass this to define a mask. A subclass must be hashable, as a frozen dataclass is.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class Prefix(ck.masks.Mask):
        ...     length: int
        ...
        ...     def should_mask(self, row, col):
        ...         return col >= self.length
        >>> prefix_lm = ck.masks.Causal() | Prefix(16)
    """

    @abc.abstractmethod
    def should_mask(self, row: jax.Array, col: jax.Array) -> jax.Array:
        """Returns True where the element is hidden.

        `row` and `col` are int32 arrays of one shape, holding indices along the last two axes.
        Elementwise integer and boolean `jnp` operations run inside the kernel. Anything else,
        such as a table look-up, works too, but XLA then builds the mask as an array.
        """

    def __and__(self, other: "Mask") -> "Mask":
        return _Joined(self, "&", other) if isinstance(other, Mask) else NotImplemented

    def __or__(self, other: "Mask") -> "Mask":
        return _Joined(self, "|", other) if isinstance(other, Mask) else NotImplemented

    def __invert__(self) -> "Mask":
        return _Inverse(self)


@dataclass(frozen=True)
class Causal(Mask):
    """Keeps `col <= row`: aligned at the top left, as in `jax.nn.dot_product_attention`."""

    def should_mask(self, row: jax.Array, col: jax.Array) -> jax.Array:
        return col > row


@dataclass(frozen=True)
class Window(Mask):
    """Keeps `row - left <= col <= row + right`, as `jax.nn`'s `local_window_size` does."""

    left: int
    right: int

    def __post_init__(self) -> None:
        for side in "left", "right":
            value = getattr(self, side)
            try:
                object.__setattr__(self, side, operator.index(value))
            except TypeError:
                raise TypeError(f"Window's {side} must be a Python int, got {value!r}") from None

    def should_mask(self, row: jax.Array, col: jax.Array) -> jax.Array:
        # Differences of indices fit in int32, so `sys.maxsize` can stand for "no limit".
        left, right = (max(1 - 2**31, min(side, 2**31 - 1)) for side in (self.left, self.right))
        return (row - col > left) | (col - row > right)


@dataclass(frozen=True)
class _Joined(Mask):
    first: Mask
    symbol: str  # With "&" both masks must keep an element, and with "|" either may.
    second: Mask

    def __repr__(self) -> str:
        return f"({self.first!r} {self.symbol} {self.second!r})"

    def should_mask(self, row: jax.Array, col: jax.Array) -> jax.Array:
        first, second = self.first.should_mask(row, col), self.second.should_mask(row, col)
        return first | second if self.symbol == "&" else first & second


def _conjuncts(mask: Mask) -> list[Mask]:
    """Lists the masks that `&` joined into this one."""
    if isinstance(mask, _Joined) and mask.symbol == "&":
        return _conjuncts(mask.first) + _conjuncts(mask.second)
    return [mask]


@dataclass(frozen=True)
class _Inverse(Mask):
    mask: Mask

    def __repr__(self) -> str:
        return f"~{self.mask!r}"

    def should_mask(self, row: jax.Array, col: jax.Array) -> jax.Array:
        return self.mask.should_mask(row, col) ^ True  # `~` on a Python bool gives an int.
