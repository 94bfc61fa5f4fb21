"""Records the machine code of the kernels in `bench` and `check`, to compare two checkouts.

    python scripts/compare_kernels.py record before.json
    python scripts/compare_kernels.py record after.json
    python scripts/compare_kernels.py compare before.json after.json

`compare` fails if a main loop is longer, a kernel spills more, or a case has other kernels.
"""

import argparse
import hashlib
import json
import multiprocessing
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._cli.cases.case import OURS
from cubek_jax._cli.cases.catalog import bench_cases, check_cases
from cubek_jax._cli.check import forward_and_backward

# What marks a consumer's main loop, a producer's, a unit tile's and a row kernel's.
MARKS = "HGMMA", "QGMMA", "IGMMA", "UTMALDG", "FFMA", "LDG"

type Record = dict[str, list[dict[str, Any]]]


def shortest_loop(machine_code: str, holding: str = "HGMMA") -> list[str]:
    """The instructions of the shortest loop that holds this one; none if no loop does."""
    lines = machine_code.splitlines()
    labels = {line.rstrip(":"): at for at, line in enumerate(lines) if line.startswith(".L_")}
    jumps = [(at, re.search(r"BRA.*\((\.L_\w+)\)", line)) for at, line in enumerate(lines)]
    loops = ["\n".join(lines[labels[jump[1]] : at + 1]) for at, jump in jumps if jump]
    body = min((x for x in loops if holding in x and "EXIT" not in x), key=len, default="")
    return _instructions(body)


def _instructions(listing: str) -> list[str]:
    return re.findall(r"/\*\w+\*/\s+(.*\S)", listing)


def cases() -> dict[str, tuple[Callable[..., Any], Sequence[Any]]]:
    found = {x.name: (x.contenders[OURS][0], x.inputs) for x in bench_cases(H100.sm_count)}
    for x in check_cases():
        inputs = jax.eval_shape(x.ours, *x.inputs), *x.inputs
        found[f"check {x.name}"] = forward_and_backward(x.ours, x.has_gradients), inputs
    return found


def kernels_of(function: Callable[..., Any], inputs: Sequence[Any]) -> list[dict[str, Any]]:
    with ck.implementation("kernel"):
        module = jax.jit(function).trace(*inputs).lower(lowering_platforms=("cuda",)).compiler_ir()
    reports = (
        ck.testing._report(x, "h100") for x in ck.testing._set_kernels_aside(module).values()
    )
    return [
        {
            "name": kernel.name,
            "digest": hashlib.sha256(repr(_instructions(kernel.machine_code)).encode()).hexdigest(),
            "spill bytes": kernel.spill_bytes,
            **{f"{x} loop": len(shortest_loop(kernel.machine_code, x)) for x in MARKS},
        }
        for kernel in reports
    ]


def _record_some(names: Sequence[str]) -> Record:
    every = cases()
    return {name: kernels_of(*every[name]) for name in names}


def record(only: str) -> Record:
    names, jobs = [name for name in cases() if only in name], multiprocessing.cpu_count()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        parts = pool.map(_record_some, [names[first::jobs] for first in range(jobs)])
        return {name: kernels for part in parts for name, kernels in part.items()}


def compare(before: Record, after: Record) -> int:
    """Prints what changed in the cases of `after`, and returns how many figures are worse."""
    same = total = worse = 0
    for case, kernels in sorted(after.items()):
        if [x["name"] for x in kernels] != [x["name"] for x in before.get(case, ())]:
            print(f"WORSE  {case}: other kernels")
            worse += 1
            continue
        for old, new in zip(before[case], kernels, strict=True):
            same, total = same + (old == new), total + 1
            for figure in (x for x in new if x != "digest" and old[x] != new[x]):
                worse += (is_worse := new[figure] > old[figure])
                change = f"{new['name']}: {figure} {old[figure]} -> {new[figure]}"
                print(f"{'WORSE' if is_worse else 'better':6} {case}, {change}")
    print(f"{same} of {total} kernels are unchanged, and {worse} figures are worse.")
    return worse


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--only", default="", help="record the cases whose names contain this")
    options = parser.parse_args()
    if options.action == "compare":
        return int(bool(compare(*(json.loads(x.read_text()) for x in options.files))))
    options.files[0].write_text(json.dumps(record(options.only), indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
