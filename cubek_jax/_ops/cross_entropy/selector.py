"""Picks a cross-entropy's blueprint, which is that of the matmul that makes its logits."""

import functools
from dataclasses import replace

from cubek_jax._arch import Device, cost
from cubek_jax._core import ArrayType, TileMatmulKind, require
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._ops.cross_entropy.problem import CHUNK, VOCABULARY, CrossEntropyProblem
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.tiled import estimates, variants
from cubek_jax._ops.matmul.tiled import selector as matmul

_STRIP = 8


class StatisticsGeometry(variants.VariantGeometry):
    """The logits never leave the registers."""

    name = "linear_cross_entropy"

    def nbytes(self, array: Matrices) -> int:
        return 0 if array is self.out else super().nbytes(array)

    @property
    def copied(self) -> list[Matrices]:
        return [x for x in super().copied if x is not self.out]

    @property
    def out_itemsize(self) -> int:
        return 1  # For the estimate: the exponentials take about as long as storing a byte.

    @property
    def strip(self) -> int:
        """The columns that one pair of each thread's registers lies in."""
        return _STRIP * (1 if self.uses_tma else self.warpgroup_tile[1] // self._warp_columns)

    @property
    def _warp_columns(self) -> int:
        return self.tiling.tile.n * self.tiling.partition.n

    @property
    def reduces(self) -> bool:
        return True

    def buffers(self, depth: int) -> dict[str, ArrayType]:
        return {name: x for name, x in super().buffers(depth).items() if name != "result"}

    def validate(self) -> None:
        super().validate()
        is_taken, stage = self.strip == _STRIP or self.consumers == 1, tuple(self.tiling.stage)
        require(is_taken, "stage", stage, "only in a block of 4 can warps share a row")


def whole_product(problem: CrossEntropyProblem) -> MatmulProblem:
    return problem.logits(problem.sizes[VOCABULARY])


def first_matmul(problem: CrossEntropyProblem) -> MatmulProblem:
    return problem.first_matmul(min(problem.sizes[VOCABULARY], CHUNK))


def is_fused(problem: CrossEntropyProblem, kind: TileMatmulKind | None) -> bool:
    """Whether one kernel serves. If not, matmuls take the vocabulary a chunk at a time."""
    if problem.wrt or kind is TileMatmulKind.REGISTER:
        return False
    product = whole_product(problem)
    return (
        product.numerics.allows_tensor_cores
        and product.signature.output == problem.tokens + VOCABULARY
        and product.layout.out.columns == VOCABULARY
    )


def infer(problem: CrossEntropyProblem, device: Device, hints: MatmulHints) -> MatmulBlueprint:
    if not is_fused(problem, hints.tile_matmul):
        return infer_for_logits(first_matmul(problem), device, hints)
    product = whole_product(problem)
    return variants.infer(
        functools.partial(StatisticsGeometry.of, product, device), product, device, hints
    )


def infer_for_logits(product: MatmulProblem, device: Device, hints: MatmulHints) -> MatmulBlueprint:
    """A blueprint for one chunk, which sums each logit in the order that every other pass does.

    A weight is `exp(z - row_max)`, so the last bits of a large `z` matter. Tensor cores keep one
    order whatever their tiles, if nothing is split. FMAs do not, so they plan for the bare product.
    """
    if hints.tile_matmul is TileMatmulKind.REGISTER or not product.numerics.allows_tensor_cores:
        bare = replace(product, operands=product.operands[:2], signature=product.product)
        return matmul.infer(replace(bare, out_dtype="float32", epilogue=Epilogue()), device, hints)
    best = TileMatmulKind.WGMMA if device.arch.has_wgmma else TileMatmulKind.MMA
    whole = replace(hints, tile_matmul=hints.tile_matmul or best, splits=hints.splits or 1)
    return matmul.infer(product, device, whole)


def validate(problem: CrossEntropyProblem, device: Device, blueprint: MatmulBlueprint) -> None:
    if is_fused(problem, blueprint.tile_matmul):
        StatisticsGeometry.of(whole_product(problem), device, blueprint).validate()
    else:
        matmul.validate(first_matmul(problem), device, blueprint)


def estimate(problem: CrossEntropyProblem, device: Device, blueprint: MatmulBlueprint) -> float:
    if is_fused(problem, blueprint.tile_matmul):
        return estimates.seconds(StatisticsGeometry.of(whole_product(problem), device, blueprint))
    first = first_matmul(problem)  # The others are taken to last as long.
    chunk = matmul.estimate(first, device, blueprint) * (1 + len(problem.wrt))
    chunk += cost.copy_seconds(device, first.operands[1].nbytes) * max(len(problem.wrt), 1)
    return chunk * problem.sizes[VOCABULARY] / first.sizes[VOCABULARY]
