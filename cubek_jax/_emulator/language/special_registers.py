"""This module gives the values of the special registers, such as `%tid.x`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubek_jax._emulator.machine import Warpgroup, unravel
from cubek_jax._emulator.settings import WARP

type _Reading = Callable[[Warpgroup], Any]

_VECTORS: dict[str, _Reading] = {
    "tid": lambda group: unravel(group.threads, group.grid.launch.block),
    "ntid": lambda group: group.grid.launch.block,
    "ctaid": lambda group: group.block.index,
    "nctaid": lambda group: group.grid.launch.grid,
    "clusterid": lambda group: unravel(group.block.cluster.number, group.grid.clusters),
    "nclusterid": lambda group: group.grid.clusters,
    "cluster_ctaid": lambda group: unravel(group.block.rank, group.grid.launch.cluster),
    "cluster_nctaid": lambda group: group.grid.launch.cluster,
}


def _component(vector: _Reading, axis: int, group: Warpgroup) -> Any:
    return vector(group)[axis]


SPECIAL_REGISTERS: dict[str, _Reading] = {
    "%laneid": lambda group: group.threads % WARP,
    "%warpid": lambda group: group.threads // WARP,
    "%lanemask_lt": lambda group: (np.uint32(1) << group.threads % WARP) - 1,
    "%cluster_ctarank": lambda group: group.block.rank,
    "%cluster_nctarank": lambda group: math.prod(group.grid.launch.cluster),
    "%dynamic_smem_size": lambda group: group.grid.launch.shared_memory_bytes,
} | {
    f"%{name}.{letter}": functools.partial(_component, vector, axis)
    for name, vector in _VECTORS.items()
    for axis, letter in enumerate("xyz")
}
