import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from support import (
    BF16,
    E4M3,
    F32,
    REGISTER,
    assert_close,
    assert_matches,
    compiled,
    forced,
    forced_matmul,
    like,
    normal,
    on_few_sms,
    wide,
    with_gradients,
)

ACTIVATIONS = [None, "relu", "gelu", "silu"]


def plain(x, weight, bias=None, *, activation=None, **options):
    total = jnp.matmul(x, weight, **options)
    total = total if bias is None else total + bias
    return getattr(jax.nn, activation)(total) if activation else total


def both(activation, **options):
    ours = functools.partial(ck.linear, activation=activation, **options)
    return ours, functools.partial(plain, activation=activation)


def layer(*rows, k=24, n=40, dtype=BF16):
    return normal(*rows, k, dtype=dtype), normal(k, n, dtype=dtype, seed=1), normal(n, dtype=dtype)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_result_is_rounded_once(activation):
    assert_matches(*both(activation), *layer(2, 37))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "roundings"), [(F32, 1), (BF16, 4)])
def test_gradients(activation, dtype, roundings):
    ours, theirs = map(with_gradients, both(activation, precision="highest"))
    cotangent = normal(2, 19, 40, dtype=dtype)
    assert_matches(ours, theirs, *layer(2, 19, dtype=dtype), cotangent, roundings=roundings)


@pytest.mark.parametrize(
    "how", [pytest.param(m, marks=getattr(pytest.mark, m)) for m in ("kernels", "compiles")]
)
@pytest.mark.parametrize(
    "strategy",
    [
        forced_matmul(128, (1, 1, 2), (1, 2, 1)),  # Whole pieces lie past the bias's end.
        forced_matmul(48, (2, 2, 1), (2, 1, 1), cluster=(2, 1)),
        forced_matmul(64, (1, 1, 1), splits=2),
        forced(REGISTER, (4, 4, 4), (1, 1, 4), (16, 16, 1)),
        forced(REGISTER, (2, 4, 4), (1, 1, 1), (8, 16, 1), pipeline_depth=1),
        forced(REGISTER, (4, 4, 2), (1, 1, 2), (4, 8, 4), pipeline_depth=1),
    ],
    ids=lambda strategy: str(strategy.blueprint),
)
def test_every_kernel_has_the_epilogue(strategy, how):
    ours, theirs = both("gelu", strategy=strategy)
    args = layer(70, k=32, n=88)
    if how == "compiles":
        activates = "MUFU.EX2" in compiled(ours, *args).kernels[0].machine_code
        assert activates == (strategy.blueprint.splits == 1)
    else:
        assert_matches(ours, theirs, *args)


@pytest.mark.emulator
def test_a_block_takes_each_tiles_own_bias():
    ours, _ = both("relu", strategy=forced_matmul(64))
    x, weight, bias = layer(130, k=64, n=320)
    got = on_few_sms(ours, 2, x, weight, bias)
    assert_close(got, np.maximum(wide(x) @ wide(weight) + wide(bias), 0))


@pytest.mark.kernels
@pytest.mark.parametrize(
    "shape", [None, (), (1, 40), (37, 1), (2, 1, 40), (2, 37, 40), (3, 1, 1, 40)]
)
def test_any_bias_that_broadcasts(shape):
    x, weight, _ = layer(2, 37)
    assert_matches(*both("silu"), x, weight, *([] if shape is None else [normal(*shape)]))


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [(), (20,)])
@pytest.mark.parametrize(
    "in_axes", [(0, None, None), (None, None, 1), (0, None, 0), (None, 2, 0), (0, 0, 0)]
)
def test_vmap_over_any_arguments(in_axes, rows):
    args = [
        x if axis is None else np.stack([x, -x, x + x], axis)
        for x, axis in zip(layer(*rows), in_axes, strict=True)
    ]
    assert_matches(*(jax.vmap(f, in_axes) for f in both("gelu")), *args)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_forward_mode_and_second_derivatives(activation):
    def derivatives(linear, x, weight, bias):
        def loss(weight, bias):
            return (linear(x, weight, bias) ** 2).sum()

        only_bias = jax.jvp(lambda bias: linear(x, weight, bias), [bias], [bias])
        return only_bias, jax.hessian(loss, (0, 1))(weight, bias)

    ours, theirs = (
        functools.partial(derivatives, f) for f in both(activation, precision="highest")
    )
    assert_matches(jax.jit(ours), theirs, *layer(3, k=2, n=4, dtype=F32))


@pytest.mark.kernels
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_the_whole_range_of_an_activation(activation):
    z = F32([-np.inf, -1e30, -100, -12, -5, -1, -1e-20, 0, 0.5, 6, 100, 1e30, np.inf, np.nan])
    got = ck.linear(np.zeros((1, 8), F32), np.zeros((8, len(z)), F32), z, activation=activation)
    with np.errstate(all="ignore"):
        z = wide(z)
        gate = {"silu": z, "gelu": 2 * np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)}.get(activation)
        want = np.maximum(z, 0) if gate is None else z / (1 + np.exp(-gate))
    np.testing.assert_allclose(got[0], want, rtol=2**-17, atol=1e-35)


@pytest.mark.kernels
def test_quantised_layers():
    x, weight, bias = ((20 * x).astype("int8") for x in layer(70, k=64, dtype=F32))
    got = ck.linear(x, weight, bias, activation="relu", preferred_element_type="int32")
    np.testing.assert_array_equal(got, np.maximum(wide(x) @ wide(weight) + bias, 0))
    x, weight, bias = layer(70, k=256, dtype=E4M3)
    got = ck.linear(x, weight, bias.astype(BF16), activation="relu", preferred_element_type=BF16)
    assert_close(got, np.maximum(wide(x) @ wide(weight) + wide(bias), 0))


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("dtype", [BF16, "int8", "int32", "float32"])
@pytest.mark.parametrize(
    "bias", [2, 0.5, np.ones(3, F32), np.ones(3, "int8"), np.ones((4, 3), BF16)]
)
@pytest.mark.sampled
def test_types_and_shapes_are_those_of_the_formula(activation, dtype, bias):
    x, weight = np.array([[100, 3]], dtype), np.array([[2, 1, 0], [0, -8, 4]], dtype)
    with ck.implementation("xla"):
        got, want = (f(x, weight, bias) for f in both(activation))
    assert jax.typeof(got) == jax.typeof(want)
    np.testing.assert_allclose(wide(got), wide(want), rtol=2**-7)


def test_a_bare_product_can_be_transposed():
    x, weight, _ = layer(4)
    (got,) = jax.linear_transpose(lambda x: ck.linear(x, weight), x)(normal(4, 40))
    assert_close(got, wide(normal(4, 40)) @ wide(weight).T)


def test_out_sharding_settles_a_split_contraction():
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), explicit, devices=jax.devices("cpu")[:2])):
        specs = jax.P(None, "x"), jax.P("x"), jax.P()
        args = [*map(jax.device_put, layer(4, dtype=F32), specs)]
        args.append(jax.device_put(normal(4, 40, dtype=F32), jax.P("x")))
        got, want = (
            jax.tree.leaves(with_gradients(functools.partial(f, out_sharding=jax.P("x")))(*args))
            for f in both("gelu")
        )
    for x, y in zip(got, want, strict=True):
        assert jax.typeof(x) == jax.typeof(y)
        assert_close(x, wide(y))


def test_an_empty_contraction_leaves_the_bias():
    with ck.implementation("kernel"):
        got = ck.linear(jnp.ones((2, 0)), jnp.ones((0, 2)), jnp.array([-1.0, 3]), activation="relu")
    np.testing.assert_array_equal(got, [[0, 3], [0, 3]])


def test_an_f32_bias_keeps_the_gradients_matmuls_at_16_bits():
    args = like(512, 512), like(512, 512), like(512, dtype=F32), like(512, 512, dtype=F32)
    _, *backward = ck.explain(with_gradients(both("gelu")[0]), *args).plans
    assert [list(plan.problem.numerics.operands) for plan in backward] == [["bfloat16"] * 2] * 2


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_backward_pass_keeps_at_most_one_array_like_the_result(activation):
    pullback = jax.eval_shape(lambda *args: jax.vjp(both(activation)[0], *args)[1], *layer(37))
    kept = [x.dtype for x in jax.tree.leaves(pullback) if x.shape == (37, 40)]
    assert kept == [BF16] * bool(activation)


@pytest.mark.compiles
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_forward_pass_is_one_kernel_and_nothing_else(activation):
    report = compiled(both(activation)[0], like(8, 1024, 768), like(768, 3072), like(3072))
    assert [kernel.name for kernel in report.kernels] == ["cubek_linear"]
    assert report.temporary_bytes == 0
    assert not re.search(r" fusion\(", report.hlo)


@pytest.mark.compiles
@pytest.mark.parametrize(("k", "dtype"), [(256, BF16), (128, F32)])
def test_the_bias_does_not_spill_beside_an_unrolled_main_loop(k, dtype):
    shapes = (65536, k), (k, 1024), (1024,)
    assert compiled(both("gelu")[0], *(like(*shape, dtype=dtype) for shape in shapes)).kernels


def test_mistakes_are_named():
    x, weight, bias = layer(4)
    for activation in "tanh", jax.nn.relu, ["relu"]:
        with pytest.raises(ValueError, match=r"activation must be one of.*'silu'"):
            ck.linear(x, weight, activation=activation)
    with pytest.raises(TypeError, match="bias must be an array"):
        ck.linear(x, weight, [1.0])
    with pytest.raises(ValueError, match=r"bias of shape \(39,\).*\(4, 40\)"):
        ck.linear(x, weight, bias[1:])
