"""Reshapes arrays for a kernel, and back. That copies nothing unless the axes' order changes."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from cubek_jax._core import View


def to_view(x: jax.Array, axes: str, view: View) -> jax.Array:
    """Reshapes `x` from `axes` to `view`. A letter that only one of them has must have size 1."""
    sizes = dict(zip(axes, x.shape, strict=True))
    shape = [math.prod(sizes.get(c, 1) for c in axis) for axis in view]
    return _reorder(x, axes, "".join(view), sizes).reshape(shape)


def from_view(x: jax.Array, view: View, axes: str, sizes: Mapping[str, int]) -> jax.Array:
    return _reorder(x, "".join(view), axes, sizes).reshape([sizes[c] for c in axes])


def pad_to(x: jax.Array, shape: Sequence[int], mode: str = "constant") -> jax.Array:
    if x.shape == tuple(shape):
        return x
    return jnp.pad(x, [(0, want - have) for want, have in zip(shape, x.shape, strict=True)], mode)


def _reorder(x: jax.Array, have: str, want: str, sizes: Mapping[str, int]) -> jax.Array:
    source, target = ([c for c in axes if sizes.get(c, 1) != 1] for axes in (have, want))
    if source == target:
        return x
    return x.reshape([sizes[c] for c in source]).transpose([source.index(c) for c in target])
