import collections
import contextlib
import functools
import gc
import itertools
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
os.environ.pop("CUBEK_JAX_IMPLEMENTATION", None)

import jax
import pytest

import cubek_jax as ck
import turns
from cubek_jax import _versions
from cubek_jax._arch import described, device_named
from cubek_jax._cli.main import use_cpu_without_a_driver
from cubek_jax._runtime.execution import executors, interpreter
from cubek_jax._runtime.target import local_gpu

use_cpu_without_a_driver()
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(50_000, 20, 100)

# A test with one of these marks takes seconds, so `--quick` and `--share` run some of its cases.
COSTLY = {"kernels", "emulator", "interpreter", "compiles", "sampled", "slow"}


def pytest_addoption(parser):
    for flag, meaning in {
        "--quick": "run one in sixty of the costly cases, chosen by the commit or by TURN",
        "--share": "run the cases that CI runs on this JAX, chosen by the commit or by TURN",
        "--interpret": "run the value tests in JAX's interpreter, and not in the emulator",
        "--no-skips": "fail any test that lacks something other than a GPU",
        "--full-matrix": "run every cell of the option matrices",
        "--update-plans": "rewrite tests/ops/matmul/plans.txt",
    }.items():
        parser.addoption(flag, action="store_true", help=meaning)
    parser.addoption("--device", default="h100", help="the GPU that kernels are planned for")
    parser.addoption(
        "--candidates",
        type=int,
        default=1,
        help="how many of the blueprints that each selector did not choose to emulate",
    )


def pytest_configure(config):
    try:
        config.turn = turns.current()
    except ValueError as error:
        raise pytest.UsageError(error) from None


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--quick") or config.getoption("--share"):
        terminalreporter.line(f"Set TURN={config.turn} to run the same cases again.")


def pytest_collection_modifyitems(config, items):
    kept = set(items)
    if config.getoption("--quick"):
        kept &= quick_sample(items, config.turn)
    if config.getoption("--share"):
        kept &= share_of_this_jax(items, config.turn)
    config.hook.pytest_deselected(items=[x for x in items if x not in kept])
    items[:] = [x for x in items if x in kept]
    gc.freeze()  # Collecting what the imports made, again and again, takes a tenth of the time.


def marks_of(item):
    return {mark.name for mark in item.iter_markers()}


def quick_sample(items, turn):
    cheap = {x for x in items if "always" in marks_of(x) or not marks_of(x) & COSTLY}
    others = [x for x in items if x not in cheap and "slow" not in marks_of(x)]
    return cheap | set(turns.sample(others, turn))


def share_of_this_jax(items, turn):
    """Both versions run the cheap tests, and they divide the turn's share of the costly ones."""
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0], *sorted(marks_of(item) & COSTLY)].append(item)
    kept = set()
    for (name, *marks), cases in tests.items():
        newer, older = turns.share(name, cases, turn) if marks else (cases, cases)
        if "interpreter" in marks:
            newer, older = newer + older, []
        kept.update(newer if jax.__version_info__ >= (0, 12) else older)
    return kept


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On another GPU, a test that asks for wgmma does not apply."""
    try:
        return (yield)
    except ck.InvalidBlueprintError as error:
        device = described(local_gpu()) or device_named(item.config.getoption("--device"))
        if not device.arch.has_wgmma and "needs compute capability 9.0" in str(error):
            pytest.skip(str(error))
        raise


@functools.cache
def missing_compiler():
    try:
        ck.testing.compile_for(lambda x: ck.sum(x), jax.ShapeDtypeStruct((8,), "float32"))
    except ck.testing.CompilerUnavailableError as error:
        return str(error)
    return None


_finished = itertools.count(1)


@pytest.fixture(autouse=True)
def forget_compiled_code():
    """Each executable that a cache keeps holds memory maps, and Linux allows a process 65,530."""
    yield
    if next(_finished) % 100 == 0:
        interpreter.callback.cache_clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def forget_patched_kernels(request):
    """A process traces each kernel once, so a test that patches its source must not share it."""
    forget = executors.traced_once.clear_cache if "monkeypatch" in request.fixturenames else int
    forget()
    yield
    forget()


@pytest.fixture(autouse=True)
def requirements(request):
    """Skips a test whose marks this machine cannot meet, and picks where its kernels run."""
    marks, option = marks_of(request.node), request.config.getoption
    lacking = pytest.fail if option("--no-skips") else pytest.skip
    if "gpu" in marks and not local_gpu():
        pytest.skip("needs a GPU")
    if marks & {"kernels", "gpu"} and local_gpu() and not option("--interpret"):
        name = "kernel"
    elif marks & {"kernels", "emulator"}:
        name = "interpret" if option("--interpret") else "emulate"
    else:
        name = "interpret" if "interpreter" in marks else "auto"
    if (name == "emulate" or marks & {"compiles", "emulator"}) and missing_compiler():
        lacking(missing_compiler())
    if name == "interpret" and not _versions.HAS_INTERPRETER:
        lacking(f"the interpreter needs JAX 0.12, and this is {jax.__version__}")
    # The programs are tiny, so compiling is most of their time. Some faults need an optimised one.
    is_quick = option("--quick") and name != "kernel" and "compiles" not in marks
    jax.config.update("jax_disable_most_optimizations", is_quick)
    with ck.implementation(name, device=option("--device")):
        yield


@pytest.fixture(
    params=[
        pytest.param("kernel", marks=pytest.mark.kernels),
        pytest.param("xla", marks=pytest.mark.sampled),
    ]
)
def either_way(request, requirements):
    """Runs a test on the kernels, and again on the plain definitions."""
    with ck.implementation("xla") if request.param == "xla" else contextlib.nullcontext():
        yield
