"""Lists the cases of attention on a sequence that several devices share."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import jax
from jax.sharding import AxisType

from cubek_jax._cli.cases import case
from cubek_jax._cli.cases.attention.shapes import AttentionShape
from cubek_jax._cli.cases.case import OURS, BenchCase, CheckCase

_LENGTH = jax.P(None, "x")
_CHECKED_DEVICES = 2
_MIB = 2**20
# These take an all-to-all, a balanced gather and a halo.
_CHECKED = (
    AttentionShape(1, 264, 2, 64, is_causal=True, feature="sinks"),
    AttentionShape(1, 264, 1, 128, is_causal=True, feature="dropout"),
    AttentionShape(1, 264, 2, 64, window=(20, 9), feature="table bias"),
)
_LONG = AttentionShape(1, 2**17, 32, 128, key_heads=8, is_causal=True)
# Each has its count of devices, and the most MiB that one may hold, and send on each type of axis.
_COUNTED = (
    (_LONG, 8, 768, {AxisType.Explicit: 600, AxisType.Auto: 1100}),
    (replace(_LONG, window=(1024, 0)), 8, 768, {AxisType.Explicit: 8.1, AxisType.Auto: 12.1}),
    (replace(_LONG, queries=2**20), 64, 3072, {AxisType.Explicit: 2200, AxisType.Auto: 3000}),
)


def checks() -> Iterator[CheckCase]:
    for x in _CHECKED:
        for way, ours in ("an Auto axis", _over_an_auto_axis), ("axis_name", _by_axis_name):
            yield CheckCase(
                f"{x.name}, length split by {way}",
                functools.partial(ours, x),
                x.reference,
                x.inputs,
                rounds_on_the_way=True,
                one_rounding_more=True,
                devices=_CHECKED_DEVICES,
            )


def on_meshes() -> Iterator[BenchCase]:
    """Yields steps that have no peer, since XLA could not hold their logits."""
    for x, devices, held, sent in _COUNTED:
        steps = {OURS: [functools.partial(case.with_gradients, x.ours)]}
        inputs = x.inputs[0], *x.inputs
        sharded = case.Sharded(
            {"x": devices},
            [_LENGTH] * len(inputs),
            result_specs=_LENGTH,
            most_sent=None,
            most_temporary_bytes=held * _MIB,
        )
        step = BenchCase(f"{x.name}{case.STEP_SUFFIX}, length split", inputs, steps)
        for each in case.on_each_axis_type(step, sharded):
            assert each.axis_type
            yield replace(
                each, sharded=replace(sharded, most_sent_bytes=sent[each.axis_type] * _MIB)
            )


def _mesh() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(jax.local_devices()[:_CHECKED_DEVICES], "x")


def _over_an_auto_axis(x: AttentionShape, *inputs: jax.Array) -> jax.Array:
    heads = jax.lax.with_sharding_constraint(inputs[:3], jax.NamedSharding(_mesh(), _LENGTH))
    return x.ours(*heads, *inputs[3:])


def _by_axis_name(x: AttentionShape, *inputs: jax.Array) -> jax.Array:
    specs = *[_LENGTH] * 3, *[jax.P()] * len(inputs[3:])
    attend = functools.partial(x.ours, axis_name="x")
    return jax.shard_map(attend, mesh=_mesh(), in_specs=specs, out_specs=_LENGTH)(*inputs)
