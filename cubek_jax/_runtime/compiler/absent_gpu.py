"""Makes devices that XLA can compile for when no GPU is present."""

import functools
from typing import Any

import jax
from jax.experimental import topologies

from cubek_jax._arch import Device, device_named

# XLA takes its description of a GPU as a text protobuf.
_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "{device.kind}"
gpu_device_info {{
  cuda_compute_capability {{ major: {version[0]} minor: {version[1]} {extension} }}
  core_count: {device.sm_count}  fpus_per_core: 128  clock_rate_ghz: {gigahertz}
  device_memory_size: {device.memory_bytes}  l2_cache_size: {device.l2_bytes}
  memory_bandwidth: {device.peak_memory_bytes_per_second}
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: {arch.sm_threads}
  registers_per_block_limit: {arch.sm_registers}  registers_per_core_limit: {arch.sm_registers}
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {arch.shared_memory_bytes}
  shared_memory_per_core: {arch.sm_shared_memory_bytes}
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}}
"""


class CompilerUnavailableError(RuntimeError):
    """The CUDA compiler is not installed, or JAX could not load it."""


def unavailable(cause: str) -> CompilerUnavailableError:
    return CompilerUnavailableError(
        f"cannot compile for a GPU: {cause}. On Linux, the only system that has the CUDA compiler, "
        f"run `pip install jax-cuda13-plugin=={jax.__version__} nvidia-cuda-nvcc "
        "nvidia-cuda-nvdisasm`, and set JAX_PLATFORMS=cpu if the machine has no GPU."
    )


def target_config(device: Device) -> str:
    version = device.arch.version
    return _TARGET_CONFIG.format(
        device=device,
        arch=device.arch,
        version=version,
        extension="feature_extension: ACCELERATED_FEATURES" if version >= (9, 0) else "",
        gigahertz=device.cycles_per_second / 1e9,
    )


@functools.cache  # Each call makes a new client, and the devices of two clients do not mix.
def devices(name: str, count: int) -> Any:
    jax.devices()  # This loads the plugins.
    try:
        topology = topologies.get_topology_desc(
            platform="cuda",
            target_config=target_config(device_named(name)),
            topology=f"1x1x{count}",
        )
    except (NotImplementedError, RuntimeError) as error:
        raise unavailable("JAX's CUDA plugin is not loaded") from error
    return topology.devices
