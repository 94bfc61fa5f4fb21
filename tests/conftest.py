import collections
import contextlib
import functools
import gc
import itertools
import os
import random

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
os.environ.pop("CUBEK_JAX_IMPLEMENTATION", None)

import jax
import pytest

import cubek_jax as ck
from cubek_jax import _versions
from cubek_jax._arch import described, device_named
from cubek_jax._cli.main import use_cpu_without_a_driver
from cubek_jax._runtime.execution import interpreter
from cubek_jax._runtime.target import local_gpu

use_cpu_without_a_driver()
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(50_000, 20, 100)

SLOW = {"kernels", "cpu_kernels", "emulator", "interpreter", "compiles", "sampled"}


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail any test that lacks something but a GPU"
    )
    parser.addoption(
        "--full-matrix", action="store_true", help="run every cell of the option matrices"
    )
    parser.addoption("--emulate", action="store_true", help="emulate kernels, and interpret none")
    parser.addoption("--device", default="h100", help="the GPU that kernels are planned for")
    parser.addoption("--quick", action="store_true", help="run a sample of the slower tests' cases")
    parser.addoption(
        "--sixth", type=int, choices=range(6), help="run only this sixth of the slower tests' cases"
    )
    parser.addoption("--sweeps", action="store_true", help="run the long compile sweeps too")
    parser.addoption(
        "--candidates", type=int, default=1, help="how many of each selector's others to emulate"
    )
    parser.addoption(
        "--update-plans", action="store_true", help="rewrite tests/ops/matmul/plans.txt"
    )


def pytest_collection_modifyitems(config, items):
    kept = [x for x in items if config.getoption("--sweeps") or not x.get_closest_marker("sweep")]
    kept = list(sample(kept)) if config.getoption("--quick") else kept
    kept = kept if (number := config.getoption("--sixth")) is None else list(sixth(kept, number))
    config.hook.pytest_deselected(items=[*set(items) - set(kept)])
    items[:] = kept
    gc.freeze()  # Collecting what the imports made, again and again, takes a tenth of the time.


def by_test(items):
    """Each test's cases, with its name and the marks that say why it is slow."""
    groups = collections.defaultdict(list)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()} & (SLOW | {"always"})
        groups[item.nodeid.partition("[")[0], *sorted(marks)].append(item)
    return groups.items()


def sample(items):
    """Of the cases that run or compile kernels, one in sixty."""
    for (_, *marks), cases in by_test(x for x in items if not x.get_closest_marker("slow")):
        is_whole = not marks or "always" in marks
        yield from (x for x in cases if is_whole or random.Random(x.nodeid).random() < 1 / 60)


def sixth(items, number):
    """The six have every case between them, and each has at least one of every test."""
    for (name, *marks), cases in by_test(items):
        shuffled = random.Random(name).sample(cases, len(cases))
        chosen = shuffled[number % len(cases) :: 6] if marks else cases
        yield from (x for x in cases if x in chosen)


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
def requirements(request):
    """Skips a test whose marks this machine cannot meet, and picks where its kernels run."""
    marks = {mark.name for mark in request.node.iter_markers()}
    lacking = pytest.fail if request.config.getoption("--no-skips") else pytest.skip
    if "gpu" in marks and not local_gpu():
        pytest.skip("needs a GPU")
    name = "auto"
    if marks & {"kernels", "gpu"} and local_gpu():
        name = "kernel"
    elif marks & {"kernels", "cpu_kernels"}:
        emulates = request.config.getoption("--emulate") or not _versions.HAS_INTERPRETER
        name = "emulate" if emulates else "interpret"
    if (name == "emulate" or marks & {"compiles", "emulator"}) and missing_compiler():
        lacking(missing_compiler())
    if "interpreter" in marks and not _versions.HAS_INTERPRETER:
        lacking(f"the interpreter needs JAX 0.12, and this is {jax.__version__}")
    # The programs are tiny, so compiling is most of their time. Some faults need an optimised one.
    is_quick = request.config.getoption("--quick") and name != "kernel" and "compiles" not in marks
    jax.config.update("jax_disable_most_optimizations", is_quick)
    with ck.implementation(name, device=request.config.getoption("--device")):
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
