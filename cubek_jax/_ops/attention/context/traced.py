"""This module does context parallelism while a call is traced: by `axis_name` or Explicit axes.

JAX then differentiates and maps the exchange, under any implementation. Only the compiler knows how
Auto axes shard a call, so there `lowered.py` makes the same exchange for each primitive.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from cubek_jax._compat.sharding import mesh_axes_under_vmap
from cubek_jax._ops.attention.arguments import Operand, Operands
from cubek_jax._ops.attention.context import exchange, splitting
from cubek_jax._ops.attention.primitive import attention_p
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._runtime.frontend.arguments import spec_of
from cubek_jax._runtime.placement import MeshAxes, Split
from cubek_jax._runtime.sharding.partitioning import entries_of, usable

_SAVING = jax.checkpoint_policies.save_from_both_policies(
    lambda primitive, *_, **__: primitive is attention_p,
    jax.checkpoint_policies.save_any_names_but_these(),
)


def attend(
    problem_of: Callable[[Operands], AttentionProblem],
    outputs: Sequence[str],
    manual_axes: MeshAxes,
    local: exchange.Local,
    operands: Operands,
) -> Sequence[jax.Array]:
    """Returns `local(operands)` of the whole sequence, of which devices may each hold a shard."""
    mesh = _explicit_mesh(operands, manual_axes)
    # JAX cannot transpose a checkpoint of our call while a vmap keeps one of the axes Explicit.
    saving = None if mesh_axes_under_vmap() else _SAVING
    split = _split(problem_of(operands), operands, mesh, manual_axes) if mesh else {}
    if not (axes := manual_axes or splitting.shared_length(split)):
        return local(operands)

    def on_shard(*arrays: jax.Array) -> list[jax.Array]:
        given = {
            role: Operand(x, operands[role].axes) for role, x in zip(operands, arrays, strict=True)
        }
        return exchange.for_shard(problem_of(given), axes).run(local, given, outputs, saving)

    arrays = [x.value for x in operands.values()]
    if mesh is None:
        return on_shard(*arrays)
    in_specs = tuple(jax.P(*entries_of(split, x.axes)) for x in operands.values())
    shardings = [jax.NamedSharding(mesh, x) for x in in_specs]
    return jax.shard_map(
        # A shard_map inside another cannot keep a residual that varies over the outer one's axes.
        jax.checkpoint(on_shard) if mesh.manual_axes else on_shard,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=[jax.P(*entries_of(split, x)) for x in outputs],
    )(*jax.sharding.reshard(arrays, shardings))


def _explicit_mesh(operands: Operands, manual_axes: MeshAxes) -> Any:
    """Returns the operands' mesh, if a `shard_map` should make its Explicit axes Manual now.

    A call that `manual_axes` do not split can wait until it is lowered. It does so unless the whole
    mesh is free, because a `shard_map` over a part of one cannot keep residuals.
    """
    meshes = (jax.typeof(x.value).sharding.mesh for x in operands.values())
    mapped = mesh_axes_under_vmap()
    mesh = next((x for x in meshes if set(x.explicit_axes) - mapped), None)
    if mesh is None or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        return None
    return mesh if manual_axes or not (mapped or mesh.manual_axes) else None


def _split(
    problem: AttentionProblem, operands: Operands, mesh: Any, manual_axes: MeshAxes
) -> Split:
    specs = [spec_of(jax.typeof(operands[role].value)) for role in problem.roles]
    split = usable(problem, splitting.choose(problem, specs, (), mesh.shape), mesh.shape)
    return {c: axes for c, axes in split.items() if not (manual_axes and c in "ts")}
