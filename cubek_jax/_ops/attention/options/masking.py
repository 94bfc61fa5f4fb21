"""This module turns every argument that masks keys into a window, a mask program and arrays."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax import masks
from cubek_jax._expr.masks import resolve
from cubek_jax._expr.program import Program
from cubek_jax._ops.attention.arguments import (
    FUNCTION,
    Operand,
    Part,
    Sizes,
    as_int32,
    integers,
    per_logit,
    squeezed,
)
from cubek_jax._ops.attention.options.band import CAUSAL, MAX_WINDOW, UNLIMITED, Window
from cubek_jax._runtime.frontend.arguments import as_array, on_auto_axes
from cubek_jax._runtime.frontend.masks import as_keep


def parse(
    sizes: Sizes,
    part: Part,
    *,
    mask: Any,
    is_causal: bool,
    local_window_size: Any = None,
    query_offset: Any = 0,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    segment_ids: Any = None,
    keep: jax.Array | None = None,
) -> tuple[Window, Program | None, dict[str, Operand]]:
    """Parses the masking arguments. `keep` is a boolean array to go with a mask object."""
    window, program = CAUSAL if is_causal else UNLIMITED, None
    operands = _offset(query_offset, sizes["b"])
    if local_window_size is not None:
        known, traced = _window(local_window_size)
        window, operands = window & known, operands | traced
    if isinstance(mask, masks.Mask):  # Kernels skip the blocks outside the window.
        window, mask = _merged_into_window(window, mask)
    if isinstance(mask, masks.Mask):
        offset = operands["offset"].value if "offset" in operands else None
        if part.number is not None:
            offset = part.number * sizes["t"] + (0 if offset is None else offset)
        resolved = resolve(mask, sizes["t"], sizes["s"] * part.devices, row_offset=offset)
        if isinstance(resolved, Program):
            program = resolved
        else:
            operands["keep"] = squeezed(resolved, "bts"[-resolved.ndim :])
            keep = None if keep is None else keep & resolved[None, None]
    elif mask is not None:
        mask = as_keep(FUNCTION, "mask", mask, ValueError)
        operands["keep"] = per_logit("mask", mask, sizes, part)
    if keep is not None:
        operands["keep"] = per_logit("mask", keep, sizes, part)
    if query_seq_lengths is not None:
        operands["query_lengths"] = _lengths("query_seq_lengths", query_seq_lengths, sizes)
    if key_value_seq_lengths is not None:
        operands["key_lengths"] = _lengths("key_value_seq_lengths", key_value_seq_lengths, sizes)
    if segment_ids is not None:
        operands.update(_segments(segment_ids, sizes, part))
    unknown = (x for x in Window._fields if x in operands and getattr(window, x) is None)
    return window._replace(**dict.fromkeys(unknown, MAX_WINDOW)), program, operands


def _window(size: Any) -> tuple[Window, dict[str, Operand]]:
    """Returns the window's static sides, and operands for its traced ones."""
    try:
        pair = size if isinstance(size, tuple | list) else (size, size)
        sides = Window(*pair)._asdict()
        traced = {name: x for name, x in sides.items() if isinstance(x, jax.core.Tracer)}
        if any(x.ndim for x in traced.values()):
            raise ValueError
        known = (None if name in traced else operator.index(x) for name, x in sides.items())
        return Window(*known), {name: Operand(as_int32(name, x), "") for name, x in traced.items()}
    except (TypeError, ValueError):
        raise TypeError(
            f"local_window_size must be an integer or a (left, right) pair, got {size!r}"
        ) from None


def _merged_into_window(window: Window, mask: masks.Mask) -> tuple[Window, masks.Mask | None]:
    """Moves the mask's `Causal` and `Window` parts into the window, and returns what is left."""
    rest = []
    for part in masks._conjuncts(mask):
        if type(part) is masks.Causal:
            window &= CAUSAL
        elif type(part) is masks.Window:
            window &= Window(part.left, part.right)
        else:
            rest.append(part)
    return window, functools.reduce(operator.and_, rest) if rest else None


def _offset(offset: Any, batch: int) -> dict[str, Operand]:
    if offset is None or (isinstance(offset, int | np.integer) and offset == 0):
        return {}
    offset = as_int32("query_offset", offset)
    if offset.shape not in ((), (batch,)):
        raise ValueError(
            f"query_offset must be a scalar or have shape ({batch},), one for each example, "
            f"got shape {offset.shape}"
        )
    return {"offset": Operand(offset, "b" if offset.ndim else "")}


def _lengths(name: str, lengths: Any, sizes: Sizes) -> Operand:
    lengths, batch = as_int32(name, lengths), sizes["b"]
    if lengths.shape != (batch,) and not (lengths.ndim == 0 and batch == 1):
        raise ValueError(
            f"{name} must have one length for each example, shape ({batch},), "
            f"got shape {lengths.shape}"
        )
    return Operand(lengths.reshape(batch), "b")


def _segments(ids: Any, sizes: Sizes, part: Part) -> Iterator[tuple[str, Operand]]:
    pair = ids if isinstance(ids, tuple) and len(ids) == 2 else (ids, ids)
    # Lists are refused, since two nested rows would pass for a pair.
    arrays = [integers("segment_ids", as_array(FUNCTION, "segment_ids", x)) for x in pair]
    if any(x.dtype.itemsize > 4 for x in arrays):
        arrays = on_auto_axes(functools.partial(_numbered, part.axes), *arrays)
    for name, side, x in zip(("query", "key"), "ts", arrays, strict=True):
        shape = sizes["b"], sizes[side]
        if x.shape not in (shape, (1, shape[1]), shape[1:]):
            raise ValueError(
                f"segment_ids of shape {x.shape} must be [batch, length], {shape} for the "
                f"{name}; pass a tuple of two if queries and keys differ"
            )
        yield f"{name}_segments", squeezed(x.astype(jnp.int32), f"b{side}"[-x.ndim :], keeping=side)


def _numbered(mesh_axes: tuple[Any, ...], *ids: jax.Array) -> list[jax.Array]:
    """Replaces 64-bit ids by their ranks, since the kernels compare only 32 bits."""
    wide = [x.astype(jnp.int64) for x in ids]
    every = jnp.concatenate([x.ravel() for x in wide])
    every = jnp.sort(lax.all_gather(every, mesh_axes, tiled=True) if mesh_axes else every)
    ranks = jnp.cumsum(every != jnp.roll(every, 1), dtype=jnp.int32)
    return [ranks[jnp.searchsorted(every, x)] for x in wide]
