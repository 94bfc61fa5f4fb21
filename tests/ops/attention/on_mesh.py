"""Attention on a sequence that four devices share, in each of the ways to ask for that."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import cubek_jax as ck

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
WAYS = "axis_name", "explicit", "auto"


@dataclasses.dataclass(frozen=True)
class OnMesh:
    """`spec` shards the batch, the length and the heads. "partly manual" maps only the length."""

    way: str
    spec: P = P(None, ("x", "y"))  # noqa: RUF009
    check_vma: bool = True
    devices: tuple = ()

    @property
    def mesh(self):
        devices = np.reshape(self.devices or jax.devices("cpu"), (2, -1))
        kinds = {"auto": (AUTO, AUTO), "mixed": (EXPLICIT, AUTO)}.get(self.way, (EXPLICIT,) * 2)
        return jax.sharding.Mesh(devices, ("x", "y"), axis_types=kinds)

    @property
    def shards(self):
        return math.prod(self.mesh.shape[axis] for axis in np.ravel(self.spec[1]))

    def attend(self, *heads, **options):
        """Takes and returns whole arrays."""
        results = self.sharded(*(self._placed(x, self.spec) for x in heads), **options)
        return jax.tree.map(lambda x: self._placed(self._placed(x, self.spec), P()), results)

    def sharded(self, *heads, **options):
        if self.way not in ("axis_name", "partly manual"):
            return ck.dot_product_attention(*heads, **options)
        axes = self.spec[1]
        spec = self.spec if self.way == "axis_name" else P(None, axes)
        names = set(self.mesh.axis_names if self.way == "axis_name" else np.ravel(axes).tolist())
        arrays = {x: options.pop(x) for x in list(options) if _is_array(options[x])}
        specs = {name: _spec_of(name, x, spec) for name, x in arrays.items()}

        def on_shard(heads, arrays):
            return ck.dot_product_attention(*heads, **arrays, **options, axis_name=axes)

        mapped = jax.shard_map(
            on_shard,
            in_specs=(spec, specs),
            out_specs=spec,
            axis_names=names,
            check_vma=self.check_vma,
        )
        return mapped(heads, {name: self._placed(x, specs[name]) for name, x in arrays.items()})

    def _placed(self, x, spec):
        def only(axes):
            entries = (tuple(a for a in np.ravel(entry).tolist() if a in axes) for entry in spec)
            return P(*(entry or None for entry in entries))

        if axes := self.mesh.explicit_axes:
            x = jax.sharding.reshard(x, only(axes))
        if axes := self.mesh.auto_axes:
            x = jax.lax.with_sharding_constraint(x, only(axes))
        return x


def _is_array(x):
    return isinstance(x, jax.Array) and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _spec_of(name, x, spec):
    batch, length, heads = (*spec, None)[:3]
    if name in ("bias", "mask"):
        wanted = (batch, heads, length, None) if x.shape[2] > 1 else (batch, heads, None, length)
    else:
        wanted = {"segment_ids": (batch, length), "sinks": (heads,)}.get(name, (batch,))
    return P(*(axes if n > 1 else None for axes, n in zip(wanted, x.shape, strict=False)))
