"""The default kernels of real models' MLPs do not spill, which `compiled` checks."""

import functools

import jax
import pytest

import cubek_jax as ck
from support import compiled, like, only_plan, with_gradients

pytestmark = pytest.mark.compiles
each_shape = pytest.mark.parametrize(
    ("tokens", "width", "hidden"),
    [(8192, 768, 3072), (512, 768, 3072), (8192, 2880, 2880), (512, 4096, 14336)],
)


@each_shape
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_a_gated_mlp_does_not_spill_either_way(tokens, width, hidden, activation):
    def mlp(x, gate, up, down):
        return ck.matmul(ck.gated_linear(x, gate, up, activation=activation), down)

    x, up = like(tokens, width), like(width, hidden)
    compiled(functools.partial(ck.gated_linear, activation=activation), x, up, up)
    report = compiled(with_gradients(mlp), x, up, up, like(hidden, width), x)
    assert "cubek_matmul_gate_gradient" in {kernel.name for kernel in report.kernels}


@each_shape
def test_a_fused_activation_does_not_spill(tokens, width, hidden):
    def gated_by_hand(x, gate, up):
        return jax.nn.silu(ck.matmul(x, gate)) * up

    x, weight = like(tokens, width), like(width, hidden)
    arrays = x, weight, like(tokens, hidden)
    assert len(only_plan(gated_by_hand, *arrays, device="h100").problem.operands) == 3
    compiled(gated_by_hand, *arrays)
    compiled(lambda *xs: jax.nn.silu(ck.matmul(*xs)), x, weight)


@pytest.mark.parametrize("width", [768, 1152, 4096])
def test_a_projection_from_256_features_does_not_spill(width):
    (kernel,) = compiled(ck.matmul, like(8192, 256), like(256, width)).kernels
    assert kernel.spill_bytes == 0
