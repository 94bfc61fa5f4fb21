"""Training steps that end in a cross-entropy, and how to see which routine they take."""

import jax
import jax.numpy as jnp
import pytest

import cubek_jax as ck
from integration.sharding_cases import AUTO, EXPLICIT
from support import (
    like,
)

STEP, APART = ["cross_entropy_step"], ["cross_entropy", "cross_entropy_gradient"]
HEAD = like(4, 2048, 4096), like(4096, 128256), like(4, 2048, dtype="int32")
axis_types = pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])


def plans(function, *args, device=None):
    return [x for x in ck.explain(function, *args, device=device).plans if "cross" in x.op]


def ops(function, *args, **options):
    return [x.op for x in plans(function, *args, **options)]


def training(head, objective, wrt=(0, 1), is_tied=False, **options):
    """`objective` takes each token's loss, logsumexp and label."""

    def loss(x, weight, labels):
        return objective(*head(x, weight.T if is_tied else weight, labels, **options), labels)

    return jax.value_and_grad(loss, wrt)


def mean(loss, lse, labels):
    return loss.mean()


def with_z_loss(loss, lse, labels):
    """Each token's cotangents differ, and depend on its own results."""
    counted = labels >= 0
    return jnp.where(counted, loss * (labels % 3) + 0.05 * lse**2, 0).sum() / counted.sum()
