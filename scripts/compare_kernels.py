"""Records the machine code of the kernels in `bench` and `check`, to compare two checkouts.

    python scripts/compare_kernels.py record before.json
    python scripts/compare_kernels.py record after.json
    python scripts/compare_kernels.py compare before.json after.json

`record --device a100` compiles for another GPU than the H100. Neither command needs a GPU.
`compare` fails if a main loop is longer, a kernel spills more, or a case has other kernels.
"""

import argparse
import functools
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
from cubek_jax._arch import DEVICES, Device, device_named
from cubek_jax._cli.cases.case import OURS
from cubek_jax._cli.cases.catalog import bench_cases, cases_for, check_cases
from cubek_jax._cli.check import forward_and_backward
from cubek_jax._cli.pool.runs import cores

# A main loop is found by an instruction in it: wgmma, mma.sync, a TMA copy, an FMA or a load.
MARKS = "HGMMA", "QGMMA", "IGMMA", "HMMA", "QMMA", "IMMA", "UTMALDG", "FFMA", "LDG"

type Record = dict[str, list[dict[str, Any]]]


def shortest_loop(machine_code: str, holding: str = "HGMMA") -> list[str]:
    """Returns the instructions of the shortest loop that contains `holding`, or an empty list."""
    lines = machine_code.splitlines()
    labels = {line.rstrip(":"): at for at, line in enumerate(lines) if line.startswith(".L_")}
    jumps = [(at, re.search(r"BRA.*\((\.L_\w+)\)", line)) for at, line in enumerate(lines)]
    loops = ["\n".join(lines[labels[jump[1]] : at + 1]) for at, jump in jumps if jump]
    body = min((x for x in loops if holding in x and "EXIT" not in x), key=len, default="")
    return _instructions(body)


def _instructions(listing: str) -> list[str]:
    return re.findall(r"/\*\w+\*/\s+(.*\S)", listing)


@functools.cache
def cases(device: Device) -> dict[str, tuple[Callable[..., Any], Sequence[Any]]]:
    timed = cases_for(bench_cases, device).values()
    found = {x.name: (x.contenders[OURS][0], x.inputs) for x in timed}
    for x in check_cases():
        if device.arch.has_wgmma or not x.needs_hopper:
            inputs = jax.eval_shape(x.ours, *x.inputs), *x.inputs
            found[f"check {x.name}"] = forward_and_backward(x.ours, x.has_gradients), inputs
    return found


def kernels_of(case: str, device: str) -> list[dict[str, Any]]:
    function, inputs = cases(device_named(device))[case]
    with ck.implementation("kernel", device=device):
        module = jax.jit(function).trace(*inputs).lower(lowering_platforms=("cuda",)).compiler_ir()
    reports = (
        ck.testing._report(x, device) for x in ck.testing._set_kernels_aside(module).values()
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


def record(only: str, device: str, jobs: int) -> Record:
    names = [name for name in cases(device_named(device)) if only in name]
    if not names:
        sys.exit(f"No case for the {device} has {only!r} in its name.")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        kernels = pool.map(functools.partial(kernels_of, device=device), names)
        return dict(zip(names, kernels, strict=True))


def compare(before: Record, after: Record) -> int:
    """Prints what changed in the cases of `after`, and returns how many figures are worse."""
    same = total = worse = 0
    for case, kernels in sorted(after.items()):
        if [x["name"] for x in kernels] != [x["name"] for x in before.get(case, ())]:
            print(f"WORSE  {case}: other kernels")
            worse += 1
            continue
        for old, new in zip(before[case], kernels, strict=True):
            same, total = same + (old["digest"] == new["digest"]), total + 1
            for figure in (x for x in old if x != "digest" and old[x] != new[x]):
                worse += (is_worse := new[figure] > old[figure])
                change = f"{new['name']}: {figure} {old[figure]} -> {new[figure]}"
                print(f"{'WORSE' if is_worse else 'better':6} {case}, {change}")
    print(f"{same} of {total} kernels are unchanged, and {worse} figures are worse.")
    return worse


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    actions = parser.add_subparsers(dest="action", required=True)
    recording = actions.add_parser("record")
    recording.add_argument("file", type=Path)
    recording.add_argument("--only", default="", help="record the cases whose names contain this")
    recording.add_argument("--device", default="h100", choices=DEVICES, help="default: h100")
    recording.add_argument("--jobs", type=int, default=cores(), help="default: one for each core")
    actions.add_parser("compare").add_argument("files", type=Path, nargs=2)
    options = parser.parse_args()
    if options.action == "compare":
        return int(bool(compare(*(json.loads(x.read_text()) for x in options.files))))
    kernels = record(options.only, options.device, options.jobs)
    options.file.write_text(json.dumps(kernels, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
