"""`"emulate"` and `testing.emulate` under JAX's transforms, and what they say when they cannot."""

import contextlib
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import cubek_jax as ck
from cubek_jax._emulator.kernel import Kernel
from cubek_jax._runtime.compiler import ptx
from support import F32, assert_close, in_float64, like, normal, wide

pytestmark = pytest.mark.compiles


@pytest.fixture
def launches(monkeypatch):
    """The name and the settings of each kernel that the emulator runs."""
    seen, run = [], Kernel.run

    def watched(self, *arguments, **options):
        seen.append((self.name, arguments[-1]))
        return run(self, *arguments, **options)

    monkeypatch.setattr(Kernel, "run", watched)
    return seen


def total(function):
    return lambda x: jnp.sum(function(x) ** 2)


def twice(function, x):
    return jax.lax.scan(lambda y, _: (function(y), None), x, length=2)[0]


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "vmap": jax.vmap,
    "grad": lambda f: jax.grad(total(f)),
    "remat": lambda f: jax.jit(jax.grad(total(jax.checkpoint(f)))),
    "scan": lambda f: jax.grad(total(functools.partial(twice, f))),
}


@pytest.mark.parametrize("way", ["implementation", "emulate outside", "emulate inside"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_a_transform(name, way, launches):
    transform, x = TRANSFORMS[name], normal(8, 40, dtype=F32)
    if way == "implementation":
        with ck.implementation("emulate"):
            got = transform(ck.softmax)(x)
    elif way == "emulate outside":
        got = ck.testing.emulate(transform(ck.softmax), x)
    else:
        got = transform(functools.partial(ck.testing.emulate, ck.softmax))(x)
    assert_close(got, in_float64(transform(jax.nn.softmax), x), roundings=4)
    assert {kernel for kernel, _ in launches} >= {"cubek_softmax"}
    assert any("derivative" in kernel for kernel, _ in launches) == (
        name in ("grad", "remat", "scan")
    )


@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
def test_each_shard_runs_its_kernels(way, launches):
    """The split sum takes two kernels on each device, and under Auto axes both call back."""
    kind = AxisType.Auto if way == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((4,), "x", (kind,), devices=jax.devices("cpu"))
    split = ck.Forced(ck.ReduceBlueprint(routine="plane", loads=1, splits=2))
    function, x = functools.partial(ck.sum, axis=1, strategy=split), normal(16, 512, dtype=F32)
    with jax.set_mesh(mesh):
        if way == "shard_map":
            function = jax.shard_map(function, in_specs=P("x"), out_specs=P("x"))
        got = ck.testing.emulate(jax.jit(function), jax.device_put(x, P("x")), seed=3)
    assert_close(got, wide(x).sum(1))
    assert [settings.seed for _, settings in launches] == [3] * 8


def test_emulate_overrides_what_would_fall_back_and_leaves_xla_alone(launches):
    def under(name, x):
        with ck.implementation(name):
            return ck.softmax(x)

    x = normal(8, 40, dtype=F32)
    for name, count in ("xla", 0), ("auto", 1), ("kernel", 2):
        ck.testing.emulate(under, name, x)
        assert len(launches) == count
    ck.softmax(x).block_until_ready()
    assert len(launches) == 2


def test_it_never_falls_back():
    with ck.implementation("emulate"), pytest.raises(ck.KernelUnavailableError, match="complex64"):
        ck.sum(np.ones(8, np.complex64))


def test_the_device_is_part_of_the_cache_key():
    traces = []
    function = jax.jit(lambda x: traces.append(ck.explain(ck.sum, x).device))
    for device in "h100", "h200", "h200":
        with ck.implementation("emulate", device=device):
            function.trace(like(8))
    assert traces == ["h100", "h200"]


@pytest.mark.parametrize(
    "options", [{"device": "a10"}, {"seed": -1}, {"seed": 0.5}, {"max_instructions": 0}], ids=str
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ck.testing.emulate(ck.sum, np.ones(8), **options)


def test_a_compiler_that_has_died_is_started_again():
    ptx.require_compiler("h100")._stop()
    assert ck.testing.emulate(ck.sum, np.ones(7, np.float16)) == 7


def test_kernels_are_kept_in_the_compilation_cache(tmp_path):
    with contextlib.ExitStack() as stack:
        stack.callback(
            jax.config.update, "jax_compilation_cache_dir", jax.config.jax_compilation_cache_dir
        )
        jax.config.update("jax_compilation_cache_dir", str(tmp_path))
        assert ck.testing.emulate(ck.sum, np.ones(9, np.float16)) == 9
        (stored,) = tmp_path.glob("cubek_jax/*.ptx")
        code = ptx.compile_module(stored.stem, "h100", lambda: pytest.fail("it compiles again"))
    assert code.name == "cubek_sum"


def test_without_the_compiler_it_says_what_to_install(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['jax_plugins'] = None")
    source = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
import cubek_jax as ck, numpy as np, pytest
with ck.implementation("emulate"), pytest.raises(ck.KernelUnavailableError, match="pip install jax-cuda13-plugin"):
    ck.sum(np.ones(8, "float32"))
with pytest.raises(ck.testing.CompilerUnavailableError):
    ck.testing.emulate(lambda: None)
"""  # noqa: E501
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
