"""The devices that XLA compiles for when no GPU is present."""

import functools
from typing import Any

import jax
from jax.experimental import topologies

from cubek_jax._arch import device_named

# XLA's description of a Hopper GPU, as a text protobuf. The figures are from the datasheets.
TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "{kind}"
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: {memory}  memory_bandwidth: {bandwidth}  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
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


def target_config(name: str) -> str:
    device = device_named(name)
    figures = {"memory": device.memory_bytes, "bandwidth": device.peak_memory_bytes_per_second}
    return TARGET_CONFIG.format(kind=device.kind, **figures)


@functools.cache  # Each call makes a new client, and the devices of two clients do not mix.
def devices(name: str, count: int) -> Any:
    jax.devices()  # Loads the plugins.
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=target_config(name), topology=f"1x1x{count}"
        )
    except (NotImplementedError, RuntimeError) as error:
        raise unavailable("JAX's CUDA plugin is not loaded") from error
    return topology.devices
