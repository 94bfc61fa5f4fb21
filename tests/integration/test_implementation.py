import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest

import cubek_jax as ck
from cubek_jax import _versions
from cubek_jax._runtime.lowering import warn_once
from support import BF16, F32, like

X = like(256, 256)


@pytest.fixture(autouse=True)
def forget_warnings():
    warn_once.cache_clear()


def on_cpu(function, *args):
    cpu = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    return function.lower(*(x.update(sharding=cpu) for x in args)).as_text()


def test_auto_on_a_cpu_is_quietly_xla():
    with warnings.catch_warnings(action="error"):
        text = on_cpu(jax.jit(ck.matmul), X, X)
    assert "dot_general" in text
    assert "custom_call" not in text


def test_kernel_on_a_cpu_says_what_would_work():
    with (
        ck.implementation("kernel"),
        pytest.raises(ck.KernelUnavailableError, match=r"Hopper.*interpret"),
    ):
        on_cpu(jax.jit(ck.matmul), X, X)


@pytest.mark.parametrize(
    "name", ["kernel", pytest.param("interpret", marks=pytest.mark.interpreter)]
)
def test_a_problem_with_no_kernel_raises_while_tracing(name):
    with ck.implementation(name):
        with pytest.raises(ck.KernelUnavailableError, match=r"complex64.*real dtype"):
            jax.eval_shape(ck.matmul, like(4, 4, dtype="complex64"), like(4, 4, dtype=F32))
        with pytest.raises(ck.KernelUnavailableError, match="complex64"):
            jax.eval_shape(ck.sum, like(4, dtype="complex64"))
        with pytest.raises(ck.KernelUnavailableError, match="reshape"):
            jax.eval_shape(ck.sum, like(2**31))


@pytest.mark.compiles
def test_the_choice_is_in_jits_cache_key():
    matmul = jax.jit(ck.matmul)
    assert "callback" not in on_cpu(matmul, X, X)
    with ck.implementation("emulate"):
        assert "callback" in on_cpu(matmul, X, X)
    assert "callback" not in on_cpu(matmul, X, X)


@pytest.mark.compiles
def test_a_gradient_keeps_the_choice_of_its_forward_pass():
    def loss(x):
        with ck.implementation("emulate"):
            return ck.matmul(x, x).sum()

    with ck.implementation("xla"):
        text = on_cpu(jax.jit(jax.grad(loss)), X)
    assert "callback" in text
    assert "dot_general" not in text


def test_an_old_jax_has_no_interpreter(monkeypatch):
    monkeypatch.setattr(_versions, "HAS_INTERPRETER", False)
    with (
        ck.implementation("interpret"),
        pytest.raises(ck.KernelUnavailableError, match=r"JAX 0\.12"),
    ):
        ck.sum(jnp.ones(1234))


def test_an_unknown_name():
    with pytest.raises(
        ValueError, match=r"'auto', 'kernel', 'emulate', 'interpret', 'xla', got 'cuda'"
    ):
        ck.implementation("cuda")


@pytest.mark.parametrize(("value", "expected"), [("xla", '"xla"'), ("fast", "CUBEK_JAX_IMPL")])
def test_the_variable_sets_the_default(value, expected):
    program = "import cubek_jax as ck; print(ck.explain(ck.sum, 1.0).plans[0].reason)"
    environment = os.environ | {"CUBEK_JAX_IMPLEMENTATION": value}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert expected in (done.stderr if done.returncode else done.stdout)
    assert bool(done.returncode) == (value == "fast")


@pytest.mark.compiles
def test_a_fallback_on_a_gpu_warns_once():
    gradient = jax.grad(lambda a, b: ck.matmul(a, b).real.sum(), (0, 1))
    a, b = like(64, 32, dtype="complex64"), like(32, 16, dtype="complex64")
    with pytest.warns(ck.FallbackWarning, match="complex64") as caught:
        report = ck.testing.compile_for(gradient, a, b)
    assert len(caught) == 1
    assert not report.kernels


@pytest.mark.compiles
def test_xla_and_empty_inputs_on_a_gpu_do_not_warn():
    with warnings.catch_warnings(action="error"):
        assert not ck.testing.compile_for(ck.sum, like(0)).kernels
        with ck.implementation("xla"):
            assert not ck.testing.compile_for(ck.matmul, X, X).kernels


def test_an_export_for_cuda_holds_the_kernel():
    with ck.implementation("kernel"):
        exported = jax.export.export(jax.jit(ck.matmul), platforms=["cuda"])(X, X)
    assert "mosaic_gpu" in exported.mlir_module()
    assert exported.out_avals[0].dtype == BF16


@pytest.mark.compiles
def test_equal_layers_build_their_kernel_once(monkeypatch):
    from cubek_jax._backends.sm90.matmul import kernel

    built, real = [], kernel.launch_kernel
    monkeypatch.setattr(kernel, "launch_kernel", lambda *a, **k: built.append(1) or real(*a, **k))

    def layers(x):
        for _ in range(32):
            x = ck.matmul(x, x)
        return x

    assert len(ck.testing.compile_for(layers, X).kernels) == len(built) == 1
