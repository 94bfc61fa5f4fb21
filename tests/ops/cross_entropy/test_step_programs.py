"""Which programs get a loss and its gradients in three matmuls."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._rewrite.absorb.calls import Site
from cubek_jax._rewrite.absorb.fusion import Fusion
from cubek_jax._runtime.target import Target
from ops.cross_entropy.steps import (
    APART,
    HEAD,
    STEP,
    mean,
    ops,
    plans,
    training,
    with_z_loss,
)
from ops.cross_entropy.test_values import RECOMPUTE, ours
from support import (
    F32,
    MMA,
    forced_matmul,
)


def head_loss(x, weight, labels):
    return with_z_loss(*ours(x, weight, labels), labels)


def accumulated(x, weight, labels):
    def add(total, batch):
        return total + jax.grad(head_loss, 1)(batch[0], weight, batch[1]), None

    return lax.scan(add, jnp.zeros_like(weight), (x, labels))[0]


def with_cotangents_given(x, weight, labels):
    losses, pullback = jax.vjp(lambda *xs: ck.linear_cross_entropy(*xs, labels), x, weight)
    return losses, pullback(labels.astype(F32))


def clipped_ratio(loss, lse, labels):
    """Reinforcement learning's objective, with a number for each sequence."""
    ratio, advantage = jnp.exp(labels / 7 - loss), labels[:, :1] - 3.0
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage).mean()


JOINED = {
    "mean": training(ours, mean),
    "masked mean": training(ours, lambda loss, _, labels: loss.mean(where=labels > 0)),
    "weighted": training(ours, lambda loss, _, labels: jnp.average(loss, weights=labels)),
    "loss scale": training(ours, lambda loss, _, labels: loss.mean() * 2.0 ** labels[0, 0]),
    "mean of sequences": training(ours, lambda loss, _, y: (loss.sum(1) / (y > 0).sum(1)).mean()),
    "our mean": training(ours, lambda loss, *_: ck.mean(loss)),
    "z-loss": training(ours, with_z_loss),
    "logsumexp alone": training(ours, lambda _, lse, labels: (lse**2).mean()),
    "focal": training(ours, lambda loss, *_: ((1 - jnp.exp(-loss)) ** 2.5 * loss).mean()),
    "clipped ratio": training(ours, clipped_ratio),
    "frozen head": training(ours, mean, wrt=0),
    "tied": lambda x, weight, labels: training(ours, mean, is_tied=True)(x, weight.T, labels),
    "forced": training(ours, mean, strategy=forced_matmul(128)),
    "vjp": with_cotangents_given,
    "nested jits": jax.value_and_grad(jax.jit(lambda *xs: 2 * jax.jit(head_loss)(*xs)), (0, 1)),
    "accumulated in a scan": accumulated,
    "per example": jax.vmap(lambda *xs: jax.grad(head_loss)(*xs), (0, None, 0)),
    "vmap inside": jax.grad(lambda *xs: jax.vmap(head_loss, (0, None, 0))(*xs).sum(), (0, 1)),
}


@pytest.mark.parametrize("device", ["h100", "a100"])
@pytest.mark.parametrize("name", JOINED)
def test_these_take_three_matmuls(name, device):
    assert ops(JOINED[name], *HEAD, device=device) == STEP


def test_an_inlined_jit_keeps_its_scopes():
    @jax.jit
    def loss(*arrays):
        with jax.named_scope("my_head"):
            return head_loss(*arrays)

    with ck.implementation("kernel"):
        jaxpr = Fusion(Site(Target(H100), 1))(jax.make_jaxpr(jax.grad(loss))(*HEAD))
    (step,) = (x for x in jaxpr.eqns if x.primitive.name == "cubek_cross_entropy_step")
    assert "my_head" in str(step.source_info.name_stack)


def test_an_unchanged_model_takes_three_matmuls():
    def loss(x, weight, labels):
        z = (x @ weight).astype(F32)
        lse = jax.nn.logsumexp(z, -1, keepdims=True)
        return (1e-4 * lse**2 - jnp.take_along_axis(z - lse, labels[..., None], -1)).mean()

    assert ops(jax.grad(ck.with_kernels(loss), (0, 1)), *HEAD, device="h100") == STEP


def test_remat_adds_only_its_own_forward_pass():
    step = jax.value_and_grad(jax.checkpoint(head_loss), (0, 1))
    assert ops(step, *HEAD, device="h100") == ["cross_entropy", *STEP]


def scanned(x, weight, labels):
    return lax.map(lambda batch: head_loss(batch[0], weight, batch[1]), (x, labels)).sum()


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (training(ours, mean, strategy=RECOMPUTE), "a hint"),
        (training(ours, lambda loss, *_: jnp.log(loss.mean())), "other tokens"),
        (training(ours, lambda loss, *_: jax.nn.softplus(loss.sum(1)).sum()), "other tokens"),
        (training(ours, lambda loss, *_: (loss * loss[:, ::-1]).sum()), "other tokens"),
        (training(ours, lambda loss, *_: (loss * loss.T.reshape(4, -1)).sum()), "other tokens"),
        (training(ours, mean, strategy=forced_matmul(192, (2, 1, 4))), "its strategy"),
        (jax.grad(scanned, (0, 1)), "not beside it"),
    ],
)
def test_explain_says_why_these_take_four(step, reason):
    *_, forward, gradient = plans(step, *HEAD, device="h100")
    assert [forward.op, gradient.op] == APART
    assert re.search(f"computes the logits again, as .*{reason}", gradient.reason)


def test_the_hint_keeps_the_others_and_the_tuning_key():
    def plan(**hints):
        strategy = ck.Inferred(ck.CrossEntropyHints(recompute=True, **hints))
        return plans(training(ours, mean, strategy=strategy), *HEAD, device="h100")[0]

    assert plan().reason == "inferred"
    assert plan(tile_matmul=MMA).blueprint.tile_matmul is MMA
    with pytest.raises(ck.InvalidBlueprintError, match="recompute='yes'"):
        ck.CrossEntropyHints(recompute="yes")
