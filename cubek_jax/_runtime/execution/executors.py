"""An executor runs a call, and there is one for each name that `ck.implementation` takes.

Each imports its machinery when it is first used, so that one that breaks spoils no other.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
from jax.interpreters import mlir

from cubek_jax import _versions
from cubek_jax._arch import Capabilities, Device
from cubek_jax._compat.callbacks import CallbackRelay, call_back
from cubek_jax._runtime.compiler import one_architecture
from cubek_jax._runtime.execution.settings import default_settings
from cubek_jax._runtime.target import KernelPlan, Target
from cubek_jax.errors import KernelUnavailableError

type Kernel = Callable[..., Any]  # It takes a `KernelPlan` and the operands.


@dataclass(frozen=True)
class Executor:
    """Runs the kernel on the GPU. The other executors say how they differ from that."""

    name: ClassVar[str] = "kernel"
    falls_back: ClassVar[bool] = False  # If so, plain XLA runs a call that no kernel can.
    heeds_xla_times: ClassVar[bool] = False  # If so, XLA runs a call that it won in a tuning.
    runs_on_host: ClassVar[bool] = False  # If so, kernels run in a callback on any platform.
    why_no_kernel: str | None = None  # An executor that never runs a kernel gives its reason here.

    def require(self, device: Device) -> None:
        """Raises `KernelUnavailableError` if this machine cannot run the executor."""

    def target(self, found: Target | None, planned: Device) -> Target:
        """Picks the GPU to plan for. `found` is None in an export for an unnamed GPU."""
        return found or Target(planned)

    def limited(self, device: Device) -> Device:
        """Returns the device without the features that this executor lacks."""
        return device

    def for_shards(self, module: Any = None) -> "Executor":
        """Returns the shards' executor. It never falls back, as XLA's partial results may differ.

        `module` is the whole program's context, if XLA will ask for the shards while it compiles.
        """
        return _AutoShard() if self.heeds_xla_times else Executor()

    def lower(self, ctx: Any, values: Any, kernel: Kernel, plan: KernelPlan[Any, Any]) -> Any:
        from cubek_jax._compat import shortcuts

        if not self.runs_on_host:
            one_architecture.guard(plan.device)
        with shortcuts.taken():  # It also makes the first import of Pallas cheaper.
            from cubek_jax._compat.architecture import building_for

            with default_settings(), building_for(plan.device.arch.version):
                return emit(ctx, values, functools.partial(traced_once, kernel, plan))


class _AutoShard(Executor):
    heeds_xla_times = True  # A tuning compares XLA's values with the kernel's on the shard itself.


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def traced_once(kernel: Kernel, plan: KernelPlan[Any, Any], *operands: jax.Array) -> Any:
    """Lets programs share a kernel. Over Auto axes, each call is a program of its own."""
    return kernel(plan, *operands)


class Auto(Executor):
    name, falls_back, heeds_xla_times = "auto", True, True

    def target(self, found: Target | None, planned: Device) -> Target:
        unknown = 'the GPU is not known; "kernel" builds for `device=` without one'
        return found or Target(obstacle=unknown)


@dataclass(frozen=True)
class Xla(Auto):
    name = "xla"
    why_no_kernel: str = 'the implementation is "xla"'


@dataclass(frozen=True)
class _OnHost(Executor):
    runs_on_host = True
    relay: CallbackRelay | None = None

    def target(self, found: Target | None, planned: Device) -> Target:
        return Target(planned)

    def for_shards(self, module: Any = None) -> Executor:
        return replace(self, relay=module and CallbackRelay(module))


class Interpret(_OnHost):
    name = "interpret"

    def require(self, device: Device) -> None:
        if not _versions.HAS_INTERPRETER:
            raise KernelUnavailableError(
                f'"interpret" needs JAX 0.12 or later, and this is {jax.__version__}. '
                'Run `pip install -U jax`, or use "emulate", "auto" or "xla".'
            )

    def limited(self, device: Device) -> Device:
        return replace(device, can=Capabilities._make(False for _ in Capabilities._fields))

    def lower(self, ctx: Any, values: Any, kernel: Kernel, plan: KernelPlan[Any, Any]) -> Any:
        from cubek_jax._runtime.execution import interpreter

        # A callback hides the interpreter's ordered effects, which remat and vmap would refuse.
        return call_back(ctx, values, interpreter.callback(kernel, plan), self.relay)


@dataclass(frozen=True)
class Emulate(_OnHost):
    name = "emulate"
    seed: int = 0
    max_instructions: int | None = None

    def require(self, device: Device) -> None:
        from cubek_jax._runtime.execution import emulation

        emulation.require_emulator(device)

    def emulating(
        self, device: Device, *, is_strict: bool
    ) -> contextlib.AbstractContextManager[None]:
        from cubek_jax._runtime.execution import emulation

        settings = {"seed": self.seed, "max_instructions": self.max_instructions}
        return emulation.emulating(device, self.relay, is_strict=is_strict, **settings)

    def lower(self, ctx: Any, values: Any, kernel: Kernel, plan: KernelPlan[Any, Any]) -> Any:
        with self.emulating(plan.device, is_strict=True):
            return super().lower(ctx, values, kernel, plan)


EXECUTORS = {each.name: each for each in (Auto(), Executor(), Emulate(), Interpret(), Xla())}


def emit(ctx: Any, values: Any, function: Callable[..., Any]) -> Any:
    """Lowers `function(*values)`, which gives one array or a list of them."""
    return mlir.lower_fun(lambda *xs: jax.tree.leaves(function(*xs)))(ctx, *values)
