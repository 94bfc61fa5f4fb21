"""This module holds the public function `ck.gated_linear`."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from cubek_jax._compat.tracing import resolve_precision
from cubek_jax._core import BlueprintStrategy, Signature, TileMatmulKind, letters
from cubek_jax._ops.gated_linear.primitive import gated_linear_p
from cubek_jax._ops.matmul import numerics
from cubek_jax._ops.matmul.api import checked_activation, matmul, promoted
from cubek_jax._runtime.define import OPERATIONS, call
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, conform, result_of, spec_of
from cubek_jax._runtime.frontend.dispatch import jitted


@jitted
def gated_linear(
    x: ArrayLike,
    gate_weight: ArrayLike,
    up_weight: ArrayLike,
    *,
    activation: Literal["relu", "gelu", "silu"] | None = "silu",
    precision: lax.PrecisionLike = None,
    out_sharding: Any = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `activation(x @ gate_weight) * (x @ up_weight)`, as in SwiGLU, in one kernel.

    The result is `[..., out_features]`, in the operands' promoted dtype, and is rounded once. The
    two products are stored only if the call is differentiated.

    Args:
        x: `[..., in_features]`.
        gate_weight: `[in_features, out_features]`.
        up_weight: `[in_features, out_features]`.
        activation: `"silu"`, `"gelu"` or `"relu"`, as in `jax.nn`, or None.
        precision: As in `matmul`. Exact f32 takes a kernel for each product.
        out_sharding: The result's sharding, on a mesh with Explicit axes.
        strategy: As in `matmul`. The tiling is that of one product, and there are no splits.
    """
    activate = checked_activation("gated_linear", activation)
    x, gate, up = promoted("gated_linear", x=x, gate_weight=gate_weight, up_weight=up_weight)
    if gate.shape != up.shape:
        raise ValueError(
            f"gated_linear: up_weight must have the shape of gate_weight, {gate.shape}, "
            f"got {up.shape}"
        )
    options: dict[str, Any] = {"precision": precision, "out_sharding": out_sharding}
    result, name = result_of(jnp.matmul, x, gate, **options), x.dtype.name
    strategy = OPERATIONS[gated_linear_p].checked_strategy(strategy)
    kind = getattr(strategy.blueprint or strategy.hints, "tile_matmul", None)
    units = numerics.choose(name, name, name, resolve_precision(precision), terms=1)
    if kind is TileMatmulKind.REGISTER or not units.allows_tensor_cores:
        options |= {"preferred_element_type": accumulator_dtype(x.dtype), "strategy": strategy}
        return (activate(matmul(x, gate, **options)) * matmul(x, up, **options)).astype(x.dtype)
    rows = letters(x.ndim - 1, avoid="kn")
    (out,) = call(
        gated_linear_p,
        x,
        gate,
        up,
        signature=Signature((rows + "k", "kn", "kn"), rows + "n"),
        out_dtype=x.dtype,
        exchanged=x.dtype,
        strategy=strategy,
        precision=resolve_precision(precision),
        activation=activation,
        result_spec=spec_of(result),
    )
    return conform(out, result, out_sharding)
