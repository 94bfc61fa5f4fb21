"""f32 and its precisions, integers, fp8, and mixtures."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    REGISTER,
    WGMMA,
    assert_close,
    assert_matches,
    compiled,
    forced,
    like,
    main_loop,
    normal,
    only_plan,
    tf32_normal,
    wide,
    with_gradients,
    xla_copies,
)

NT = "mk,nk->mn"
SQUARE = like(512, 512, dtype=F32)


def kinds(function, *args):
    plans = ck.explain(function, *args, device="h100").plans
    return [plan.blueprint and plan.blueprint.tile_matmul for plan in plans]


def integers(*shape, dtype, seed=0):
    info = jnp.iinfo(dtype)
    random = np.random.default_rng(seed)
    return random.integers(int(info.min), int(info.max), shape, endpoint=True).astype(dtype)


@pytest.mark.parametrize(
    ("precision", "kind"),
    [
        (None, WGMMA),
        ("high", WGMMA),
        ("tensorfloat32", WGMMA),
        ("TF32_TF32_F32", WGMMA),
        ("BF16_BF16_F32", WGMMA),
        ("highest", REGISTER),
        ("float32", REGISTER),
        ("F32_F32_F32", REGISTER),
        ("TF32_TF32_F32_X3", None),
        ("BF16_BF16_F32_X6", None),
        ("F16_F16_F16", None),
        ("F64_F64_F64", None),
    ],
)
@pytest.mark.parametrize("as_default", [False, True])
def test_precision_reaches_gradients_and_vmap(precision, kind, as_default):
    def loss(a, b):
        with jax.default_matmul_precision(precision if as_default else None):
            return ck.matmul(a, b, precision=None if as_default else precision).sum()

    gradients = jax.vmap(jax.grad(loss, (0, 1)), (0, None))
    assert kinds(gradients, like(3, 512, 512, dtype=F32), SQUARE) == [kind] * 3


def test_one_highest_operand_is_enough():
    assert kinds(
        functools.partial(ck.matmul, precision=("default", "highest")), SQUARE, SQUARE
    ) == [REGISTER]


def test_an_argument_overrides_the_default_precision():
    with jax.default_matmul_precision("highest"):
        assert kinds(functools.partial(ck.matmul, precision="default"), SQUARE, SQUARE) == [WGMMA]


def test_a_jitted_function_follows_the_default_precision():
    matmul = jax.jit(ck.matmul)
    assert kinds(matmul, SQUARE, SQUARE) == [WGMMA]
    with jax.default_matmul_precision("highest"):
        assert kinds(matmul, SQUARE, SQUARE) == [REGISTER]


@pytest.mark.parametrize(
    "strategy",
    [
        forced(WGMMA, (64, 64, 8), (1, 1, 4), (1, 1, 1)),
        ck.Inferred(ck.MatmulHints(tile_matmul=WGMMA)),
    ],
)
@pytest.mark.parametrize(("dtype", "precision"), [(F32, "highest"), ("int32", None)])
def test_a_wish_for_tensor_cores_never_lowers_the_precision(strategy, dtype, precision):
    matmul, x = (
        functools.partial(ck.matmul, precision=precision, strategy=strategy),
        like(64, 64, dtype=dtype),
    )
    with pytest.raises(ck.InvalidBlueprintError, match=r"WGMMA.*use TileMatmulKind\.REGISTER"):
        jax.eval_shape(matmul, x, x)


def test_16_bit_products_are_exact_on_tensor_cores():
    x = like(512, 512)
    assert kinds(functools.partial(ck.matmul, precision="highest"), x, x) == [WGMMA]
    assert kinds(functools.partial(ck.matmul, precision="F32_F32_F32"), x, x) == [REGISTER]


def test_f32_vectors_are_exact_as_in_xla():
    matrix, vector = like(8192, 8192, dtype=F32), like(8192, dtype=F32)
    assert kinds(ck.matmul, matrix, vector) == kinds(ck.matmul, vector, matrix) == [REGISTER]
    hinted = functools.partial(ck.matmul, strategy=ck.Inferred(ck.MatmulHints(partition=(1, 1, 4))))
    assert kinds(hinted, matrix, vector) == [REGISTER]


@pytest.mark.parametrize(
    ("dtype", "options", "named"),
    [
        ("complex64", {}, "complex64"),
        ("float64", {}, "float64"),
        ("int64", {}, "int64"),
        (F32, {"preferred_element_type": "float64"}, "float64"),
        (F32, {"preferred_element_type": "int32"}, "cast the result"),
        (F32, {"precision": "TF32_TF32_F32_X3"}, "TF32_TF32_F32_X3.*F32_F32_F32"),
        (F32, {"precision": lax.DotAlgorithm(BF16, BF16, F32, 1, 1, 3)}, "DotAlgorithm"),
        ("int8", {"precision": "BF16_BF16_F32"}, "lax.Precision"),
    ],
)
def test_what_has_no_kernel_says_why(dtype, options, named):
    with jax.enable_x64(True):
        matmul, x = functools.partial(ck.matmul, **options), like(64, 64, dtype=dtype)
        assert only_plan(matmul, x, x).blueprint is None
        with ck.implementation("kernel"), pytest.raises(ck.KernelUnavailableError, match=named):
            jax.eval_shape(matmul, x, x)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("draw", "precision"), [(tf32_normal, None), (functools.partial(normal, dtype=F32), "highest")]
)
def test_f32_with_gradients(draw, precision):
    ours = with_gradients(functools.partial(ck.matmul, precision=precision))
    assert_matches(ours, with_gradients(jnp.matmul), draw(2, 37, 50), draw(50, 70), draw(2, 37, 70))


@pytest.mark.kernels
def test_highest_keeps_the_last_bit():
    a = np.eye(64, dtype=F32) * np.nextafter(F32(1), F32(2))
    np.testing.assert_array_equal(ck.matmul(a, np.eye(64, dtype=F32), precision="highest"), a)


@pytest.mark.kernels
def test_an_algorithm_rounds_the_operands():
    a, b = normal(40, 48, dtype=F32), normal(48, 40, dtype=F32)
    got = ck.matmul(a, b, precision="BF16_BF16_F32")
    assert_close(got, wide(a.astype(BF16)) @ wide(b.astype(BF16)))


@pytest.mark.usefixtures("either_way")
def test_an_f32_cotangent_is_not_rounded_to_the_operands_dtype():
    matmul = functools.partial(ck.matmul, preferred_element_type=F32, precision="highest")
    cotangent = np.tile(F32([1 + 2**-12, -1]), (24, 16))
    _, (da, _) = with_gradients(matmul)(np.ones((24, 40), BF16), np.ones((40, 32), BF16), cotangent)
    np.testing.assert_array_equal(da, np.full((24, 40), 2**-8, BF16), strict=True)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "out_dtype", "kind"),
    [
        ("int8", "int32", WGMMA),
        ("int8", "int8", WGMMA),
        ("int8", "int32", REGISTER),
        ("int4", "int32", WGMMA),
        ("uint8", "int32", REGISTER),
        ("int16", "int16", REGISTER),
        ("int32", "int32", REGISTER),
        ("uint32", "uint32", REGISTER),
    ],
)
def test_integers_are_exact_and_wrap(dtype, out_dtype, kind):
    a, b = integers(37, 300, dtype=dtype), integers(300, 44, dtype=dtype, seed=1)
    strategy = ck.Inferred(ck.MatmulHints(tile_matmul=kind))
    got = ck.matmul(a, b, preferred_element_type=out_dtype, strategy=strategy)
    want = (a.astype(np.int64) @ b.astype(np.int64)).astype(out_dtype)
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "terms"), [("int8", 2**17 - 1), ("int8", 2**17), ("int16", 64)])
def test_a_float_result_of_integers_does_not_wrap(dtype, terms):
    lowest = np.full(terms, jnp.iinfo(dtype).min, dtype)
    assert ck.matmul(lowest, lowest, preferred_element_type=F32) == wide(lowest) @ wide(lowest)


@pytest.mark.kernels
def test_int8_weights_keep_16_bit_tensor_cores():
    x, weight = normal(24, 64), integers(64, 40, dtype="int8")
    matmul = functools.partial(ck.matmul, preferred_element_type=F32)
    assert only_plan(matmul, x, weight).problem.numerics.operands == ("bfloat16", "bfloat16")
    assert_close(matmul(x, weight), wide(x) @ wide(weight))


@pytest.mark.kernels
def test_booleans_add_by_or():
    a, b = normal(24, 256) > 1.5, normal(256, 40) > 1.5
    a[0], b[:, 0] = True, True  # 256 matches, which is 0 in 8 bits.
    np.testing.assert_array_equal(ck.matmul(a, b), a @ b, strict=True)


@pytest.mark.kernels
@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E5M2, E4M3), (jnp.float8_e4m3fnuz,) * 2])
def test_fp8(dtypes):
    a, b = normal(70, 400, dtype=dtypes[0]), normal(400, 40, dtype=dtypes[1])
    got = lax.convert_element_type(ck.matmul(a, b, preferred_element_type=F32), BF16)
    assert_close(got, wide(a) @ wide(b))


@pytest.mark.kernels
def test_an_fp8_result_overflows_as_jax_converts_it():
    a, b = np.full((1, 32), 16, E4M3), np.stack([np.full(32, 0.5, E4M3), np.full(32, 16, E4M3)], 1)
    got = ck.matmul(a, b)
    assert got.dtype == E4M3
    np.testing.assert_array_equal(wide(got), [[256, np.nan]])


@pytest.mark.kernels
def test_fp8_operands_get_gradients_of_their_own_dtype():
    a, b = np.full((24, 32), 0.5, E4M3), np.full((32, 40), 2, E5M2)
    matmul = functools.partial(ck.matmul, preferred_element_type=BF16)
    _, (da, db) = with_gradients(matmul)(a, b, np.ones((24, 40), BF16))
    np.testing.assert_array_equal(da, np.full(a.shape, 80, E4M3), strict=True)
    np.testing.assert_array_equal(db, np.full(b.shape, 12, E5M2), strict=True)


@pytest.mark.parametrize(
    "how", [pytest.param(m, marks=getattr(pytest.mark, m)) for m in ("kernels", "compiles")]
)
@pytest.mark.parametrize("rows", [1, 100])
def test_a_single_fp8_element(rows, how):
    a, b = np.full((rows, 1), 1.5, E4M3), np.full((1, 1), -3, E5M2)
    matmul = functools.partial(ck.matmul, preferred_element_type=F32)
    if how == "compiles":
        assert compiled(matmul, a, b).temporary_bytes == 0
    else:
        np.testing.assert_array_equal(matmul(a, b), np.full((rows, 1), -4.5))


def test_a_step_of_fp8_is_at_most_128_deep():
    x, strategy = like(512, 512, dtype=E4M3), forced(WGMMA, (64, 64, 32), (1, 1, 8), (1, 1, 1))
    with pytest.raises(ck.InvalidBlueprintError, match="at most 128 deep"):
        jax.eval_shape(functools.partial(ck.matmul, strategy=strategy), x, x)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("dtypes", "out_dtype", "instruction"),
    [
        (("int8", "int8"), "int32", "IGMMA.64x256x32.S8.S8"),
        ((E4M3, E5M2), F16, "QGMMA.64x128x32.F32.E4M3.E5M2"),
    ],
)
def test_tensor_cores_read_operands_along_k_in_place(dtypes, out_dtype, instruction):
    einsum = functools.partial(ck.einsum, NT, preferred_element_type=out_dtype)
    report = compiled(einsum, *(like(4096, 4096, dtype=dtype) for dtype in dtypes))
    loop = main_loop(report.kernels[0].machine_code, instruction)
    assert (report.temporary_bytes, xla_copies(report)) == (0, [])
    adds_in_f32 = sum("FADD" in line for line in loop) >= 64
    assert adds_in_f32 == (dtypes[0] == E4M3)


@pytest.mark.compiles
def test_a_large_tf32_matmul_rounds_each_operand_once_outside_its_loop():
    x = like(4096, 4096, dtype=F32)
    report = compiled(functools.partial(ck.einsum, NT), x, x)
    loop = main_loop(report.kernels[0].machine_code, "HGMMA.64x256x8.F32.TF32")
    assert report.temporary_bytes == 2 * 4 * x.size
    assert not any(name in line for line in loop for name in ("FADD", "LDS", "STS"))


@pytest.mark.compiles
@pytest.mark.parametrize("subscripts", ["mk,kn->mn", NT, "km,kn->mn", "km,nk->mn"])
def test_exact_f32_is_nine_tenths_fmas_with_no_copy(subscripts):
    x = like(4096, 4096, dtype=F32)
    report = compiled(functools.partial(ck.einsum, subscripts, precision="highest"), x, x)
    code = report.kernels[0].machine_code
    loop = main_loop(code, "FFMA")
    assert sum("FFMA" in line for line in loop) > 0.9 * len(loop)
    assert all("LDS.128" in line for line in loop if "LDS" in line)
    assert "GMMA" not in code
    assert report.temporary_bytes == 0


@pytest.mark.compiles
@pytest.mark.parametrize("precision", [None, "highest"])
def test_an_f32_projection_fits_shared_memory(precision):
    matmul = functools.partial(ck.matmul, precision=precision)
    (kernel,) = compiled(matmul, like(1024, 384, dtype=F32), like(384, 3072, dtype=F32)).kernels
    assert kernel.shared_memory_bytes <= 232_448
