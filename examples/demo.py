"""Plans, runs and compiles a small attention block and its gradient. Downloads nothing."""

import re
import sys

import jax
import numpy as np

import cubek_jax as ck
from attention_block import Weights, compare, our_block, training_step

HOPPER_INSTRUCTIONS = "HGMMA", "UTMALDG", "UTMASTG", "USETMAXREG", r"LDG?\.E\.128"


def random_batch(batch: int, tokens: int, width: int) -> tuple[Weights, np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
        return (random.standard_normal(shape) * scale).astype(jax.numpy.bfloat16)

    weights = {
        "ln_1.weight": normal(width),
        "ln_1.bias": normal(width, scale=0.1),
        "attn.c_attn.weight": normal(width, 3 * width, scale=width**-0.5),
        "attn.c_attn.bias": normal(3 * width, scale=0.1),
        "attn.c_proj.weight": normal(width, width, scale=width**-0.5),
        "attn.c_proj.bias": normal(width, scale=0.1),
    }
    return weights, normal(batch, tokens, width), np.ones((batch, tokens), bool)


def show_compiled(report: ck.testing.CompileReport) -> bool:
    """Returns whether every matmul is one of our kernels, and no kernel spills."""
    print(f"{'kernel':22} registers  spills  shared memory  instructions")
    for kernel in report.kernels:
        found = (re.search(pattern, kernel.machine_code) for pattern in HOPPER_INSTRUCTIONS)
        print(
            f"{kernel.name:22} {kernel.registers:9} {kernel.spill_bytes:7} "
            f"{kernel.shared_memory_bytes:14}  {' '.join(match[0] for match in found if match)}"
        )
    dots = len(re.findall(r" dot\(|__cublas", report.hlo))
    print(f"Matmuls left to XLA: {dots}. Temporary memory: {report.temporary_bytes} bytes.")
    return dots == 0 and not any(kernel.spill_bytes for kernel in report.kernels)


def main() -> int:
    inputs, step, succeeded = random_batch(2, 64, 128), training_step(our_block), True

    print("1. The plans for the block and its gradient\n")
    print(ck.explain(step, *inputs))

    print("\n2. The block against plain JAX\n")
    try:
        succeeded &= compare(*inputs)
    except ck.KernelUnavailableError as error:
        if jax.__version_info__ >= (0, 12):  # Before that, only the compiler can run kernels.
            raise
        print(f"Skipped: {error}")

    print("\n3. What the H100 compiler makes of it\n")
    try:
        succeeded &= show_compiled(ck.testing.compile_for(step, *inputs))
    except ck.testing.CompilerUnavailableError as error:
        print(f"Skipped: {error}")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
