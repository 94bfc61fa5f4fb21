"""The GPUs that can be planned for."""

from typing import Any

from cubek_jax._arch.device import Device
from cubek_jax._arch.sm90 import H100, H200

DEVICES = {device.name: device for device in (H100, H200)}


def device_named(name: str) -> Device:
    if not isinstance(name, str) or name.lower() not in DEVICES:
        raise ValueError(f"device={name!r} is not known; use one of {list(DEVICES)}")
    return DEVICES[name.lower()]


def described(gpu: Any) -> Device | None:
    """A JAX device, by the model in its name or else the first of its architecture, if any."""
    capability = getattr(gpu, "compute_capability", None)
    models = [x for x in DEVICES.values() if x.arch.compute_capability == capability]
    named = [x for x in models if x.name in gpu.device_kind.lower()]
    return (named or models)[0].with_sms(gpu.core_count) if models else None
