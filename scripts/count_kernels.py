"""Counts what our main kernels execute in the emulator, beside JAX's own. It times nothing.

    JAX_PLATFORMS=cpu python scripts/count_kernels.py

A step is one 64 x 128 tile of scores, or 64 of a matmul's k for a 64 x 256 tile. Only the steps
that the result needs count, so a whole block on a causal diagonal counts for its visible half.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._cli.cases.attention import two_backward_kernels
from cubek_jax._cli.cases.case import with_gradients
from cubek_jax._compat.peers import hopper_attention_peer, hopper_matmul_peer
from cubek_jax._emulator.counts import Counts, counting
from cubek_jax._runtime import implementation

SMS, LENGTH, HEADS, DIM = 4, 2048, 1, 128
M, N, K = 512, 512, 4096


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    flops: float
    steps: float
    skipped: int = 0  # A backward case leaves out its first launch, the forward kernel.


def cases() -> Iterator[Case]:
    peer = functools.partial(hopper_matmul_peer, sm_count=SMS, warpgroups_along="N")
    for name, f in ("ours", ck.matmul), ("JAX's", functools.partial(peer, cluster_along="M")):
        yield Case(f"Matmul, {name}", f, [(M, K), (K, N)], 2 * M * N * K, M * N * K / 2**20)
    for is_causal in False, True:
        kind, shape = "Causal" if is_causal else "Plain", (1, LENGTH, HEADS, DIM)
        scores = HEADS * LENGTH * ((LENGTH + 1) / 2 if is_causal else LENGTH)
        flops, steps = 4 * scores * DIM, scores / (64 * 128)
        ours = functools.partial(ck.dot_product_attention, is_causal=is_causal)
        peer = functools.partial(hopper_attention_peer, is_causal=is_causal, block_keys=128)
        yield Case(f"{kind} forward, ours", ours, [shape] * 3, flops, steps)
        # JAX's causal kernel exits with a load in flight, which the emulator refuses.
        if not is_causal:
            yield Case(f"{kind} forward, JAX's", peer, [shape] * 3, flops, steps)
        backward = {"ours": ours, "our two kernels": two_backward_kernels(ours), "JAX's": peer}
        for name, f in list(backward.items())[: 2 if is_causal else 3]:
            step = functools.partial(with_gradients, f)
            yield Case(f"{kind} backward, {name}", step, [shape] * 4, 2.5 * flops, steps, 1)


def launches_of(case: Case) -> list[Counts]:
    random = np.random.default_rng(0)
    inputs = [(random.standard_normal(shape) / 4).astype(np.float16) for shape in case.shapes]
    with ck.implementation("emulate"):
        placement = replace(implementation.current(), device=H100.with_sms(SMS))
    with implementation.restored(placement), counting() as launches:
        run = functools.partial(ck.testing.emulate, case.function)
        jax.block_until_ready((run if "JAX's" in case.name else jax.jit(case.function))(*inputs))
    return launches[case.skipped :]


def main() -> None:
    print("| Kernel | PTX instructions a step | Tensor-core work | Bank conflicts |")
    print("|---|---|---|---|")
    for case in cases():
        launches = launches_of(case)
        # The last warpgroup is the producer.
        executed = sum(n for x in launches for _, n in sorted(x.instructions.items())[:-1])
        work = sum(x.tensor_flops for x in launches) / case.flops
        conflicts, passes = np.sum([(x.bank_conflicts, x.shared_passes) for x in launches], 0)
        figures = f"{executed / case.steps:,.0f} | {work:.2f} | {conflicts:,} in {passes:,}"
        print(f"| {case.name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
