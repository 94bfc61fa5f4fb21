"""Draws docs/memory.svg: a training step's temporary memory against its length. It needs no GPU."""

import sys
from typing import Any

from matplotlib import pyplot, rc_context

import cubek_jax as ck
from cubek_jax._cli.cases.models.language_model import Model
from cubek_jax._cli.cases.plain import JAX

LENGTHS = 2048, 4096, 8192, 16384, 32768
H100_GIB = 80 * 10**9 / 2**30


def temporary_gib(ops: Any, length: int) -> float:
    model = Model(layers=2, length=length)
    return ck.testing.compile_for(model.training_step(ops), *model.inputs).temporary_bytes / 2**30


def main(path: str = "docs/memory.svg") -> None:
    figure, axes = pyplot.subplots(figsize=(6, 3.4), layout="constrained")
    for name, ops in ("Plain XLA", JAX), ("cubek_jax", ck):
        sizes = [temporary_gib(ops, length) for length in LENGTHS]
        print(name, {n: f"{size * 1024:,.0f} MiB" for n, size in zip(LENGTHS, sizes, strict=True)})
        axes.loglog(LENGTHS, sizes, "o-", label=name)
        for length, size in zip(LENGTHS, sizes, strict=True):
            axes.annotate(
                f"{size:.3g}", (length, size), (0, 6), textcoords="offset points", ha="center"
            )
    axes.axhline(H100_GIB, color="grey", linestyle=":", label="All of an H100")
    axes.minorticks_off()
    axes.margins(0.06, 0.12)
    axes.set_xticks(LENGTHS, [f"{length:,}" for length in LENGTHS])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Tokens", ylabel="Temporary memory, GiB")
    axes.set_title("Loss and gradients of two Llama 3 8B layers and the head", fontsize=10)
    axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
