"""This backend uses no tensor cores: each thread multiplies a small tile with FMAs."""

from cubek_jax._backends.fma import candidates
from cubek_jax._backends.fma.direct import DirectMatmul
from cubek_jax._backends.fma.limits import DIRECT_DEPTH
from cubek_jax._backends.fma.staged import StagedMatmul
from cubek_jax._ops.backends import Backend
from cubek_jax._ops.matmul.tiled.geometry import Geometry


def _matmul(geometry: Geometry) -> DirectMatmul | StagedMatmul:
    is_direct = geometry.blueprint.pipeline_depth == DIRECT_DEPTH
    return DirectMatmul(geometry) if is_direct else StagedMatmul(geometry)


BACKEND = Backend(_matmul, candidates)
