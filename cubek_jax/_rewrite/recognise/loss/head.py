"""Describes the matmul, bias, scale and cap that make a model's logits."""

import math
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax._core import FLOATS
from cubek_jax._rewrite.graph import Atom, Equation, has_fixed_shape
from cubek_jax._rewrite.recognise.reasons import NotFusedError
from cubek_jax._rewrite.recognise.values import Value
from cubek_jax._runtime.frontend.arguments import spec_of

_WIDEST_SCALE = 2.0**20
_STEP = 64  # With a bias, the features are padded to whole steps of the kernel's loop.
_PIECES = 3  # This many bf16 numbers add up to any f32.


@dataclass(frozen=True)
class Head:
    """Stands for `z = scale * (x @ weight) + bias_scale * bias`, or for `cap * tanh(z / cap)`."""

    dot: Equation
    side: int  # This operand of the matmul is the weight.
    scale: float = 1.0
    bias: Value | None = None
    bias_scale: float = 1.0
    cap: float | None = None

    @classmethod
    def readings(cls, dot: Equation, vocabulary: int) -> list[Self]:
        """Lists the ways in which `dot` maps features to a larger vocabulary of this size."""
        (summed, _), (batch, _) = dot.params["dimension_numbers"]
        arrays = *dot.invars, *dot.outvars
        is_plain = all(has_fixed_shape(x) and x.aval.dtype.name in FLOATS for x in arrays)
        if batch or len(summed) != 1 or not is_plain:
            return []
        heads = [cls(dot, side) for side in (1, 0) if dot.invars[side].aval.ndim == 2]
        heads = [x for x in heads if x.features < vocabulary <= x.vocabulary]
        return [x for x in heads if x.vocabulary == vocabulary] or heads

    @property
    def x(self) -> Atom:
        return self.dot.invars[1 - self.side]

    @property
    def weight(self) -> Atom:
        return self.dot.invars[self.side]

    @property
    def features(self) -> int:
        return self.weight.aval.shape[self._summed(self.side)]

    @property
    def vocabulary(self) -> int:
        return self.weight.aval.shape[1 - self._summed(self.side)]

    @property
    def axis(self) -> int:
        """Says which axis of the matmul's result is the vocabulary."""
        return self.x.aval.ndim - 1 if self.side else 0

    @property
    def dtype(self) -> np.dtype:
        return jnp.promote_types(self.x.aval.dtype, self.weight.aval.dtype)

    def scaled(self, factor: float) -> Self | None:
        if not 1 / _WIDEST_SCALE < factor < _WIDEST_SCALE:
            return None
        scale, cap = self.scale * factor, self.cap and self.cap * factor
        return replace(self, scale=scale, bias_scale=self.bias_scale * factor, cap=cap)

    def biased(self, bias: Value, sign: float) -> Self | None:
        return None if self.bias or self.cap else replace(self, bias=bias, bias_scale=sign)

    def capped(self) -> Self | None:
        return None if self.cap else replace(self, cap=1.0)

    def require_foldable(self, tokens: int) -> None:
        """Our call has no scale or bias, so they must go into its operands without harm."""
        scale = float(np.float32(self.scale))
        is_exact = math.frexp(scale)[0] == 0.5 or self.dtype == "float32"
        if self.dtype == "float16" and (scale != 1 or (self.bias and self.bias.dtype != "float16")):
            raise NotFusedError("its scale or its wider bias could pass the range of f16")
        if not is_exact and self.dot.outvars[0].aval.dtype == "float32":
            raise NotFusedError("its scale would round the inputs of logits that are exact in f32")
        if self.bias and tokens < self.features:
            raise NotFusedError("its bias needs a copy of the weight, which outweighs the logits")

    def operands(
        self, x: jax.Array, weight: jax.Array, bias: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns `[..., features]` and `[features, vocabulary]`, whose product is `z`."""
        x, axis = jnp.moveaxis(x, self._summed(1 - self.side), -1), self._summed(self.side)
        if np.float32(self.scale) != 1:
            x = x.astype(jnp.float32) * self.scale
        x, weight = x.astype(self.dtype), weight.astype(self.dtype)
        if bias is not None:
            # The bias becomes further features, whose inputs are ones.
            more = _PIECES + -(self.features + _PIECES) % _STEP
            x, weight = _gathered(x, x.ndim - 1), _gathered(weight, axis)
            x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, more)], constant_values=1)
            rows = _pieces(bias.astype(jnp.float32) * self.bias_scale, self.dtype)
            rows = jnp.moveaxis(jnp.pad(rows, [(0, more - len(rows)), (0, 0)]), 0, axis)
            weight = jnp.concatenate([weight, _sharded(rows, jax.typeof(weight).sharding)], axis)
        return x, weight.T if axis else weight

    def with_hidden_words(self, losses: jax.Array, bias: jax.Array, labels: jax.Array) -> jax.Array:
        """Gives an infinite loss to a label whose bias is -inf, since `operands` made it finite."""
        if self.cap:
            return losses
        sharding = jax.typeof(labels).sharding
        own = bias.at[labels].get(out_sharding=sharding if sharding.mesh.explicit_axes else None)
        return losses + jnp.where(own.astype(jnp.float32) * self.bias_scale == -jnp.inf, jnp.inf, 0)

    def _summed(self, side: int) -> int:
        return self.dot.params["dimension_numbers"][0][side][0]


def _pieces(bias: jax.Array, dtype: np.dtype) -> jax.Array:
    """Splits an f32 bias into rows that add up to it, which tensor cores read without rounding."""
    # A hidden word's gradient is zero, whose product with -inf would be NaN in the added dx.
    bias = jnp.where(bias == -jnp.inf, float(jnp.finfo(dtype).min), bias)
    if dtype == "float16":
        return bias.astype(dtype)[None]

    def tail(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(x, jnp.int32) & jnp.int32(-(2**16))
        return jnp.where(jnp.isfinite(x), x - lax.bitcast_convert_type(bits, jnp.float32), 0)

    rest = tail(lax.stop_gradient(bias))
    last = tail(rest)
    return jnp.stack([bias - rest, rest - last, last]).astype(dtype)


def _gathered(x: jax.Array, axis: int) -> jax.Array:
    """Stops Explicit axes from sharding the features, which our call would gather anyway."""
    spec = [None if at == axis else entry for at, entry in enumerate(spec_of(jax.typeof(x)))]
    return _sharded(x, jax.typeof(x).sharding.update(spec=jax.P(*spec)))


def _sharded(x: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
    return jax.sharding.reshard(x, sharding) if sharding.mesh.explicit_axes else x
