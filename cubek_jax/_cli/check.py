"""`cubek-jax check`: each case's result and gradients, against float64."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import cubek_jax as ck
from cubek_jax import _compat
from cubek_jax._cli import check_accuracy, output
from cubek_jax._cli.check_cases import CheckCase, check_cases
from cubek_jax._cli.isolation import CallFailedError, Worker
from cubek_jax._primitive.target import local_hopper

_REPEATS = 20

type Cases = Callable[[], Sequence[CheckCase]]


def main(*, only: str, timeout: float, cases: Cases = check_cases) -> int:
    console = output.console()
    # Only the worker touches the GPU, so that killing it frees the device.
    with Worker() as worker:
        try:
            implementation, place = worker.call(_where_kernels_run)
        except CallFailedError as error:
            return output.refuse(f"No kernel can run here: {error.detail}")
        chosen = {
            number: case
            for number, case in enumerate(cases())
            if only in case.name and (implementation == "kernel" or not case.needs_gpu)
        }
        if not chosen:
            return output.refuse(f"No case that runs {place} has {only!r} in its name.")
        console.print(f"Checking {len(chosen)} cases against float64 {place}.")
        console.print("Errors are shares of the tolerance: above 1 fails.")
        failed = []
        for number, case in chosen.items():
            try:
                errors = worker.call(_errors, cases, number, implementation, timeout=timeout)
                passed = all(error <= 1 for error in errors)
                passes = zip(("forward", "backward"), errors, strict=False)
                detail = ", ".join(f"{name} {error:.2f}" for name, error in passes)
            except CallFailedError as error:
                passed, detail = False, str(error)
            line = f"{'ok' if passed else 'FAILED':6} {case.name:68} {detail}"
            console.print(line, style=None if passed else "red", soft_wrap=True)
            failed += [] if passed else [case.name]
    console.print(f"{len(chosen) - len(failed)} passed, {len(failed)} failed")
    for name in failed:
        console.print(f"failed: {name}", style="red")
    return int(bool(failed))


def _where_kernels_run() -> tuple[str, str]:
    if gpu := local_hopper():
        return "kernel", f"on the GPU ({gpu.device_kind}, JAX {jax.__version__})"
    _compat.require_interpreter()
    return "interpret", f"in the interpreter, as there is no Hopper GPU (JAX {jax.__version__})"


def _errors(cases: Cases, number: int, implementation: str) -> list[float]:
    """The worst error of the result, and of any gradients, as shares of the tolerance."""
    case = cases()[number]
    with ck.implementation(implementation):
        arrays = check_accuracy.draw_arrays(case, np.random.default_rng(number))
        run = forward_and_backward(case.ours, case.has_gradients)
        ours = jax.device_get(run(*arrays))
        if implementation == "kernel":
            require_same_bits(functools.partial(run, *jax.device_put(arrays)))
    with jax.enable_x64(True):
        wide = [x if x.dtype == bool else x.astype(np.float64) for x in arrays]
        truth = jax.device_get(forward_and_backward(case.reference, case.has_gradients)(*wide))
    plain = None
    if case.rounds_on_the_way:
        plain = jax.device_get(forward_and_backward(case.reference, case.has_gradients)(*arrays))
    return check_accuracy.worst_errors(case, arrays, ours, truth, plain)


def require_same_bits(run: Callable[[], Sequence[jax.Array]]) -> None:
    """A race that the values hide shows as a result that changes from run to run."""
    first = run()
    for number in range(2, _REPEATS + 1):
        if not all(map(_has_same_bits, run(), first)):
            raise RuntimeError(f"run {number} gave other bits than the first")


@jax.jit
def _has_same_bits(a: jax.Array, b: jax.Array) -> jax.Array:
    bits = f"uint{8 * a.dtype.itemsize}"
    return jnp.array_equal(a.view(bits), b.view(bits))


def forward_and_backward(
    function: Callable[..., jax.Array], has_gradients: bool
) -> Callable[..., list[jax.Array]]:
    @jax.jit
    def run(cotangent: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
        if not has_gradients:
            return [function(*inputs)]
        result, pullback = jax.vjp(function, *inputs)
        gradients = zip(pullback(cotangent), inputs, strict=True)
        return [result, *(gradient for gradient, x in gradients if x.dtype != jnp.bool_)]

    return run
