"""The attention kernels, and what each keeps on chip.

A kernel works on tiles of the scores. Their *rows* are what a thread block holds, and their
*columns* what it loops over: queries and keys, or for dK and dV the reverse. "cotangent" is dO.
"""

from dataclasses import dataclass, replace

from cubek_jax._ops.attention.problem import ALL_THREE, AttentionProblem, DerivativeProblem


@dataclass(frozen=True, kw_only=True)
class KernelSpec:
    results: tuple[str, ...]  # Accumulated in registers.
    # A step first multiplies these in pairs: the first two give S, and the second two dP.
    rows: tuple[str, ...]
    columns: tuple[str, str]
    reread: tuple[str, ...]  # The column operands that its last matmuls read, to add to `results`.
    is_scaled: bool = True  # Whether the scale multiplies dS.
    adds_dq: bool = False  # Whether each step also adds its part of dQ to device memory.

    @property
    def holds_keys(self) -> bool:
        return "key" in self.rows

    @property
    def needs_dp(self) -> bool:
        return len(self.rows) == 2

    @property
    def operands(self) -> tuple[str, ...]:
        return *self.rows, *self.columns


_Q_DO, _K_V = ("query", "cotangent"), ("key", "value")

FORWARD = KernelSpec(results=("out",), rows=("query",), columns=_K_V, reread=("value",))
DQ = KernelSpec(results=("dq",), rows=_Q_DO, columns=_K_V, reread=("key",))
DKV = KernelSpec(results=("dk", "dv"), rows=_K_V, columns=_Q_DO, reread=_Q_DO)
DKVQ = replace(DKV, adds_dq=True)  # The whole backward pass, in five matmuls.
# For heads so wide that dK and dV do not fit in registers together.
DK = KernelSpec(results=("dk",), rows=_K_V, columns=_Q_DO, reread=("query",))
DV = KernelSpec(results=("dv",), rows=("key",), columns=_Q_DO, reread=("cotangent",))
# A block owns one tile of the bias, and loops over the heads and examples that share it.
DBIAS = KernelSpec(results=("dbias",), rows=_Q_DO, columns=_K_V, reread=(), is_scaled=False)
DBIAS_PER_KEY = replace(DBIAS, rows=_K_V, columns=_Q_DO)

_BY_WRT = {
    ("query",): DQ,
    ("scaled_query",): replace(DQ, is_scaled=False),
    ("key", "value"): DKV,
    ALL_THREE: DKVQ,
    ("key",): DK,
    ("value",): DV,
}


def spec_for(problem: AttentionProblem) -> KernelSpec:
    if not isinstance(problem, DerivativeProblem):
        return FORWARD
    if problem.wrt == ("bias",):
        return DBIAS if "t" in problem.signature.output else DBIAS_PER_KEY
    return _BY_WRT[problem.wrt]
