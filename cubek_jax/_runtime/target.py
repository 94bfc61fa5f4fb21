"""The device that a call is planned for, and what its kernel is built from."""

from dataclasses import dataclass
from typing import Any

import jax

from cubek_jax._arch import H100, Device, described
from cubek_jax._compat.lowering import devices_of
from cubek_jax._core import Problem


@dataclass(frozen=True)
class Target:
    """`device` is an H100 wherever there is no Hopper to describe, and `obstacle` then says why."""

    device: Device = H100
    obstacle: str | None = None


@dataclass(frozen=True, kw_only=True)
class KernelPlan[P: Problem, Blueprint]:
    """All that a kernel is built from."""

    name: str
    problem: P
    blueprint: Blueprint
    device: Device


def not_hopper(kind: str) -> Target:
    return Target(obstacle=f"the kernels need a Hopper GPU, and this is {kind}")


def target_of(gpu: Any) -> Target:
    """For a JAX device, which need not be present."""
    return Target(device) if (device := described(gpu)) else not_hopper(gpu.device_kind)


def cuda_target(ctx: Any) -> Target | None:
    """The GPU that a module is being lowered for, or None if it is exported for an unnamed one."""
    abstract = ctx.avals_out[0].sharding.mesh.abstract_device
    for gpu in (x for x in devices_of(ctx) if x.platform in ("gpu", "cuda")):
        # Under shard_map only the kind of the device is known.
        if abstract is None or gpu.device_kind == abstract.device_kind:
            return target_of(gpu)
    return None


def local_hopper() -> Any:
    """JAX's default device if it is a Hopper GPU, else None."""
    device = jax.local_devices()[0]
    return None if target_of(device).obstacle else device


def require_hopper() -> str:
    """The kind of the local Hopper GPU."""
    if gpu := local_hopper():
        return gpu.device_kind
    raise RuntimeError(f"this needs an H100 or H200, and JAX sees {jax.devices()[0].device_kind}")
