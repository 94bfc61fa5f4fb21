"""What JAX keeps to itself about meshes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax._src import config, core, sharding_impls


def spec_on(mesh: Any, sharding: Any, ndim: int) -> Any:
    """One of XLA's shardings as a `PartitionSpec`. One that `mesh` cannot express is replicated."""
    try:
        hlo = sharding._to_xla_hlo_sharding(ndim)
        return sharding_impls.parse_flatten_op_sharding(hlo, mesh)[0]
    except (AssertionError, KeyError, ValueError):
        return jax.P()


def vary_alike(*operands: jax.Array) -> Sequence[jax.Array]:
    """Under `shard_map`, casts the operands to vary over the same mesh axes."""
    return core.auto_insert_reshard(*operands)


def without_varying_axes(ctx: Any) -> Any:
    """A lowering's context, for a function that is traced in it.

    JAX has stopped tracking which arrays vary inside a `shard_map` by then. It would not cast a
    loop's first carry to match the operands, and would then refuse the loop.
    """
    ins, outs = (
        [x.update(manual_axis_type=core.empty_mat) for x in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    return ctx.replace(avals_in=ins, avals_out=outs)


@contextlib.contextmanager
def outside_any_vmap() -> Iterator[None]:
    """An eager call is lowered inside its vmap, whose mesh axes shard_map would refuse."""
    outer = core.trace_ctx.axis_env
    core.trace_ctx.set_axis_env(core.top_axis_env if outer.explicit_mesh_axis_names else outer)
    try:
        yield
    finally:
        core.trace_ctx.set_axis_env(outer)


def mapped_mesh_axes(axis_data: Any) -> tuple[Any, ...]:
    """The Explicit axes that split a mapped axis, even where they have since been made Auto."""
    return tuple(axis_data._ema or ())


@contextlib.contextmanager
def as_in_shard_map(avals: Sequence[Any]) -> Iterator[None]:
    """If any of them varies over a mesh axis, JAX tracks that for what is traced in here."""
    if not (varying := [x for x in avals if x.mat.varying]):
        yield
        return
    mesh = varying[0].sharding.mesh
    with (
        config._check_vma(True),
        core.extend_axis_env_nd((x, mesh.shape[x]) for x in mesh.manual_axes),
    ):
        yield
