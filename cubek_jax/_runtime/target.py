"""Finds the GPU that a call is planned for, and whether our kernels can run on it."""

from dataclasses import dataclass
from typing import Any

import jax

from cubek_jax._arch import H100, Device, described
from cubek_jax._compat.lowering import devices_of
from cubek_jax._core import Problem
from cubek_jax._runtime.compiler import toolkit


@dataclass(frozen=True)
class Target:
    """Holds the GPU to plan for (an H100 if there is none), and any reason that no kernel runs."""

    device: Device = H100
    obstacle: str | None = None
    # If this is set, `"auto"` plans every kernel, as it would if all were tuned.
    assumes_tuning: bool = False


@dataclass(frozen=True, kw_only=True)
class KernelPlan[P: Problem, Blueprint]:
    """Holds everything that a kernel is built from."""

    name: str
    problem: P
    blueprint: Blueprint
    device: Device


def without_kernels(kind: str) -> Target:
    need = "the kernels need an NVIDIA GPU from Ampere on, such as an A100, an L4 or a Hopper"
    return Target(obstacle=f"{need}, and this is {kind}")


def target_of(gpu: Any) -> Target:
    """Describes a JAX device, which need not be present on this machine."""
    if not (device := described(gpu)):
        return without_kernels(gpu.device_kind)
    served = served_gpu() if any(x is gpu for x in jax.local_devices()) else None
    if served and served.arch.version != device.arch.version:
        obstacle = f"a process compiles kernels for one architecture, here that of {served}"
        return Target(device, f"{obstacle}; give {device} its own, with CUDA_VISIBLE_DEVICES")
    return Target(device, toolkit.why_miscompiling())


def served_gpu() -> Device | None:
    """Picks the local GPU that kernels run on, as Mosaic serves one architecture per process."""
    gpus = filter(None, map(described, jax.local_devices()))
    return max(gpus, key=lambda gpu: gpu.arch.is_tuned, default=None)


def cuda_target(ctx: Any) -> Target | None:
    """Finds the GPU that a program is lowered for, or None in an export for an unnamed GPU."""
    abstract = ctx.avals_out[0].sharding.mesh.abstract_device
    for gpu in (x for x in devices_of(ctx) if x.platform in ("gpu", "cuda")):
        # Under shard_map only the kind of the device is known.
        if abstract is None or gpu.device_kind == abstract.device_kind:
            return target_of(gpu)
    return None


def local_gpu() -> Any:
    """Returns JAX's first local device if it runs our kernels, and otherwise None."""
    device = jax.local_devices()[0]
    return None if target_of(device).obstacle else device


def require_gpu() -> Device:
    if (target := target_of(jax.local_devices()[0])).obstacle:
        raise RuntimeError(target.obstacle)
    return target.device
