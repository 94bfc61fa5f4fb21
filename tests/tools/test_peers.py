"""The benchmark's peers compute what we do, as far as a CPU can show."""

from dataclasses import replace

import jax
import pytest

import cubek_jax as ck
from cubek_jax._cli.cases import attention as cases
from cubek_jax._cli.cases.attention.shapes import AttentionShape
from cubek_jax._cli.cases.case import CUDNN, MOSAIC, OURS, XLA
from cubek_jax._cli.cases.models import language_model
from cubek_jax._cli.timed import agreement, timing

_ROUNDING = 0.05


def difference(case, peer):
    """Ours is our plain definition, which other tests hold the kernels to."""
    inputs, adapter = jax.jit(lambda: timing._input_set(case, 0))(), case.adapters.get(peer)
    with ck.implementation("xla"):
        ours = jax.jit(case.contenders[OURS][0])(*inputs)
    theirs = jax.jit(case.contenders[peer][0])
    if adapter:
        results = adapter.results(ck.testing.emulate(theirs, *adapter.inputs(*inputs)))
    else:
        results = theirs(*inputs)
    return agreement.difference(agreement.sample(results), agreement.sample(ours))


@pytest.mark.compiles
@pytest.mark.slow
def test_jaxs_attention_kernel_gets_real_numbers_and_a_scale():
    for case in cases.of_shapes([AttentionShape(1, 256, 1, 64)]):
        assert difference(case, MOSAIC) < _ROUNDING


def shrunk(model):
    sizes = {"length": 32, "width": 32, "dim": 8, "hidden": 16, "vocabulary": 32}
    windows = (model.windows[0] and 3, None)
    experts = {"experts": min(model.experts, 4), "chosen_experts": 4}  # No rounding can reroute.
    return replace(model, layers=2, windows=windows, **sizes, **experts)


def small_cases():
    shapes = [
        AttentionShape(2, 32, 2, 8, has_bias=True),
        AttentionShape(2, 32, 2, 8, window=(7, 0)),
        AttentionShape(2, 32, 2, 8, is_causal=True, documents=3),
        cache := AttentionShape(2, 1, 4, 8, keys=64, key_heads=2),
    ]
    yield from cases.of_shapes(shapes)
    for each in cases.FEATURES_TIMED:
        shape = cache if each.is_paged else AttentionShape(2, 32, 2, 8)
        yield from cases.of_shapes(cases.having(shape, each.feature))
    for name, model in language_model.TRAINED.items():
        yield language_model.whole_step(name, shrunk(model))


@pytest.mark.sampled
@pytest.mark.parametrize("case", list(small_cases()), ids=lambda case: case.name)
def test_jaxs_attention_gets_arguments_that_mean_the_same(case, monkeypatch):
    """XLA stands in for cuDNN, behind the same arguments."""
    usual = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn,
        "dot_product_attention",
        lambda *xs, **kw: usual(*xs, **kw | {"implementation": XLA}),
    )
    for peer in {XLA, CUDNN} & case.contenders.keys():
        assert (difference(case, peer) < _ROUNDING) == (peer not in case.unlike), peer


def test_a_steps_flops_count_only_the_visible_logits():
    whole = shrunk(language_model.Model(layers=2))
    packed = replace(whole, documents=2, windows=(3, None))  # The documents have 8 and 24 tokens.
    hidden = 2 * sum(range(33)) - (3 * 32 - 2 * 3) - (sum(range(9)) + sum(range(25)))
    assert whole.training_flops - packed.training_flops == 14 * whole.heads * whole.dim * hidden
