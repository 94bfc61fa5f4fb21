import re

import pytest

import attention_block
import cubek_jax as ck
import demo
from support import assert_healthy


@pytest.mark.kernels
def test_the_block_agrees_with_plain_jax():
    assert attention_block.compare(*demo.random_batch(2, 24, 64))


@pytest.mark.kernels
def test_the_comparison_can_fail(monkeypatch):
    monkeypatch.setattr(attention_block, "our_block", lambda weights, x: x)
    assert not attention_block.compare(*demo.random_batch(2, 24, 64))


@pytest.mark.compiles
@pytest.mark.slow
def test_the_block_compiles_at_gpt2s_size():
    step = attention_block.training_step(attention_block.our_block)
    report = ck.testing.compile_for(step, *demo.random_batch(8, 1024, 768))
    assert_healthy(report)
    assert not re.search(r" dot\(|cublas| pad\(", report.hlo)
    matmuls = [kernel for kernel in report.kernels if kernel.name == "cubek_matmul"]
    assert len(matmuls) >= 6
    for kernel in matmuls:
        assert all(name in kernel.machine_code for name in ("HGMMA", "UTMALDG", "USETMAXREG"))
