"""Pre-trains a mixture of experts on packed text, split over data, context and experts.

The same model is trained in plain JAX beside it. The run fails if their first gradients or their
losses part, or if ours does not fall. On several hosts, give each the same arguments but --process.
"""

import argparse
import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax import P
from jax.experimental import multihost_utils

import cubek_jax as ck
import curves
import llama
import mixtral
import packing
from where import kernel_implementation

MANUAL = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
AXES = "data", "context", "experts"
CPU_DEVICES = 8
# Outside the experts' own layer, their axis is one more that splits the batch.
TOKENS = P(("data", "experts"), "context")
# These are the defaults for a GPU or XLA, and for kernels on a CPU.
SIZES = {"steps": (200, 8), "length": (256, 64), "width": (128, 64), "layers": (2, 1)}
TOLERANCE = 0.02  # The losses may differ by this share of the fall in plain JAX's.
LEAST_FALL = 0.05  # Ours must fall by this share. Batches differ by less, with no training.
GRADIENT_TOLERANCE = 0.2  # Rounding alone sends a few tokens to other experts.


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, default=MANUAL, help="the text; default: our manual")
    add("--separator", default="\n\n", help="what lies between documents; default: a blank line")
    add("--mesh", nargs=3, type=count, metavar=AXES, help="default: the other devices, 2, 2")
    add("--experts", type=count, default=8, help="default: 8")
    add("--rows", type=count, help="of a batch; default: one for each device of data and experts")
    for name, (usual, small) in SIZES.items():
        add(f"--{name}", type=count, help=f"default: {usual}, or {small} for kernels on a CPU")
    add("--learning-rate", type=float, help="the peak; default: 0.384 / width")
    ways = "auto", "kernel", "emulate", "interpret", "xla"
    add("--implementation", choices=ways, help="default: kernels, emulated if need be")
    add("--save", type=Path, metavar="FILE.npz", help="where the first host writes our weights")
    add = parser.add_argument_group("several hosts").add_argument
    add("--processes", type=count, default=1, help="how many there are")
    add("--process", type=int, help="which this is, from 0; Slurm and MPI tell JAX themselves")
    add("--coordinator", metavar="HOST:PORT", help="process 0's address; the same holds")
    return parser


def settle(options: argparse.Namespace) -> Iterator[str]:
    """Fills in the defaults that depend on the devices, and yields what is wrong with the sizes."""
    devices = jax.device_count()
    experts = math.gcd(devices, 2)
    context = math.gcd(devices // experts, 2)
    options.mesh = options.mesh or [devices // (context * experts), context, experts]
    data, context, experts = options.mesh
    options.rows = options.rows or data * experts
    options.implementation = options.implementation or kernel_implementation()
    for name, sizes in SIZES.items():
        if getattr(options, name) is None:
            setattr(options, name, sizes[options.implementation in ("emulate", "interpret")])
    if options.learning_rate is None:
        options.learning_rate = 0.384 / options.width

    if math.prod(options.mesh) != devices:
        yield f"--mesh {data} {context} {experts} must multiply to the {devices} devices"
    units = {"rows": data * experts, "length": context, "experts": experts}
    for name, unit in (units | {"width": mixtral.LEAST_WIDTH}).items():
        if getattr(options, name) % unit:
            yield f"--{name} must be a multiple of {unit}, got {getattr(options, name)}"
    if options.experts < mixtral.CHOICES:
        yield f"--experts must be at least {mixtral.CHOICES}, which each token chooses"
    if options.steps < 2:
        yield "--steps must be at least 2, to show that the loss falls"


class Run:
    """Holds one model's weights and its optimiser's state."""

    def __init__(self, objective: Callable[..., Any], weights: Any, optimizer: Any) -> None:
        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(weights: Any, state: Any, batch: llama.Batch) -> Any:
            gradients, losses = jax.grad(objective, has_aux=True)(weights, batch)
            changes, state = optimizer.update(gradients, state, weights)
            return optax.apply_updates(weights, changes), state, losses

        self.weights, self._state, self._step = weights, jax.jit(optimizer.init)(weights), step

    def train_on(self, batch: llama.Batch) -> tuple[float, float]:
        """Takes a step, and returns the cross-entropy and the load-balancing loss before it."""
        result = jax.block_until_ready(self._step(self.weights, self._state, batch))
        self.weights, self._state, (loss, imbalance) = result
        return float(loss), float(imbalance)

    @property
    def momentum(self) -> llama.Weights:
        """After one step, this is a multiple of the gradient."""
        return optax.tree.get(self._state, "mu")


def worst_gap(ours: llama.Weights, plain: llama.Weights) -> float:
    """The largest distance between two arrays, as a share of the norm of plain JAX's."""

    def gap(x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.tree.norm(x - y) / optax.tree.norm(y)

    gaps = jax.jit(functools.partial(jax.tree.map, gap))(ours, plain)
    return float(np.max(jax.tree.leaves(jax.device_get(gaps))))


def train(options: argparse.Namespace, texts: Sequence[bytes]) -> tuple[bool, llama.Weights]:
    """Returns whether the run passes, and our last weights."""
    config = mixtral.configured(packing.VOCABULARY, options.width, options.layers, options.experts)
    warm_up, peak = options.steps // 20, options.learning_rate
    rate = optax.warmup_cosine_decay_schedule(peak / 10, peak, warm_up, options.steps, peak / 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95))
    ours, plain = (functools.partial(mixtral.objective, ops, config) for ops in (ck, llama.PLAIN))
    # On Explicit axes plain JAX refuses to attend across shards, so XLA partitions that model.
    plain = jax.sharding.auto_axes(plain, out_sharding=P())
    initial = jax.jit(functools.partial(mixtral.initial, config))
    runs = [Run(objective, initial(), optimizer) for objective in (ours, plain)]

    tokens, losses = jax.NamedSharding(jax.sharding.get_mesh(), TOKENS), []
    batches = packing.batches(texts, options.rows, options.length)
    for number, whole in zip(range(1, options.steps + 1), batches, strict=False):
        # Every host packs the whole batch, and keeps the parts that its own devices need.
        parts = (jax.make_array_from_callback(x.shape, tokens, x.__getitem__) for x in whole)
        batch = llama.Batch(*parts)
        (loss, imbalance), (plain_loss, _) = (run.train_on(batch) for run in runs)
        losses.append([loss, plain_loss])
        if number == 1:
            gap = worst_gap(*(run.momentum for run in runs))
        if number == 1 or number % math.ceil(options.steps / 10) == 0:
            print(f"Step {number}: loss {loss:.4f}, load balance {imbalance:.3f}", flush=True)
    return passes(losses, gap), runs[0].weights


def passes(losses: Sequence[Sequence[float]], gradient_gap: float) -> bool:
    (ours, plain), (our_first, plain_first) = curves.tabulated(losses).T, losses[0]
    falls = ours[-1] < (1 - LEAST_FALL) * our_first
    gap, allowed = abs(ours - plain).max(), TOLERANCE * abs(plain_first - plain[-1])
    follows = gap <= allowed
    print(
        f"The loss {'falls' if falls else 'DOES NOT FALL'}, and "
        f"{'follows' if follows else 'DEPARTS from'} plain JAX's: "
        f"they differ by up to {gap:.4f}, and may by {allowed:.4f}."
    )
    agree = gradient_gap <= GRADIENT_TOLERANCE
    print(
        f"The first gradients {'agree' if agree else 'DISAGREE'}: "
        f"they differ by up to {gradient_gap:.1%}, and may by {GRADIENT_TOLERANCE:.0%}."
    )
    return bool(falls and follows and agree)


def save(weights: llama.Weights, file: Path) -> None:
    """Every host must call this, since each holds only some of the experts."""
    whole = multihost_utils.process_allgather(weights, tiled=True)
    if jax.process_index() == 0:
        np.savez(file, **{path[-1].key: x for path, x in jax.tree.leaves_with_path(whole)})


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    try:
        texts = packing.documents(options.files, options.separator.encode())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the documents: {error}")
    if not texts:
        parser.error("the files hold no text")
    if options.save and not options.save.parent.is_dir():
        parser.error(f"--save {options.save}: there is no folder {options.save.parent}")

    wanted = math.prod(options.mesh or [CPU_DEVICES])
    jax.config.update("jax_num_cpu_devices", math.ceil(wanted / options.processes))
    if options.processes > 1:
        jax.distributed.initialize(options.coordinator, options.processes, options.process)
    if faults := list(settle(options)):
        parser.error("; ".join(faults))

    mesh = jax.sharding.Mesh(
        np.reshape(jax.devices(), options.mesh), AXES, (jax.sharding.AxisType.Explicit,) * 3
    )
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere if jax.process_index() else sys.stdout),
    ):
        print(
            f"{len(texts):,} documents of {sum(map(len, texts)):,} bytes in all, in batches of "
            f"{options.rows} x {options.length}, under {options.implementation!r}\n"
            f"Mesh: {dict(mesh.shape)}, over {options.processes} process(es)",
            flush=True,
        )
        with jax.set_mesh(mesh), ck.implementation(options.implementation):
            has_passed, weights = train(options, texts)
        if options.save:
            save(weights, options.save)
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
