"""Parses the command line."""

import argparse
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from cubek_jax._cli import bench, check, output, plan, tune
from cubek_jax._cli.arguments import PLAN_HELP, add_device, positive_integer, seconds
from cubek_jax._cli.pool import runs
from cubek_jax._core import ITEMSIZE

_SUMMARIES = {
    "check": "compare every kernel family with float64, on the GPU or else on the CPU",
    "bench": "time the kernels beside their peers, on the GPU",
    "plan": "show the blueprint for a shape, the runners-up and the refusals; needs no GPU",
    "tune": "tune the benchmark's shapes on the GPU, and add them to a tuning file",
}
_SECONDS: dict[str, Any] = {"type": seconds, "metavar": "SECONDS"}
_FILE: dict[str, Any] = {"type": Path, "metavar": "FILE"}
_SWITCH: dict[str, Any] = {"action": "store_true"}


def main(argv: Sequence[str] | None = None) -> int:
    arguments, rest = (parser := _parser()).parse_known_args(argv)
    if rest and (arguments.command != "plan" or any(x.startswith("-") for x in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    use_cpu_without_a_driver()
    try:
        if (command := vars(arguments).pop("command")) == "plan":
            return plan.main(**vars(arguments) | {"words": arguments.words + rest})
        module = {"check": check, "bench": bench, "tune": tune}[command]
        return module.main(runs.Options(**vars(arguments)))
    except output.UsageError as error:
        output.say(str(error), is_red=True, stderr=True)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cubek-jax", description="Plans, checks, times and tunes the kernels."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    checking, timing, planning, tuning = (
        # A flag that is not given is left out, and so takes the command's own default.
        commands.add_parser(name, help=text, description=text, argument_default=argparse.SUPPRESS)
        for name, text in _SUMMARIES.items()
    )
    _add_plan_arguments(planning)
    hang = (
        f"count a running call as hung after this long (default: {runs.GPU_RUN_SECONDS:g} on a "
        f"GPU, {runs.COMPILE_SECONDS:g} on a CPU); several timed calls in a row get more"
    )
    slow = f"the same for the compiler (default: {runs.COMPILE_SECONDS:g}, or a longer --timeout)"
    for flag in checking.add_argument, timing.add_argument, tuning.add_argument:
        flag("--only", metavar="TEXT", help="run the cases whose names contain TEXT")
        flag("--timeout", **_SECONDS, help=hang)
        flag("--compile-timeout", **_SECONDS, help=slow)
    for flag in checking.add_argument, timing.add_argument:
        flag("--budget", **_SECONDS, help="stop after this long; the most telling cases go first")
        flag("--results", **_FILE, help="add results to FILE (default: cubek-jax-COMMAND.jsonl)")
        flag("--resume", **_SWITCH, help="reuse results from the same code, JAX and device")
        flag("--jobs", type=positive_integer, metavar="N", help="use N worker processes")

    checking.add_argument("--large", **_SWITCH, help="emulate GPU-sized cases too (minutes each)")
    add_device(checking, "emulate this GPU, even if there is one")

    flag = timing.add_mutually_exclusive_group().add_argument
    flag("--json", **_FILE, help="write the results to FILE too")
    flag("--compile-only", **_SWITCH, help="only build every case; needs no GPU")
    add_device(timing, "the GPU to build for (default: h100)")
    timing.add_argument("--report", **_FILE, help="write Markdown with plots")

    flag = tuning.add_argument
    flag("file", type=Path, nargs="?", default="tuning.json", help="default: %(default)s")
    flag("--budget", **_SECONDS, default=30.0, help="for each case (default: %(default)s)")
    flag("--keep-losers", **_SWITCH, help="store every candidate's time")
    flag("--replay", **_SWITCH, help="compare the selector with the file's times; needs no GPU")
    return parser


def _add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = PLAN_HELP
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    flag, names = parser.add_argument, plan.operations()
    flag("operation", choices=[*names, *plan.ALIASES], metavar="OPERATION", help="%(choices)s")
    flag("words", nargs="+", metavar="ARGUMENT", help="sizes or arguments, as shown below")
    add_device(parser, "the GPU to plan for (default: h100)")
    flag("--gradients", **_SWITCH, help="plan the backward pass too")
    flag("--dtype", choices=ITEMSIZE, metavar="DTYPE", help="goes with sizes (default: bfloat16)")
    flag("--precision", choices=("default", "highest"))
    flag("--op", choices=names, metavar="NAME", help="the kind of reduce or softmax")
    flag("--axis", type=int, help="the axis of a reduction or softmax (default: the last)")
    flag("--batch", type=positive_integer, help="give matmul this many pairs of matrices")
    flag("--keys", type=positive_integer, help="give attention this many keys")
    flag("--key-heads", type=positive_integer, help="give attention this many key heads")
    flag("--causal", **_SWITCH, dest="is_causal", help="make attention causal")


def use_cpu_without_a_driver() -> None:
    """Selects the CPU if there is no GPU, or JAX's CUDA plugin would fail with a traceback."""
    has_driver = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    if not has_driver and not os.environ.get("JAX_PLATFORMS"):
        os.environ["JAX_PLATFORMS"] = "cpu"  # Worker processes inherit this.
        jax.config.update("jax_platforms", "cpu")
