"""Compiles a function for a GPU, or emulates its kernels, on a machine that has none."""

import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from cubek_jax._arch import Device, device_named
from cubek_jax._compat.lowering import without_compilation_cache
from cubek_jax._runtime import implementation
from cubek_jax._runtime.compiler import absent_gpu, ptx
from cubek_jax._runtime.compiler.absent_gpu import CompilerUnavailableError
from cubek_jax._runtime.compiler.one_architecture import KERNEL_TARGET
from cubek_jax._runtime.execution.executors import Emulate
from cubek_jax._runtime.hlo.alignment import find

__all__ = ["CompileReport", "CompilerUnavailableError", "KernelReport", "compile_for", "emulate"]

# XLA knows this call and compiles nothing for it, so it can stand in for the kernels.
_STAND_IN_TARGET = "cu_lu_pivots_to_permutation"


@dataclass(frozen=True, kw_only=True)
class KernelReport:
    """Describes one compiled Mosaic GPU kernel.

    Attributes:
        name: Its name, as a profile shows it.
        registers: How many registers a thread starts with.
        spill_bytes: The bytes that a thread writes to local memory for lack of registers.
        shared_memory_bytes: The shared memory of one thread block.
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
    """Describes a function that `compile_for` has compiled.

    Attributes:
        hlo: The optimised HLO, without the kernels' serialised bodies.
        temporary_bytes: The device memory that it needs beyond its arguments and results.
        kernels: A `KernelReport` for each distinct kernel, sorted by name.
    """

    hlo: str = field(repr=False)
    temporary_bytes: int
    kernels: tuple[KernelReport, ...]


def compile_for(fn: Callable[..., Any], *args: Any, device: str | None = None) -> CompileReport:
    """Compiles `fn` for a GPU without running it, and returns a `CompileReport`.

    It needs Linux and the `compile` extra. On a machine with no GPU, set `JAX_PLATFORMS=cpu`.
    Under `"emulate"` or `"interpret"` it compiles as under `"kernel"`.

    Args:
        fn: A function of arrays.
        *args: Arrays or `jax.ShapeDtypeStruct`s, or pytrees of them.
        device: A GPU's name, such as `"a100"`. The default is that of `ck.implementation`, which
            is `"h100"` unless set.

    Raises:
        CompilerUnavailableError: If the CUDA compiler is missing.
    """
    return _compile(fn, args, device, compiler_options={})


def emulate(
    fn: Callable[..., Any],
    *args: Any,
    device: str | None = None,
    seed: int = 0,
    max_instructions: int | None = None,
) -> Any:
    """Returns `fn(*args)`, with every Mosaic GPU kernel in it compiled, and its PTX run on the CPU.

    The kernels may be your own. Calls inside that ask for `"auto"` or `"kernel"` are emulated too.
    Like `compile_for`, it needs the `compile` extra.

    Args:
        fn: A function of arrays.
        *args: Its arguments.
        device: As in `compile_for`. A kernel that asks JAX about its GPU is told of this one.
        seed: With 0, blocks start in order and a warpgroup's warps run in step. Any other seed
            shuffles the blocks and lets the warps drift apart, which takes longer.
        max_instructions: A warpgroup that runs more instructions, or only polls for a hundredth as
            many, is reported as hung. The default is two million, plus one for each eight bytes of
            the kernel's arrays.

    Raises:
        jax.errors.JaxRuntimeError: If a kernel breaks a rule of the GPU. The message names the
            kernel, the instruction, the thread and the rule.
        CompilerUnavailableError: If the CUDA compiler is missing.
    """
    _require_count("seed", seed, least=0)
    if max_instructions is not None:
        _require_count("max_instructions", max_instructions, least=1)
    from cubek_jax._runtime.execution import emulation

    gpu = _device(device)
    emulator = Emulate(seed=int(seed), max_instructions=max_instructions and int(max_instructions))
    emulator.require(gpu)
    emulation.PATCHES.hold()  # A `jit` around this call lowers the kernels after it has returned.
    with implementation.emulated(gpu, emulator), emulation.plain_faults():
        return jax.block_until_ready(fn(*args))


def _device(name: str | None) -> Device:
    return implementation.current().device if name is None else device_named(name)


def _require_count(name: str, value: object, *, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer from {least} up, got {value!r}")


def _compile(
    fn: Callable[..., Any], args: Any, device: str | None, compiler_options: dict[str, Any]
) -> CompileReport:
    executor, gpu = implementation.current().executor, _device(device).name
    sharding = jax.sharding.make_single_device_sharding(absent_gpu.devices(gpu, 1)[0])

    def on_gpu(x: Any) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(x)
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    name = "kernel" if executor.runs_on_host else executor.name
    with without_compilation_cache(), implementation.implementation(name, device=gpu):
        # The lambda is new each time, so that JAX does not cache the module that is changed here.
        lowered = jax.jit(lambda *xs: fn(*xs), out_shardings=sharding).lower(
            *jax.tree.map(on_gpu, args)
        )
        calls = _set_kernels_aside(lowered.compiler_ir())
        compiled = lowered.compile(compiler_options)
    hlo = re.sub(r'module = "(?:[^"\\]|\\.)*"', "module = ...", compiled.as_text() or "")
    hlo = re.sub(f"{_STAND_IN_TARGET}(?=.*kernel_hash)", KERNEL_TARGET, hlo)
    kernels = [_report(call, gpu) for digest, call in calls.items() if digest in hlo]
    if KERNEL_TARGET in hlo and not kernels:
        raise RuntimeError("XLA made a kernel while compiling, and there is no report on it")
    memory: Any = compiled.memory_analysis()
    return CompileReport(
        hlo=hlo,
        temporary_bytes=memory.temp_size_in_bytes,
        kernels=tuple(sorted(kernels, key=lambda kernel: kernel.name)),
    )


def _set_kernels_aside(module: Any) -> dict[str, dict[str, Any]]:
    """Replaces the kernels with stand-ins, and returns each one's attributes by its hash.

    Kernels are compiled in a worker, where the output can be read. None may be compiled here: the
    first would fix this process's architecture, for a real GPU's kernels too.
    """
    calls = {}
    for call in find(module, stablehlo.CustomCallOp):
        if call.call_target_name.value == KERNEL_TARGET:
            config = {entry.name: entry.attr for entry in call.attributes["mhlo.backend_config"]}
            digest = config["kernel_hash"].value_bytes.hex()
            calls[digest] = ptx.call_attributes(call)
            with module.context:
                config["kernel_hash"] = ir.StringAttr.get(digest)
                call.attributes["call_target_name"] = ir.StringAttr.get(_STAND_IN_TARGET)
                call.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)
    return calls


def _report(call: dict[str, Any], device: str) -> KernelReport:
    compiled = ptx.disassembled(call, device)
    return KernelReport(
        name=compiled.name,
        registers=compiled.registers,
        spill_bytes=compiled.spill_bytes,
        shared_memory_bytes=compiled.shared_memory_bytes,
        machine_code=compiled.machine_code,
        compiler_log=compiled.log,
    )
