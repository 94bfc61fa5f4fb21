"""This module does context parallelism while a call is traced: by `axis_name` or Explicit axes.

JAX then differentiates and maps the exchange, under any implementation. Only the compiler knows how
Auto axes shard a call, so there `shards.py` makes the same exchange for each primitive.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from cubek_jax._ops.attention.arguments import Operand, Operands
from cubek_jax._ops.attention.context import exchange, splitting
from cubek_jax._ops.attention.primitive import attention_p
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._runtime.frontend.arguments import spec_of
from cubek_jax._runtime.placement import MeshAxes, Split, choose_split
from cubek_jax._runtime.sharding.partitioning import usable

_SAVING = jax.checkpoint_policies.save_from_both_policies(
    lambda primitive, *_, **__: primitive is attention_p,
    jax.checkpoint_policies.save_any_names_but_these(),
)


def attend(
    local: exchange.Local,
    problem_of: Callable[[Operands], AttentionProblem],
    operands: Operands,
    outputs: Sequence[str],
    manual_axes: MeshAxes,
) -> Sequence[jax.Array]:
    """Returns `local(operands)` of the whole sequence, of which devices may each hold a shard."""
    mesh = _explicit_mesh(operands)
    split = _split(problem_of(operands), operands, mesh, manual_axes) if mesh else {}
    if not (axes := manual_axes or splitting.shared_length(split)):
        return local(operands)

    def on_shard(*arrays: jax.Array) -> list[jax.Array]:
        given = {
            role: Operand(x, operands[role].axes) for role, x in zip(operands, arrays, strict=True)
        }
        return exchange.for_shard(problem_of(given), axes).run(local, given, outputs, _SAVING)

    arrays = [x.value for x in operands.values()]
    if mesh is None:
        return on_shard(*arrays)
    in_specs = tuple(_spec(split, x.axes) for x in operands.values())
    shardings = [jax.NamedSharding(mesh, x) for x in in_specs]
    return jax.shard_map(
        # A shard_map inside another cannot keep a residual that varies over the outer one's axes.
        jax.checkpoint(on_shard) if mesh.manual_axes else on_shard,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=[_spec(split, x) for x in outputs],
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
    )(*jax.sharding.reshard(arrays, shardings))


def _explicit_mesh(operands: Operands) -> Any:
    """Returns the operands' mesh if it has Explicit axes, and no Auto axis may shard them too."""
    meshes = (jax.typeof(x.value).sharding.mesh for x in operands.values())
    mesh = next((x for x in meshes if x.explicit_axes), None)
    return mesh if mesh and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes) else None


def _split(
    problem: AttentionProblem, operands: Operands, mesh: Any, manual_axes: MeshAxes
) -> Split:
    specs = [spec_of(jax.typeof(operands[role].value)) for role in problem.roles]
    split = usable(problem, choose_split(problem.signature, specs), mesh.shape)
    if manual_axes:
        return {c: axes for c, axes in split.items() if c not in "ts"}
    return splitting.with_shared_length(problem, split, specs, mesh.shape)


def _spec(split: Split, axes: str) -> jax.P:
    side = exchange.side_of(axes)
    return jax.P(*(None if c in "ts" and c != side else split.get(c) for c in axes))
