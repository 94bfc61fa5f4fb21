"""Compiles one Mosaic GPU module to PTX and machine code, in a worker process and with no GPU."""

import atexit
import hashlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from cubek_jax._arch import device_named
from cubek_jax._runtime.compiler import absent_gpu, toolkit

_LAUNCH = "mosaic_gpu_(?:launch_kernel|build_kernel_spec)"
_PARTS = re.compile(
    r"(?P<ptx>.*?)^(?P<log>ptxas .*?)(?P<machine_code>^\t\.(?:target|headerflags).*?)?"
    r"^(?P<host>; ModuleID.*)",
    re.DOTALL | re.MULTILINE,
)


class Compiled(NamedTuple):
    ptx: str
    log: str  # ptxas printed this.
    machine_code: str  # It is empty unless `disassembled` made it.
    host: str  # This LLVM IR builds the TMA descriptors and launches the kernel.

    @property
    def name(self) -> str:
        return self.log.partition("entry function '")[2].partition("_mosaic_gpu_kernel")[0]

    @property
    def registers(self) -> int:
        """Returns the number of registers that each thread starts with."""
        return _figure(r"Used (\d+) registers", self.log)

    @property
    def shared_memory_bytes(self) -> int:
        """Reads the launch's shared memory size, which follows its grid, cluster and block."""
        return _figure(rf"call \w+ @{_LAUNCH}\(ptr [^,]*(?:, i32 [^,]*){{9}}, i32 (\d+)", self.host)

    @property
    def spill_bytes(self) -> int:
        return _figure(r"(\d+) bytes spill stores", self.log)

    @property
    def obeys_setmaxnreg(self) -> bool:
        return not re.search("setmaxnreg.*ignored", self.log)


def _figure(pattern: str, text: str) -> int:
    """Reads a number from the compiler's output. A missing one raises, and never reads as zero."""
    if not (match := re.search(pattern, text)):
        raise RuntimeError(f"the compiler's report has no match for {pattern!r}")
    return int(match[1])


class _Worker:
    def __init__(self, device: str) -> None:
        kept = {k: v for k, v in os.environ.items() if not k.startswith("MOSAIC_GPU_DUMP")}
        own = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=kept | own | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        atexit.register(self._stop)
        if not self.ask(absent_gpu.target_config(device_named(device)))[0]:
            self._stop()
            raise absent_gpu.unavailable("JAX's CUDA plugin is not installed")

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Any) -> tuple[bool, str]:
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            return False, f"the compiler crashed, with exit code {self._process.wait()}"
        except BaseException:  # After a Ctrl-C, the next request would get this one's answer.
            self._stop()
            raise

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()


_workers: dict[str, _Worker] = {}  # Each compute capability needs a process of its own.
_lock = threading.RLock()


def require_compiler(device: str) -> _Worker:
    with _lock:
        capability = _capability(device)
        if capability not in _workers or not _workers[capability].is_alive:
            _workers[capability] = _Worker(device)
        return _workers[capability]


def _capability(device: str) -> str:
    return device_named(device).arch.compute_capability


def fingerprint(module: Any, device: str) -> str:
    """Hashes a module without source locations, so that it is compiled once for all its callers."""
    text = module.operation.get_asm(enable_debug_info=False, print_generic_op_form=True)
    # Mosaic numbers the modules of a process in this attribute, to name their dumps.
    return _key(re.sub(r'mosaic_gpu\.dump_basename = "[^"]*"', "", text).encode(), device)


def _key(module: bytes, device: str) -> str:
    compilers = [path.stat().st_size for path in toolkit.programs("ptxas")]
    return hashlib.sha256(
        f"{jax.lib.__version__} {compilers} {_capability(device)}".encode() + module
    ).hexdigest()


def compile_module(key: str, device: str, serialise: Callable[[], dict[str, Any]]) -> Compiled:
    """Compiles the module with fingerprint `key`. `serialise` gives its call's attributes."""
    return _cached(f"{key}.ptx", lambda: _printed(device, serialise(), {}))


def disassembled(attributes: dict[str, Any], device: str) -> Compiled:
    if not (found := toolkit.programs("nvdisasm")):
        require_compiler(device)
        raise absent_gpu.unavailable(
            "nvdisasm is not on PATH, under CUDA_ROOT or among pip's packages"
        )
    settings = {"MOSAIC_GPU_DUMP_SASS_CTRL": "1", "MOSAIC_GPU_CUDA_ROOT": str(found[0].parents[1])}
    key = _key(attributes["module"], device)
    compiled = _cached(f"{key}.sass", lambda: _printed(device, attributes, settings))
    if not compiled.machine_code:
        raise absent_gpu.unavailable(f"{found[0]} printed no machine code")
    return compiled


def _cached(name: str, printed: Callable[[], str]) -> Compiled:
    """Keeps the compiler's output in JAX's persistent compilation cache, if it is on and local."""
    folder = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
    if not folder or "://" in folder:
        return _parts(printed())
    path = Path(folder, "cubek_jax", name)
    if not path.exists():
        text = printed()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(text)
        os.replace(file.name, path)  # Other processes may be reading the folder.
    return _parts(path.read_text())


def call_attributes(call: Any) -> dict[str, Any]:
    """Reads the attributes of a kernel's custom call, as values that a worker can be sent."""
    config = {entry.name: entry.attr for entry in call.attributes["mhlo.backend_config"]}
    return {name: getattr(x, "value_bytes", None) or x.value for name, x in config.items()}


def _printed(device: str, attributes: dict[str, Any], settings: dict[str, str]) -> str:
    dumps = {f"MOSAIC_GPU_DUMP_{what}": "1" for what in ("PTX", "PTXAS", "HOST_LLVM")}
    with _lock:
        succeeded, text = require_compiler(device).ask((attributes, dumps | settings))
    if succeeded:
        target = f"sm_{_capability(device).replace('.', '')}"
        if not re.search(f"Compiling entry function .* for '{target}[af]?'", text):
            raise RuntimeError(f"ptxas did not assemble a kernel of the {device} for {target}")
        return text
    if re.search("find.*(ptxas|libdevice)|(ptxas|libdevice).*not found", text):
        raise absent_gpu.unavailable("ptxas or libdevice is missing")
    raise jax.errors.JaxRuntimeError(f"a kernel does not compile for the {device}: {text}")


def _parts(printed: str) -> Compiled:
    if not (parts := _PARTS.fullmatch(printed)):
        raise RuntimeError("Mosaic compiled a kernel, but did not print its PTX and its launch")
    return Compiled(**parts.groupdict(""))
