"""Which calls `"auto"` leaves to XLA, what stays as it was tuned, and the count of bytes."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import pytest

import cubek_jax as ck
from cubek_jax._cli.timed.traffic import traffic
from support import F32, compiled, like, only_plan
from tools.tuning_support import prefers_splits, tuned

X = like(8192, 4096)


def mean_square(x, **options):
    return ck.mean(jnp.square(x.astype(F32)), -1, **options)


def test_xla_gets_a_call_whose_neighbours_it_fuses_and_explain_gives_both_counts():
    plan = only_plan(mean_square, X)
    theirs, ours = (int(x.replace(",", "")) for x in re.findall(r"([\d,]+) bytes", plan.reason))
    assert plan.blueprint is None
    # XLA reads x. The kernel would have its square written in f32, and read that.
    assert theirs == pytest.approx(2 * X.size, rel=0.01)
    assert ours == pytest.approx((2 + 4 + 4) * X.size, rel=0.01)


@pytest.mark.compiles
def test_that_choice_gives_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ck.FallbackWarning)
        assert not ck.testing.compile_for(mean_square, X).kernels


def test_a_strategy_or_a_name_keeps_the_kernel():
    strategy = ck.Inferred(ck.ReduceHints(routine="plane"))
    assert only_plan(functools.partial(mean_square, strategy=strategy), X).blueprint
    with ck.implementation("kernel"):
        assert only_plan(mean_square, X).blueprint


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ck.sum(x, 0),
        lambda x: ck.max(x, 1),
        ck.softmax,
        lambda x: ck.scale_and_mask(x, 0.5, ck.masks.Causal()),
        lambda x: ck.matmul(x, x.T),
        lambda x: ck.dot_product_attention(*[x.reshape(2, 4096, 32, 128)] * 3),
    ],
)
def test_a_plain_call_stays_on_its_kernel(function):
    assert only_plan(function, X).blueprint


def test_a_call_that_was_tuned_stays_as_it_was_timed():
    a, b = like(64, 8192), like(8192, 64)
    with tuned(ck.matmul, a, b, seconds=prefers_splits):
        plain, transposed = only_plan(ck.matmul, a, b), only_plan(lambda a: ck.matmul(a, a.T), a)
    assert (transposed.reason, transposed.blueprint) == ("tuned", plain.blueprint)
    assert only_plan(lambda a: ck.matmul(a, a.T), a).problem != plain.problem


@pytest.mark.compiles
def test_a_boolean_mask_is_not_copied():
    report = compiled(lambda x, keep: ck.softmax(x, where=keep), X, like(*X.shape, dtype=bool))
    assert report.temporary_bytes == 0


@pytest.mark.compiles
def test_an_f32_matmul_rounds_each_operand_in_one_pass():
    square = jax.ShapeDtypeStruct((4096, 4096), "float32")
    moved = traffic(compiled(ck.matmul, square, square).hlo).nbytes
    assert moved / (4 * square.size) == pytest.approx(2 + 2 + 3, rel=0.01)


@pytest.mark.compiles
def test_the_count_of_bytes_sees_a_copy():
    def moved(function):
        return traffic(compiled(function, X).hlo).nbytes / (2 * X.size)

    assert moved(ck.softmax) == pytest.approx(2, rel=0.01)
    assert moved(lambda x: ck.softmax(jax.lax.sin(x))) == pytest.approx(4, rel=0.01)
