"""A kernel can read a slice of a larger array in place, with no copy."""

from dataclasses import dataclass

from cubek_jax._core.signature import View


@dataclass(frozen=True)
class Slice:
    """Describes a slice of `shape` that begins at `starts`, in an array of shape `whole`."""

    starts: tuple[int, ...]
    shape: tuple[int, ...]
    whole: tuple[int, ...]

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.starts, self.shape, strict=True))

    def in_view(self, axes: str, view: View) -> "Slice | None":
        """Reshapes the slice to `view`, or returns None if it would no longer be a plain slice."""
        sides = dict(zip(axes, zip(self.starts, self.shape, self.whole, strict=True), strict=True))
        sides = {c: side for c, side in sides.items() if side[2] > 1}
        if list(sides) != [c for c in "".join(view) if c in sides]:
            return None
        folded = []
        for axis in view:
            start, size, whole = 0, 1, 1
            for at, taken, extent in (sides[c] for c in axis if c in sides):
                if size > 1 and taken < extent:
                    return None
                start, size, whole = start * extent + at, size * taken, whole * extent
            folded.append((start, size, whole))
        return Slice(*zip(*folded, strict=True))
