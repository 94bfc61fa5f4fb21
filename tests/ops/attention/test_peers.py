"""The calls that `bench` makes to other attention kernels."""

import jax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from cubek_jax._cli.cases import attention as cases


@pytest.mark.parametrize("shape", [x for x in cases.TIMED if x.window or x.is_causal])
def test_cudnn_is_told_that_later_keys_are_hidden(shape, monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda x: x == "9.0")
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    assert "MaskType.CAUSAL" in str(jax.make_jaxpr(shape.through_jax("cudnn"))(*shape.inputs))
