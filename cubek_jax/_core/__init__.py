"""This package defines problems, signatures, strategies and plans. It imports no JAX."""

from cubek_jax._core.arithmetic import MAX_EXTENT, ceil_div, round_up, up_to
from cubek_jax._core.context import holding
from cubek_jax._core.dtypes import FLOATS, FP8, HALVES, INTEGERS, ITEMSIZE, why_unsupported
from cubek_jax._core.problem import ArrayType, DifferentiableProblem, MaskedProblem, Plan, Problem
from cubek_jax._core.ranking import Choice, ranked
from cubek_jax._core.signature import Signature, View, extent, fold_axes, letters
from cubek_jax._core.slices import Slice
from cubek_jax._core.strategy import (
    AutotuneLevel,
    BlueprintStrategy,
    Forced,
    Hints,
    Inferred,
    Inherited,
    inherited,
)
from cubek_jax._core.tiling import TileMatmulKind, TileSize, TilingScheme, find_instruction_size
from cubek_jax._core.validation import Checked, counts, is_legal, require, require_one_of
