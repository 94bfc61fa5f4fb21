"""Parses the command line."""

import argparse
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import jax

from cubek_jax._cli import bench, check


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    use_cpu_without_a_driver()
    if arguments.command == "check":
        return check.main(only=arguments.only, timeout=arguments.timeout)
    return bench.main(
        only=arguments.only,
        timeout=arguments.timeout,
        compile_only=arguments.compile_only,
        json_path=arguments.json,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cubek-jax", description="Checks and times the kernels.")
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
