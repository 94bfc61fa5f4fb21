"""Hands attention to the selector of its instruction: wgmma where there is one, else `mma.sync`."""

from types import ModuleType

from cubek_jax._arch import WARPGROUP_THREADS, WGMMA, Device
from cubek_jax._core import FLOATS, Problem, TileMatmulKind
from cubek_jax._ops.attention.blueprint import AttentionBlueprint, AttentionHints
from cubek_jax._ops.attention.fused.arrays import head_width
from cubek_jax._ops.attention.fused.geometry import Geometry
from cubek_jax._ops.attention.problem import MAX_HEAD_DIM, AttentionProblem, DerivativeProblem
from cubek_jax._ops.attention.score_mod.program import TABLES
from cubek_jax._ops.attention.sm80 import selector as sm80
from cubek_jax._ops.attention.sm90 import selector as sm90


def infer(problem: AttentionProblem, device: Device, hints: AttentionHints) -> AttentionBlueprint:
    return _of_instruction(device, hints.tile_matmul).infer(problem, device, hints)


def validate(problem: AttentionProblem, device: Device, blueprint: AttentionBlueprint) -> None:
    _of_instruction(device, blueprint.tile_matmul).validate(problem, device, blueprint)


def estimate(problem: AttentionProblem, device: Device, blueprint: AttentionBlueprint) -> float:
    return _of_instruction(device, blueprint.tile_matmul).estimate(problem, device, blueprint)


def geometry_of(
    problem: AttentionProblem, device: Device, blueprint: AttentionBlueprint
) -> Geometry:
    return _of_instruction(device, blueprint.tile_matmul).Geometry(problem, blueprint, device)


def _of_instruction(device: Device, kind: TileMatmulKind | None) -> ModuleType:
    return sm90 if (kind is TileMatmulKind.WGMMA if kind else device.arch.has_wgmma) else sm80


def sums_keys_and_values_together(problem: AttentionProblem) -> bool:
    """Whether dK and dV both fit in registers, beside the narrowest S and dP. On any GPU."""
    if problem.why_no_kernel():
        return True
    columns = (
        sum(head_width(problem.sizes[dim]) for dim in "de")
        + (2 + (problem.parts > 2)) * sm90.COLUMNS[0]
    )
    return WGMMA.m * columns // WARPGROUP_THREADS <= WGMMA.max_accumulator_registers


def why_in_chunks(problem: AttentionProblem, device: Device) -> str | None:
    """Why XLA serves the problem, a few queries at a time, so that its memory is linear still."""
    how = "XLA takes a few queries at a time"
    if Problem.why_no_kernel(problem) or problem.dtype not in FLOATS:
        return None
    if problem.why_no_kernel():
        is_wide = max(problem.sizes[c] for c in "de") > MAX_HEAD_DIM
        return f"{problem.why_no_kernel()}; {how}" if is_wide and problem.parts > 1 else None
    if isinstance(problem, DerivativeProblem) and set(problem.wrt) & set(TABLES):
        return f"score_mod indexes an array by more than one of q, kv and kv - q; {how}"
    # The gradients go together: a kernel's must not start from XLA's statistics.
    largest = problem
    if isinstance(problem, DerivativeProblem) and not problem.is_tangent:
        largest = problem.giving(("query",), [problem.axes("query")], ["float32"])
    own = _of_instruction(device, None)
    smallest = AttentionBlueprint(
        block_queries=own.ROWS[0], block_keys=own.COLUMNS[0], pipeline_depth=1
    )
    if geometry_of(largest, device, smallest).shared_memory_bytes > device.arch.shared_memory_bytes:
        return f"a block of its operands does not fit in shared memory; {how}"
    return None
