"""The GPUs that can be planned for."""

import re
from dataclasses import replace
from typing import Any

from cubek_jax._arch.device import Device
from cubek_jax._arch.sm80 import A100, L4, RTX3090, RTX4090
from cubek_jax._arch.sm90 import H100, H200
from cubek_jax._arch.sm100 import B200, RTX5090

DEVICES = {x.name: x for x in (A100, RTX3090, RTX4090, L4, H100, H200, B200, RTX5090)}


def device_named(name: str) -> Device:
    if not isinstance(name, str) or name.lower() not in DEVICES:
        raise ValueError(f"device={name!r} is not known; use one of {list(DEVICES)}")
    return DEVICES[name.lower()]


def described(gpu: Any) -> Device | None:
    """A JAX device, with the limits that it reports and the rates of the model most like it.

    None for one that is older than Ampere, or another maker's.
    """
    capability = str(getattr(gpu, "compute_capability", ""))
    if not re.fullmatch(r"\d+\.\d+", capability):
        return None
    version = tuple(map(int, capability.split(".")))
    older = [x.arch for x in DEVICES.values() if x.arch.version <= version]
    if not older:
        return None
    models = [x for x in DEVICES.values() if x.arch is older[-1]]
    words = re.findall(r"[a-z0-9]+", gpu.device_kind.lower().replace("rtx ", "rtx"))
    if older[-1].has_wgmma:  # Tuning files know every Hopper by one of two names.
        model = next((x for x in models if x.name in gpu.device_kind.lower()), models[0])
    elif not (model := next((x for x in models if x.name in words), None)):  # type: ignore[assignment]
        name = "_".join(x for x in words if x not in ("nvidia", "geforce"))
        model = replace(
            models[0],
            name=name or "gpu",
        )
    limit = getattr(gpu, "shared_memory_per_block_optin", 0) or model.arch.shared_memory_bytes
    arch = replace(model.arch, compute_capability=capability, shared_memory_bytes=limit)
    return replace(model, arch=arch, kind=gpu.device_kind).with_sms(gpu.core_count)
