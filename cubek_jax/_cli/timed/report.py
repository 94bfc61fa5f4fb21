"""Shows the benchmark's results: on the terminal, and as Markdown with plots."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rich import box
from rich.table import Column, Table

from cubek_jax._cli.cases.case import MODEL_PREFIX, OURS, PEERS, STEP_SUFFIX, XLA
from cubek_jax._cli.output import say
from cubek_jax._cli.pool.journal import Row
from cubek_jax._cli.timed.timing import DEVICE_TIME
from cubek_jax._tuning.memory import gibibytes


def show(report: dict[str, Any]) -> None:
    name, *headings = _headings(report)
    table = Table(name, *(Column(text, justify="right") for text in headings), box=box.SIMPLE)
    for row in report["cases"]:
        table.add_row(*_cells(report, row))
    say("\n".join(_preamble(report)), table, "\n".join(_notes(report)))


def summary(row: Row) -> str:
    times = (f"{name} {seconds * 1e6:.1f} us" for name, seconds in row.get("seconds", {}).items())
    return f"{row['name']}: {_why_untimed(row) or ', '.join(times)}"


def write_markdown(report: dict[str, Any], path: Path, *, with_plots: bool) -> None:
    """Writes the report to `path`, and its plots to SVG files beside it."""
    headings = _headings(report)
    rows = [headings, ["---"] + ["--:"] * (len(headings) - 1)]
    rows += [_cells(report, row) for row in report["cases"]]
    parts = ["# Benchmark", *_preamble(report), "\n".join(f"| {' | '.join(x)} |" for x in rows)]
    parts.append("\n".join(f"- {note}" for note in _notes(report)))
    if with_plots and (timed := _timed(report)):
        ratios = {peer: [row["speedup"].get(peer) for row in timed] for peer in _peers(report)}
        shares = {OURS: [row["share_of_ceiling"] for row in timed]}
        for name, title, series in [
            ("speedup", "Speed-up over each peer; left of 1 is a loss", ratios),
            ("ceiling", "Share of the measured ceiling", shares),
        ]:
            image = path.with_name(f"{path.stem}-{name}.svg")
            _plot(image, title, [row["name"] for row in timed], series, is_log=name == "speedup")
            parts.append(f"![{title}]({quote(image.name)})")
    path.write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")


def _plot(
    path: Path, title: str, names: Sequence[str], series: dict[str, list[Any]], *, is_log: bool
) -> None:
    from matplotlib.figure import Figure  # It is an optional dependency.

    axes = (figure := Figure(figsize=(7, 1 + len(names) / 5))).subplots()
    for (label, values), marker in zip(series.items(), itertools.cycle("osD^v")):
        axes.plot(values, range(len(names)), marker, label=label)
    axes.axvline(1, color="black", linewidth=1)
    if is_log:
        axes.set_xscale("log", base=2)
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(title=title, ylim=(len(names), -1))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, bbox_inches="tight")


def _why_untimed(row: Row) -> str | None:
    return f"skipped, as {row['skipped']}" if "skipped" in row else row.get("error")


def _timed(report: dict[str, Any]) -> list[Row]:
    return [row for row in report["cases"] if "seconds" in row]


def _peers(report: dict[str, Any]) -> list[str]:
    return [peer for peer in PEERS if any(peer in row["seconds"] for row in _timed(report))]


def _preamble(report: dict[str, Any]) -> list[str]:
    ceilings = " and ".join(_tera(rate, unit) for unit, rate in report["ceilings"].items())
    return [
        f"{report['device']}, JAX {report['jax']}; medians of {DEVICE_TIME}",
        f"Measured ceilings: {ceilings}",
    ]


def _headings(report: dict[str, Any]) -> list[str]:
    peers = (f"{peer}, us (speed-up)" for peer in _peers(report))
    return ["case", "ours, us", *peers, "rate", "of ceiling"]


def _cells(report: dict[str, Any], row: Row) -> list[str]:
    if "seconds" not in row:
        return [row["name"], "failed" if "error" in row else "skipped"]
    micros = {name: f"{seconds * 1e6:.1f}" for name, seconds in row["seconds"].items()}
    ratios = {peer: f"{ratio:.2f}x" for peer, ratio in row["speedup"].items()}
    peers = (
        f"{micros[p]} ({ratios.get(p, 'other values')})" if p in micros else "-"
        for p in _peers(report)
    )
    share = f"{row['share_of_ceiling']:.0%}" if row["share_of_ceiling"] else "-"
    return [row["name"], micros[OURS], *peers, _tera(row["rate"], row["unit"]), share]


def _notes(report: dict[str, Any]) -> Iterator[str]:
    if report["not_run"]:
        yield f"{len(report['not_run'])} cases have not been run"
    models = [row for row in report["cases"] if row["name"].startswith(MODEL_PREFIX)]
    if speedups := [row["speedup"][XLA] for row in models if XLA in row.get("speedup", ())]:
        yield (
            f"Model matmuls against XLA, {len(speedups)} of {len(models)} timed: geometric mean "
            f"{statistics.geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x"
        )
    for row in *report["ceiling_runs"], *report["cases"]:
        if (note := _why_untimed(row) or row["timer"]) != DEVICE_TIME:
            yield f"{row['name']}: {note}"
        for name, size in row.get("peak_bytes", {}).items():
            yield f"{row['name']}: {name} peaks at {gibibytes(size)}"
        for peer, reason in row.get("left_out", {}).items():
            yield f"{row['name']}: {peer} was left out. {reason}"
        for peer, share in row.get("differs", {}).items():
            yield f"{row['name']}: {peer} gives other values than ours, by {share:.0%} of the norm"
    timed = {row["name"]: row for row in _timed(report)}
    for name, row in timed.items():
        step = timed.get(name + STEP_SUFFIX)
        if step and (seconds := step["seconds"][OURS] - row["seconds"][OURS]) > 0:
            rate = (step["work"] - row["work"]) / seconds
            yield f"{name}, backward alone: {_tera(rate, 'flop/s')}"
        unpacked = timed.get(re.sub(r", \d+ documents", "", name), row)
        if unpacked is not row:
            yield f"{name}: {row['rate'] / unpacked['rate']:.2f} of our rate without documents"


def _tera(rate: float, unit: str) -> str:
    return f"{rate / 1e12:.0f} TFLOP/s" if unit == "flop/s" else f"{rate / 1e12:.2f} TB/s"
