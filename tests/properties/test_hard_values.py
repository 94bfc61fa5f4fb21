"""Every operation and derivative on inputs that are hard, against plain JAX in float64.

Each result may err twice as far as plain JAX does at the same precision, and by one rounding more.
"""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._ops.cross_entropy import reference, selector
from properties import plain
from properties.subjects import CHUNK, SUBJECTS, Draw
from support import BF16, F16, F32, wide

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Inputs overflow on purpose.

DTYPES = {"bf16": (BF16, None), "f16": (F16, None), "f32": (F32, None), "exact": (F32, "highest")}
CASES = [
    (name, dtype)
    for name, subject in SUBJECTS.items()
    for dtype in DTYPES
    if subject.takes_precision or dtype != "exact"
]
NO_KERNEL = ("ragged_dot", "exact"), ("mixture_of_experts", "exact")
EXPOSED = [
    f"attention, {name}"
    for name in ("capped", "a bent score", "sinks", "lengths and the logsumexp")
]
# Draws of each kind of input. Plain JAX's error in a few numbers may be small by luck, so for such
# a result it gets more.
DRAWS, MORE_DRAWS, FEW = 2, 12, 128


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    for module in reference, selector:
        monkeypatch.setattr(module, "CHUNK", CHUNK)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def with_derivatives(function):
    """`(arguments, tangents, cotangents) -> results`, each under its name."""

    def run(arguments, tangents, cotangents):
        def moved(floats):
            return jax.tree.leaves(function(*(floats.get(n, x) for n, x in enumerate(arguments))))

        floats = {n: x for n, x in enumerate(arguments) if is_float(x)}
        results, pullback = jax.vjp(moved, floats)
        groups = {
            "result": dict(enumerate(moved(floats))),
            "differentiated result": dict(enumerate(results)),
            "gradient": pullback(cotangents)[0],
            "tangent": dict(enumerate(jax.jvp(moved, [floats], [tangents])[1])),
        }
        return {f"{name} {n}": x for name, group in groups.items() for n, x in group.items()}

    return jax.jit(run)


def errors(got, usual, want):
    """Ours and plain JAX's, and one rounding. A result that overflows does not count."""
    info, counts = jnp.finfo(got.dtype), np.isfinite(wide(usual)) & np.isfinite(want)
    worst = (np.nan_to_num(abs(wide(x) - want), nan=np.inf) for x in (got, usual))
    # XLA flushes subnormal f32 numbers to zero.
    least = max(float(info.smallest_subnormal), float(np.finfo(F32).tiny))
    largest = abs(want).max(where=np.isfinite(want), initial=0)
    counts &= largest < float(info.max) * 0.99
    return [*(x.max(where=counts, initial=0) for x in worst), largest * float(info.eps) / 2 + least]


def shares_of_the_bound(name, dtype, seed=0):
    """By the kind of input and the result."""
    subject, (dtype, precision) = SUBJECTS[name], DTYPES[dtype]
    options = {"precision": precision} if precision else {}
    ours, theirs = (functools.partial(f, **options) for f in subject[:2])
    run_ours, run_theirs = map(with_derivatives, (ours, theirs))
    draw, found = Draw(dtype, np.random.default_rng([zlib.crc32(name.encode()), seed])), {}
    for number in range(MORE_DRAWS):
        for kind, arguments in subject.inputs(draw).items():
            # A tangent is of the size of its argument's spread, as an optimiser's step would be.
            tangents = {
                n: draw(*x.shape, times=wide(x).std() / 4 or 1, dtype=x.dtype)
                for n, x in enumerate(arguments)
                if is_float(x)
            }
            types = jax.tree.leaves(jax.eval_shape(theirs, *arguments))
            given = arguments, tangents, [draw(*x.shape, dtype=x.dtype) for x in types]
            usual = run_theirs(*given)
            got = (
                run_ours(*given)
                if number < DRAWS
                else {k: x for k, x in usual.items() if x.size < FEW}
            )
            with jax.enable_x64(True):
                widened = jax.tree.map(lambda x: wide(x) if is_float(x) else x, given)
                want = jax.tree.map(np.asarray, run_theirs(*widened))
            for result, x in got.items():
                assert x.dtype == usual[result].dtype
                error, *allowed = errors(x, usual[result], want[result])
                own = [error if number < DRAWS else 0, *allowed]
                found[kind, result] = np.maximum(found.get((kind, result), 0), own)
        if not any(x.size < FEW for x in usual.values()) and number + 1 == DRAWS:
            break
    return {key: error / (2 * usual + one) for key, (error, usual, one) in found.items() if error}


def limit(name, dtype):
    """The exceptions that the manual lists. In each, a row's mean term comes from its output."""
    if name.startswith("attention") and dtype == "exact":
        # No coarser rounding hides the last bits, and an offset or the logsumexp may expose more.
        return 8 if name in EXPOSED else 2
    return 1


def assert_within_the_bound(name, dtype):
    shares = shares_of_the_bound(name, dtype).items()
    assert not {key: f"{x:.3g}" for key, x in shares if not x <= limit(name, dtype)}


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_xla(name, dtype, monkeypatch):
    monkeypatch.setattr(plain, "ADDS_IN_ORDER", False)  # Both sides use this CPU's matmul.
    with ck.implementation("xla"):
        assert_within_the_bound(name, dtype)


def gpu_for(name, dtype):
    """The GPUs alternate, so that each operation and each dtype meets both tensor cores."""
    return ("h100", "a100")[(list(SUBJECTS).index(name) + list(DTYPES).index(dtype)) % 2]


@pytest.mark.emulator
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "device"), [(*x, gpu_for(*x)) for x in CASES if x not in NO_KERNEL]
)
def test_kernels(name, dtype, device):
    with ck.implementation("emulate", device=device):
        assert_within_the_bound(name, dtype)
