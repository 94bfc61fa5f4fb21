import dataclasses
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax.masks import Causal, Mask, Window
from support import F32, assert_healthy, like, only_plan


@dataclasses.dataclass(frozen=True)
class Hide(Mask):
    rule: Callable

    def should_mask(self, row, col):
        return self.rule(row, col)


# Between them, these use every operation that may run inside a kernel.
RULES = {
    "not": lambda r, c: ~(r >= c) & jnp.logical_not(c == 5) | (~r == -3),
    "blocks": lambda r, c: r // 4 != (c - 6) // 4,
    "stride": lambda r, c: (c - r) % 3 > 0,
    "distance": lambda r, c: (jnp.abs(r - c) <= 2) ^ ((r - c) ** 2 > 50),
    "select": lambda r, c: jnp.where(r < 3, c > 2, jnp.clip(-c * 2, -9, -4) < -6),
    "bits": lambda r, c: ((r >> 1) & 1 | (c << 1) & 2) == jax.lax.shift_right_logical(c, 2),
    "counting": lambda r, c: ((r > 2).astype(int) + (c > 4) - 1).astype(bool) == (r < 7),
    "shape": lambda r, c: c > r + (c.shape[1] - c.shape[0]),
    "unsigned": lambda r, c: r - c > jnp.uint32(2),
    "nothing": lambda r, c: False,
    "everything": lambda r, c: jnp.ones_like(r, bool),
}


def visible(mask, *shape):
    return np.asarray(ck.scale_and_mask(jnp.ones(shape), 1.0, mask, fill=0)) == 1


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("shape", [(2, 9, 16), (8, 7, 5), (1, 6), (3, 4, 1), (140, 8)])
def test_causal_is_top_left(shape):
    assert (visible(Causal(), *shape) == np.tri(*shape[-2:], dtype=bool)).all()


@pytest.mark.usefixtures("either_way")
def test_windows_and_operators_act_on_what_is_visible():
    offset = np.arange(12) - np.arange(9)[:, None]
    causal, window = offset <= 0, (offset >= -2) & (offset <= 1)
    for mask, expected in [
        (Window(2, 1), window),
        (Window(sys.maxsize, 0), causal),
        (Causal() & Window(2, 1), causal & window),
        (Causal() | Window(2, 1), causal | window),
        (~Window(2, 1), ~window),
        (~Hide(RULES["nothing"]), np.zeros_like(causal)),
    ]:
        np.testing.assert_array_equal(visible(mask, 9, 12), expected, err_msg=str(mask))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("name", RULES)
def test_a_users_mask_runs_inside_the_kernel(name):
    mask = Hide(RULES[name])
    assert (
        len(only_plan(lambda x: ck.scale_and_mask(x, 1.0, mask), like(9, 12)).problem.operands) == 2
    )
    hidden = RULES[name](*jnp.indices((9, 12)))
    np.testing.assert_array_equal(visible(mask, 9, 12), ~np.broadcast_to(hidden, (9, 12)))


@pytest.mark.compiles
@pytest.mark.parametrize("name", RULES)
def test_a_users_mask_compiles_and_costs_no_memory(name):
    mask = Hide(RULES[name])
    report = ck.testing.compile_for(lambda x: ck.scale_and_mask(x, 2.0, mask), like(4, 512, 512))
    assert_healthy(report)
    assert report.temporary_bytes == 0


@pytest.mark.kernels
def test_other_masks_become_arrays():
    documents = jnp.array([0, 0, 1, 1, 1, 2])
    table = Hide(lambda r, c: documents[r] != documents[c])
    np.testing.assert_array_equal(visible(table, 6, 6), documents[:, None] == documents)
    np.testing.assert_array_equal(
        visible(Hide(lambda r, c: c > r / 2), 3, 2), [[1, 0], [1, 0], [1, 1]]
    )

    @jax.jit
    def first(count):
        return ck.scale_and_mask(jnp.ones((1, 4)), 1.0, Hide(lambda r, c: c >= count), fill=0)

    np.testing.assert_array_equal([first(1), first(3)], [[[1, 0, 0, 0]], [[1, 1, 1, 0]]])


@pytest.mark.parametrize(
    "rule",
    [
        lambda r, c: jax.lax.clamp(0, r, 4) > c,
        lambda r, c: r**3 > c,
        lambda r, c, key=jax.random.key(0): jax.random.bernoulli(key, 0.5, r.shape),  # noqa: B008
    ],
)
def test_a_mask_that_stored_tunings_know_as_an_array_stays_one(rule):
    plan = only_plan(lambda x: ck.scale_and_mask(x, 1.0, Hide(rule)), like(9, 12))
    assert plan.problem.operands[-1].shape == (9, 12)


@pytest.mark.usefixtures("either_way")
def test_a_changed_mask_is_not_served_from_a_cache():
    class Prefix(Mask):
        length = 1

        def should_mask(self, row, col):
            return col >= self.length

    mask = Prefix()
    assert visible(mask, 2, 4).sum() == 2
    mask.length = 3
    assert visible(mask, 2, 4).sum() == 6


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_vmap_leaves_a_mask_its_own_axes(axis):
    causal = jax.vmap(lambda x: ck.scale_and_mask(x, 2.0, Causal(), fill=0), axis)
    x = jnp.arange(4 * 5 * 8, dtype=F32).reshape(4, 5, 8)
    np.testing.assert_array_equal(causal(x), np.tril(2 * np.moveaxis(x, axis, 0)))
    ones = np.ones_like(np.moveaxis(x, axis, 0))
    gradient = jax.grad(lambda x: causal(x).sum())(x)
    np.testing.assert_array_equal(gradient, np.moveaxis(np.tril(2 * ones), 0, axis))


def test_mistakes():
    @dataclasses.dataclass
    class Unhashable(Mask):
        def should_mask(self, row, col):
            return row > col

    with pytest.raises(TypeError, match="frozen dataclass"):
        visible(Unhashable(), 2, 2)
    with pytest.raises(TypeError, match="must return booleans, got int32"):
        visible(Hide(lambda r, c: r - c), 2, 2)
    with pytest.raises(TypeError, match="must return booleans, got int32"):
        visible(~Hide(lambda r, c: r - c), 2, 2)
    with pytest.raises(TypeError, match=r"left must be a Python int, got 1\.5"):
        Window(1.5, 0)
    with pytest.raises(TypeError):
        Causal() & True
