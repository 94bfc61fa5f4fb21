"""Passes boolean arrays to kernels with no copy. XLA stores them as bytes, just like int8.

Pallas must trace such an operand as int8, and StableHLO cannot say that the cast is free. But a
kernel gets only pointers, so its call may as well take the array from before the cast.
"""

from typing import Any

from jax.extend.mlir.dialects import stablehlo

from cubek_jax._kernels.common import fences
from cubek_jax._runtime.hlo.alignment import find, role_of


def pass_uncopied(module: Any) -> None:
    for fence in find(module, stablehlo.OptimizationBarrierOp):
        if role_of(fence) == fences.OPERAND and fence.results[0].type.element_type.width == 1:
            for cast in [use.owner for use in fence.results[0].uses]:
                is_cast = isinstance(cast, stablehlo.ConvertOp)
                users = [use.owner for use in cast.result.uses] if is_cast else []
                if users and all(isinstance(x, stablehlo.CustomCallOp) for x in users):
                    cast.result.replace_all_uses_with(fence.results[0])
                    cast.erase()
