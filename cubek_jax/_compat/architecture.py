"""Tells Mosaic which GPU a kernel is for. It would ask the default device, or assume a Hopper."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._compat import private
from cubek_jax._compat.patches import Patch, Patches
from cubek_jax._core import holding

_version: contextvars.ContextVar[Any] = contextvars.ContextVar("architecture", default=None)


@contextlib.contextmanager
def building_for(version: tuple[int, ...]) -> Iterator[None]:
    """Builds the kernels that are traced and lowered in this block for that compute capability."""
    with holding(_version, version), _patches.applied():
        yield


def version() -> tuple[int, ...]:
    """Returns the compute capability that the kernel being traced is built for."""
    return utils._infer_arch()


@Patches
def _patches() -> list[Patch]:
    inferred = private("jax.experimental.mosaic.gpu.utils:_infer_arch")
    patches: list[Patch] = [(vars(utils), "_infer_arch", lambda: _version.get() or inferred())]
    # Before 0.12 Mosaic can multiply along an axis, but Pallas has no rule that asks it to.
    if jax.__version_info__ < (0, 12):
        pallas = private("jax._src.pallas.mosaic_gpu.lowering")
        semantics = plgpu.LoweringSemantics.Lane, pallas.gpu_core.PrimitiveSemantics.Warpgroup
        rule = functools.partial(pallas._reduce_lowering_rule, "prod")
        patches += [
            (pallas.mosaic_lowering_rules[semantics], lax.reduce_prod_p, rule),
            (pallas._resource_estimators, lax.reduce_prod_p, pallas._reduce_resource_estimator),
        ]
    return patches
