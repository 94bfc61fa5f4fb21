"""Parses the command line."""

import argparse
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import jax

from cubek_jax._cli import bench, check, output, plan, tune


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    use_cpu_without_a_driver()
    if arguments.command == "check":
        return check.main(only=arguments.only, timeout=arguments.timeout)
    if arguments.command == "plan":
        return plan.main(arguments)
    if arguments.command == "tune":
        return tune.main(
            arguments.file,
            only=arguments.only,
            timeout=arguments.timeout,
            budget=arguments.budget,
            keeps_losers=arguments.keep_losers,
            replay=arguments.replay,
        )
    if arguments.compile_only and arguments.report:
        return output.refuse("--compile-only times nothing, so there is no --report to write.")
    return bench.main(
        only=arguments.only,
        timeout=arguments.timeout,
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
            default=120.0,
            metavar="SECONDS",
            help="count a running case as hung after this long (default: %(default)s)",
        )
        return added

    command(
        "check",
        "compare every kernel family with float64, on a Hopper GPU or else in the interpreter",
    )
    timing = command("bench", "time the kernels beside their peers, on a Hopper GPU")
    either = timing.add_mutually_exclusive_group()
    either.add_argument("--json", type=Path, metavar="FILE", help="write the results to FILE too")
    either.add_argument(
        "--compile-only", action="store_true", help="build every case for an H100; needs no GPU"
    )
    timing.add_argument("--report", type=Path, metavar="FILE", help="write Markdown with plots")
    summary = "show the blueprint for a shape, the runners-up and the refusals; needs no GPU"
    plan.add_arguments(commands.add_parser("plan", help=summary, description=summary))
    tuning = command("tune", "tune the benchmark's shapes on a Hopper GPU, into a tuning file")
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
