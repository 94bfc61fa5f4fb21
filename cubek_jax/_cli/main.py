"""Parses the command line."""

import argparse
import dataclasses
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import jax

from cubek_jax._arch import device_named
from cubek_jax._cli import bench, check, output, plan, plan_calls, tune
from cubek_jax._cli.arguments import add_device, positive_integer
from cubek_jax._cli.pool import runs
from cubek_jax._cli.pool.journal import CannotSaveError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    use_cpu_without_a_driver()
    if arguments.command == "plan":
        return plan.main(arguments)
    flags = {field.name for field in dataclasses.fields(runs.Options)}
    options = runs.Options(**{k: v for k, v in vars(arguments).items() if k in flags})
    try:
        return _run_cases(arguments, options)
    except CannotSaveError as error:
        return output.refuse(str(error))


def _run_cases(arguments: argparse.Namespace, options: runs.Options) -> int:
    if arguments.command == "check":
        return check.main(options, device=arguments.device)
    if arguments.command == "tune":
        return tune.main(
            arguments.file, options, keeps_losers=arguments.keep_losers, replay=arguments.replay
        )
    if arguments.compile_only and arguments.report:
        return output.refuse("--compile-only times nothing, so there is no --report to write.")
    if arguments.device and not arguments.compile_only:
        return output.refuse("--device goes with --compile-only; bench times the local GPU.")
    return bench.main(
        options,
        device=device_named(arguments.device or "h100"),
        compile_only=arguments.compile_only,
        json_path=arguments.json,
        report_path=arguments.report,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cubek-jax", description="Plans, checks, times and tunes the kernels."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.add_argument(
            "--only", default="", metavar="TEXT", help="run the cases whose names contain TEXT"
        )
        added.add_argument(
            "--timeout",
            type=_seconds,
            metavar="SECONDS",
            help="count a running call as hung after this long (default: "
            f"{runs.GPU_RUN_SECONDS:g} on a GPU, {runs.COMPILE_SECONDS:g} on a CPU); several timed "
            "calls in a row get more",
        )
        added.add_argument(
            "--compile-timeout",
            type=_seconds,
            metavar="SECONDS",
            help=f"the same for the compiler (default: {runs.COMPILE_SECONDS:g}, or --timeout "
            "if that is longer)",
        )
        return added

    checking = command(
        "check",
        "compare every kernel family with float64, on the GPU or else on the CPU",
    )
    timing = command("bench", "time the kernels beside their peers, on the GPU")
    for each in checking, timing:
        _add_run_arguments(each)
    checking.add_argument(
        "--large",
        action="store_true",
        help="emulate the cases that are meant for a GPU too; each takes minutes, or longer",
    )
    either = timing.add_mutually_exclusive_group()
    either.add_argument("--json", type=Path, metavar="FILE", help="write the results to FILE too")
    either.add_argument(
        "--compile-only", action="store_true", help="only build every case; needs no GPU"
    )
    add_device(checking, "emulate this GPU, even if there is one")
    add_device(timing, "the GPU to build for (default: h100)")
    timing.add_argument("--report", type=Path, metavar="FILE", help="write Markdown with plots")
    summary = "show the blueprint for a shape, the runners-up and the refusals; needs no GPU"
    plan_calls.add_operations(commands.add_parser("plan", help=summary, description=summary))
    tuning = command("tune", "tune the benchmark's shapes on the GPU, into a tuning file")
    tuning.add_argument(
        "file",
        type=Path,
        nargs="?",
        default="tuning.json",
        help="added to if it exists (default: %(default)s)",
    )
    tuning.add_argument(
        "--budget",
        type=_seconds,
        default=30.0,
        metavar="SECONDS",
        help="for each case (default: %(default)s)",
    )
    tuning.add_argument("--keep-losers", action="store_true", help="store every candidate's time")
    tuning.add_argument(
        "--replay", action="store_true", help="hold the selector against the file; needs no GPU"
    )
    return parser


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget",
        type=_seconds,
        default=math.inf,
        metavar="SECONDS",
        help="stop after this long; the most telling cases go first",
    )
    parser.add_argument(
        "--results",
        type=Path,
        metavar="FILE",
        help="add each result to FILE (default: cubek-jax-COMMAND.jsonl)",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="skip the cases that have a result from the same code, JAX and device",
    )
    parser.add_argument(
        "--jobs",
        type=positive_integer,
        metavar="N",
        help="worker processes (default: from the cores)",
    )


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) <= 86_400:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 86400")


def use_cpu_without_a_driver() -> None:
    """With no GPU, JAX's CUDA plugin prints a traceback and cannot compile, unless told this."""
    has_driver = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    if not has_driver and not os.environ.get("JAX_PLATFORMS"):
        os.environ["JAX_PLATFORMS"] = "cpu"  # For worker processes.
        jax.config.update("jax_platforms", "cpu")
