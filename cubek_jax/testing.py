"""Compiles for a GPU that is not there, and reports what the compiler made."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies
from jax.extend.mlir import ir

from cubek_jax import _compat
from cubek_jax._plan.device import device_named
from cubek_jax._primitive import implementation

__all__ = ["CompileReport", "CompilerUnavailableError", "KernelReport", "compile_for"]

_KERNEL_TARGET = "mosaic_gpu_v2"
_MODELS = {
    "h100": dict(kind="NVIDIA H100 80GB HBM3", memory=80 * 10**9, bandwidth=3350 * 10**9),
    "h200": dict(kind="NVIDIA H200", memory=141 * 10**9, bandwidth=4800 * 10**9),
}
# XLA's description of a GPU, as a text protobuf. The figures are from the datasheets.
_TARGET_CONFIG = """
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
_dump_lock = threading.Lock()  # Mosaic is told where to dump through the environment.


class CompilerUnavailableError(RuntimeError):
    """The CUDA compiler is not installed, or JAX could not load it."""


@dataclass(frozen=True, kw_only=True)
class KernelReport:
    """One compiled Mosaic GPU kernel.

    Attributes:
        name: Its name, as a profile shows it.
        registers: The registers that a thread starts with.
        spill_bytes: What a thread writes to local memory for lack of registers.
        shared_memory_bytes: A block's buffers and barriers.
        machine_code: The SASS listing.
        compiler_log: What ptxas printed, warnings included.
    """

    name: str
    registers: int
    spill_bytes: int
    shared_memory_bytes: int
    machine_code: str = field(repr=False)
    compiler_log: str = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class CompileReport:
    """A compiled function.

    Attributes:
        hlo: The optimised HLO, without the kernels' serialised bodies.
        temporary_bytes: The device memory that it needs beyond its arguments and results.
        kernels: One entry for each distinct kernel, sorted by name.
    """

    hlo: str = field(repr=False)
    temporary_bytes: int
    kernels: tuple[KernelReport, ...]


def compile_for(fn: Callable[..., Any], *args: Any, device: str = "h100") -> CompileReport:
    """Compiles `fn` for a GPU. It needs none, and nothing runs.

    It does need Linux and the `compile` extra. On a machine with no GPU, set `JAX_PLATFORMS=cpu`.
    Under `"interpret"` it compiles as under `"kernel"`.

    Args:
        fn: A function of arrays.
        *args: Arrays or `jax.ShapeDtypeStruct`s, or pytrees of them.
        device: `"h100"` or `"h200"`.

    Raises:
        CompilerUnavailableError: If the CUDA compiler is missing.
    """
    return _compile(fn, args, device, compiler_options={})


def _compile(
    fn: Callable[..., Any], args: Any, device: str, compiler_options: dict[str, Any]
) -> CompileReport:
    name = implementation.current().implementation
    sharding = jax.sharding.make_single_device_sharding(
        _absent_gpus(device_named(device).name, 1)[0]
    )

    def on_gpu(x: Any) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(x)
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    with (
        _dumping() as folder,
        _compat.without_compilation_cache(),
        implementation.implementation("kernel" if name == "interpret" else name),
    ):
        # A new function each time, so that no cache of JAX's skips the compiler.
        lowered = jax.jit(lambda *xs: fn(*xs), out_shardings=sharding).lower(
            *jax.tree.map(on_gpu, args)
        )
        _disguise_kernels(lowered.compiler_ir())
        compiled = lowered.compile(compiler_options)
        hlo = re.sub(r'module = "(?:[^"\\]|\\.)*"', "module = ...", compiled.as_text() or "")
        kernels = tuple(map(_read_kernel, sorted(folder.glob("*.ptxas"))))
    if _KERNEL_TARGET in hlo and not kernels:
        raise CompilerUnavailableError("Mosaic compiled a kernel but wrote no report on it")
    memory: Any = compiled.memory_analysis()
    return CompileReport(hlo=hlo, temporary_bytes=memory.temp_size_in_bytes, kernels=kernels)


def _unavailable(cause: str) -> CompilerUnavailableError:
    return CompilerUnavailableError(
        f"cannot compile for a GPU: {cause}. On Linux, the only system that has the CUDA compiler, "
        f"run `pip install jax-cuda13-plugin=={jax.__version__} nvidia-cuda-nvcc "
        "nvidia-cuda-nvdisasm`, and set JAX_PLATFORMS=cpu if the machine has no GPU."
    )


@functools.cache  # Each call makes a new client, and the devices of two clients do not mix.
def _absent_gpus(name: str, count: int) -> Any:
    config = _TARGET_CONFIG.format(**_MODELS[name])
    jax.devices()  # Loads the plugins.
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=config, topology=f"1x1x{count}"
        )
    except (NotImplementedError, RuntimeError) as error:
        raise _unavailable("JAX's CUDA plugin is not loaded") from error
    return topology.devices


@contextlib.contextmanager
def _dumping() -> Iterator[Path]:
    with _dump_lock, tempfile.TemporaryDirectory() as folder:
        settings = {f"MOSAIC_GPU_DUMP_{what}": "1" for what in ("PTXAS", "SASS")}
        settings["MOSAIC_GPU_CUDA_ROOT"] = _cuda_root()
        with mock.patch.dict(os.environ, settings, MOSAIC_GPU_DUMP_TO=folder):
            yield Path(folder)


def _cuda_root() -> str:
    """The folder whose `bin/nvdisasm` Mosaic will run.

    JAX's own choice is "None" when pip has installed any CUDA 13 package but not nvcc.
    """
    usual, on_path = os.environ["MOSAIC_GPU_CUDA_ROOT"], shutil.which("nvdisasm")
    roots = [
        usual,
        os.environ.get("CUDA_ROOT"),
        on_path and Path(on_path).resolve().parents[1],
        "/usr/local/cuda",
        *(Path(folder, "nvidia", "cu13") for folder in sys.path),
    ]
    return next((str(x) for x in roots if x and Path(x, "bin", "nvdisasm").exists()), usual)


def _disguise_kernels(module: Any) -> None:
    """Gives each kernel a new hash. Mosaic dumps nothing for one that it has compiled before."""
    salt = os.urandom(16)

    def disguise(operation: Any) -> Any:
        attributes = operation.attributes
        if (
            "call_target_name" in attributes
            and attributes["call_target_name"].value == _KERNEL_TARGET
        ):
            config = {entry.name: entry.attr for entry in attributes["mhlo.backend_config"]}
            digest = hashlib.sha256(salt + config["kernel_hash"].value_bytes).digest()
            config["kernel_hash"] = ir.StringAttr.get(digest)
            attributes["mhlo.backend_config"] = ir.DictAttr.get(config)
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(disguise)


def _read_kernel(log_path: Path) -> KernelReport:
    log = log_path.read_text()
    listing = next(log_path.parent.glob(f"{log_path.stem}.sass*"), None)
    if listing is None:
        raise _unavailable("nvdisasm is not on PATH, under CUDA_ROOT or among pip's packages")
    return KernelReport(
        name=log_path.stem.rpartition("_")[0],
        registers=_figure(r"Used (\d+) registers", log),
        spill_bytes=_figure(r"(\d+) bytes spill stores", log),
        shared_memory_bytes=_shared_memory(log_path.with_suffix(".mlir-passes.log")),
        machine_code=listing.read_text(),
        compiler_log=log,
    )


def _shared_memory(pass_log: Path) -> int:
    """What the launch asks for, in the first of the many copies of the module in the log."""
    lines = []
    with pass_log.open() as file:
        for line in file:
            lines.append(line)
            if launch := re.search(r"dynamic_shared_memory_size (%\w+)", line):
                return _figure(rf"{launch[1]} = arith.constant (\d+)", "".join(lines))
    raise RuntimeError("the compiler's log does not give the kernel's shared memory")


def _figure(pattern: str, text: str) -> int:
    """Raises when the figure is absent, which must never read as zero."""
    if not (match := re.search(pattern, text)):
        raise RuntimeError(f"the compiler's report has no match for {pattern!r}")
    return int(match[1])
