"""The device that a call is planned for."""

from dataclasses import dataclass
from typing import Any

import jax

from cubek_jax._arch.device import H100, Device, hopper_device


@dataclass(frozen=True)
class Target:
    """`device` is an H100 wherever there is no Hopper to describe, and `obstacle` then says why."""

    device: Device = H100
    obstacle: str | None = None


def not_hopper(kind: str) -> Target:
    return Target(obstacle=f"the kernels need a Hopper GPU, and this is {kind}")


def target_of(device: Any) -> Target:
    """For a JAX device, which need not be present."""
    if getattr(device, "compute_capability", None) != "9.0":
        return not_hopper(device.device_kind)
    return Target(hopper_device(device.device_kind, device.core_count))


def cuda_target(ctx: Any) -> Target | None:
    """The GPU that a module is being lowered for, or None if it is exported for an unnamed one."""
    module = ctx.module_context
    abstract = ctx.avals_out[0].sharding.mesh.abstract_device
    devices = getattr(module.axis_context, "device_assignment", None)
    if not devices and (backend := module.backend):
        devices = backend.devices()
    for device in devices or ():
        # Under shard_map only the kind of the device is known.
        if device.platform in ("gpu", "cuda") and (
            abstract is None or device.device_kind == abstract.device_kind
        ):
            return target_of(device)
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
