"""Hopper kernels for JAX, as primitives that compose with jit, vmap and grad."""

from cubek_jax import masks, testing
from cubek_jax._explain import explain
from cubek_jax._ops.matmul.api import dot_general, linear, matmul
from cubek_jax._ops.matmul.api_einsum import einsum
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.reduce.api import max, mean, sum
from cubek_jax._ops.reduce.blueprint import ReduceBlueprint, ReduceHints
from cubek_jax._ops.scale_and_mask.api import scale_and_mask
from cubek_jax._ops.scale_and_mask.blueprint import ScaleAndMaskBlueprint, ScaleAndMaskHints
from cubek_jax._plan.strategy import BlueprintStrategy, Forced, Inferred
from cubek_jax._plan.tiling import (
    TileMatmulKind,
    TileSize,
    TilingArgs,
    TilingScheme,
    find_instruction_size,
)
from cubek_jax._primitive.implementation import implementation
from cubek_jax.errors import FallbackWarning, InvalidBlueprintError, KernelUnavailableError

__version__ = "0.1.0"

__all__ = [
    "BlueprintStrategy",
    "FallbackWarning",
    "Forced",
    "Inferred",
    "InvalidBlueprintError",
    "KernelUnavailableError",
    "MatmulBlueprint",
    "MatmulHints",
    "ReduceBlueprint",
    "ReduceHints",
    "ScaleAndMaskBlueprint",
    "ScaleAndMaskHints",
    "TileMatmulKind",
    "TileSize",
    "TilingArgs",
    "TilingScheme",
    "dot_general",
    "einsum",
    "explain",
    "find_instruction_size",
    "implementation",
    "linear",
    "masks",
    "matmul",
    "max",
    "mean",
    "scale_and_mask",
    "sum",
    "testing",
]
