"""`mixture_of_experts` over four devices gives one device's values, however uneven the routing."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import cubek_jax as ck
from cubek_jax._runtime.lowering import warn_once
from ops.mixture_of_experts.oracle import arrays, assert_accurate, formula, random_routing, step
from support import BF16, F32, assert_close, in_float64

AUTO, EXPLICIT, MANUAL = AxisType.Auto, AxisType.Explicit, AxisType.Manual
COUNT, TOKENS, AB = 8, (4, 96), ("a", "b")

# Each has the choices of a token, and the specs of the tokens, the gate and the down matrices.
SPLITS = {
    "exchanged": (2, P(AB), P(AB), P(AB)),
    "gathered": (4, P("a", "b"), P(("b", "a")), P(("b", "a"))),
    "replicated": (2, P(), P(AB), P(AB)),
    "half replicated": (1, P(None, "b"), P(AB), P(AB)),
    "fsdp": (1, P("a", "b"), P("b", "a"), P("b", None, "a")),
    "tensor": (1, P("a"), P("a", None, "b"), P("a", "b")),
    "data and experts": (1, P(*AB), P("a"), P("a")),
    "data": (2, P(AB), P(), P()),
}


def routings(choices):
    """A fair one; one expert for all; and one that only the last device's tokens overfill."""
    fair = random_routing(*TOKENS, choices, count=COUNT)
    lopsided = np.full_like(fair, -1)
    lopsided[-1, -90:] = np.where(fair[-1, -90:] < 0, 7, fair[-1, -90:] % 2)
    return fair, np.full_like(fair, 5), lopsided


def mesh_of(*kinds):
    kinds = [EXPLICIT if x is MANUAL else x for x in kinds]
    return jax.make_mesh((2, 2), AB, (kinds[0], kinds[-1]), devices=jax.devices("cpu"))


def specs_of(name):
    _, tokens, gate, down = SPLITS[name]
    return tokens, tokens, tokens, gate, gate, down


def layer_for(name, kind, **options):
    if kind is not MANUAL:
        return ck.mixture_of_experts
    specs = specs_of(name)
    layer = functools.partial(ck.mixture_of_experts, axis_name=specs[-1][0])
    return jax.shard_map(layer, in_specs=specs, out_specs=specs[0], **options)


def assert_right(name, layer, mesh, dtype=F32, which=slice(None)):
    ours = jax.jit(lambda x, experts, *others: step(layer, experts)(x, *others))
    for experts in routings(SPLITS[name][0])[which]:
        x, *others = arrays(experts, COUNT, dtype=dtype)
        specs = *specs_of(name), SPLITS[name][1]
        with jax.set_mesh(mesh):
            got = jax.block_until_ready(ours(*map(jax.device_put, (x, experts, *others), specs)))
        assert got[0].sharding.is_equivalent_to(jax.NamedSharding(mesh, specs[0]), x.ndim)
        if dtype != F32:
            assert_accurate(jax.device_get(got), experts, x, *others)
            continue
        want = in_float64(step(formula, experts), x, *others)
        for pair in zip(*map(jax.tree.leaves, (got, want)), strict=True):
            assert_close(*pair, 4)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("name", SPLITS)
def test_values_and_gradients(name, kind):
    assert_right(name, layer_for(name, kind), mesh_of(kind))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "check_vma"),
    [("exchanged", True), ("exchanged", False), ("gathered", True), ("half replicated", True)],
)
def test_inside_shard_map(name, check_vma):
    assert_right(name, layer_for(name, MANUAL, check_vma=check_vma), mesh_of(MANUAL))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT, MANUAL])
def test_no_tokens_give_zeros(kind):
    experts = np.zeros((4, 0, 2), np.int32)
    layer, specs = layer_for("exchanged", kind), specs_of("exchanged")
    x, *others = arrays(experts, COUNT)
    with jax.set_mesh(mesh_of(kind)):
        placed = map(jax.device_put, (experts, x, *others), (*specs, specs[0]))
        got = jax.jit(lambda e, *xs: step(layer, e)(*xs))(*placed)
    assert got[0].shape == others[-1].shape
    assert not any(x.any() for x in jax.tree.leaves(jax.device_get(got)))


def test_an_axis_may_not_be_named_twice():
    twice = functools.partial(ck.mixture_of_experts, axis_name=("a", "a"))
    x, *others, _ = arrays(experts := routings(1)[0], COUNT)
    layer = jax.shard_map(twice, mesh=mesh_of(AUTO), in_specs=P("a"), out_specs=P("a"))
    with pytest.raises(ValueError, match="repeats an axis"):
        jax.eval_shape(layer, x, experts, *others)


@pytest.mark.emulator
def test_a_mesh_that_only_jit_sees_gets_a_warning_and_gathers_no_matrix():
    x, *others = arrays(experts := routings(2)[0], COUNT)
    split = jax.NamedSharding(mesh_of(AUTO), P(AB))
    ours = jax.jit(
        lambda e, *xs: step(ck.mixture_of_experts, e)(*xs), in_shardings=split, out_shardings=split
    )
    warn_once.cache_clear()
    with pytest.warns(ck.FallbackWarning, match="under jax.set_mesh"):
        program = ours.lower(experts, x, *others).compile()
    gathered = re.findall(r"\[([\d,]+)\]\S* all-gather", program.as_text())
    assert gathered
    assert not [shape for shape in gathered if shape.startswith(f"{COUNT},")]
    assert_accurate(jax.device_get(program(experts, x, *others)), experts, x, *others)


def test_auto_axes_beside_explicit_ones():
    assert_right("tensor", ck.mixture_of_experts, mesh_of(EXPLICIT, AUTO))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("manual", AB)
def test_inside_a_shard_map_over_one_axis(manual, kind):
    """The experts are split over "a", which is the Manual axis or the other one."""
    matrices, options = (P("a"), {"axis_name": "a"}) if manual == "a" else (P(), {})
    tokens = P("a") if manual == "a" else P(None, "b")
    layer = jax.shard_map(
        functools.partial(ck.mixture_of_experts, **options),
        in_specs=(*[tokens] * 3, *[matrices] * 3),
        out_specs=tokens,
        axis_names={manual},
    )
    assert_right("data and experts", layer, mesh_of(kind), which=slice(2, None))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_vmap_over_a_split_axis(kind):
    layer = jax.vmap(ck.mixture_of_experts, (1, 1, 1, None, None, None), 1)
    assert_right("data and experts", layer, mesh_of(kind), which=slice(2, None))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("of_experts", "kind"), [("a", AUTO), ("b", AUTO), ("b", EXPLICIT), ("b", MANUAL)]
)
def test_a_gradient_for_each_example_of_a_split_batch(of_experts, kind):
    """The examples are split over "a", which is never Manual. If it is Auto, experts may be too."""
    # So many tokens take the all-to-all. JAX 0.11.2 cannot map a reduce-scatter on Explicit axes.
    experts, tokens = np.concatenate(routings(1)[:2], 1), P(*AB)
    x, weights, *matrices, cotangent = arrays(experts, COUNT, dtype=F32)

    def each(layer):
        return jax.jit(jax.vmap(lambda e, *xs: step(layer, e)(*xs), (0, 0, 0, *[None] * 3, 0)))

    given, specs = (x, weights, *matrices, cotangent), (*[tokens] * 3, *[P(of_experts)] * 3, tokens)
    ours = each(ck.mixture_of_experts)
    if kind is MANUAL:
        own = P(None, "b")
        ours = jax.shard_map(
            each(functools.partial(ck.mixture_of_experts, axis_name="b")),
            in_specs=(*[own] * 3, *specs[3:6], own),
            out_specs=own,
            axis_names={"b"},
        )
    with jax.set_mesh(mesh_of(kind)):
        got = jax.device_get(jax.jit(ours)(*map(jax.device_put, (experts, *given), specs)))
    want = in_float64(functools.partial(each(formula), experts), *given)
    for pair in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert_close(*pair, 8)


def test_reduced_matrices_keep_their_gradients_unsummed():
    experts, tokens = routings(1)[2], P(*AB)
    x, *others = arrays(experts, COUNT, dtype=F32)
    specs = *[tokens] * 3, *[P("a", reduced={"b"})] * 3, tokens
    with jax.set_mesh(mesh_of(EXPLICIT)):
        placed = map(jax.device_put, (experts, x, *others), specs)
        gradient = jax.jit(lambda e, *xs: step(ck.mixture_of_experts, e)(*xs))(*placed)[1][2]
        assert jax.typeof(gradient).sharding.spec.unreduced == {"b"}
        gradient = np.asarray(jax.sharding.reshard(gradient, P()))
    assert_close(gradient, in_float64(step(formula, experts), x, *others)[1][2], 4)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("name", "kind"), [("exchanged", EXPLICIT), ("exchanged", AUTO), ("gathered", MANUAL)]
)
def test_the_kernels(name, kind):
    def emulated(*given):
        with ck.implementation("emulate"):
            return layer_for(name, kind)(*given)

    assert_right(name, emulated, mesh_of(kind), BF16, slice(2, None))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT, MANUAL])
def test_transforms_reach_through_the_rounds(kind):
    experts = np.stack(routings(2)[:2])
    given = arrays(experts[0], COUNT, (4, 3, 4), F32)[:-1]

    def derivatives(layer):
        def loss(x, weights, gate, up, down, experts):
            def one(x, _):
                return jnp.tanh(layer(x, experts, weights, gate, up, down)), None

            return jax.lax.scan(jax.checkpoint(one), x, length=2)[0].sum()

        def second(experts, *xs):
            return jax.jvp(jax.grad(lambda *xs: loss(*xs, experts), (0, 3)), xs, xs)

        return jax.jit(jax.vmap(second, (0, *[None] * 5)))

    tokens, _, *specs = specs_of("exchanged")
    with jax.set_mesh(mesh_of(kind)):
        placed = map(jax.device_put, (experts, *given), (P(None, *tokens), tokens, *specs))
        got = jax.block_until_ready(derivatives(layer_for("exchanged", kind))(*placed))
    want = in_float64(functools.partial(derivatives(formula), experts), *given)
    for pair in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert_close(*pair, 32)
