"""Counts the bytes that one device of a compiled program sends to the others.

A collective counts as the least that each device must send, which is what a ring sends. Among n
devices, that is (n - 1) / n of the whole array for a gather, a reduce-scatter or an all-to-all, and
twice that for an all-reduce. A ragged all-to-all counts as if its whole input were evenly spread.

To have `bench --compile-only` hold a case to a limit, give the `BenchCase` an `axis_type` and a
`sharded=Sharded(...)`, and list it in `counted_cases`. Tests may call `bytes_sent` on any HLO.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from cubek_jax._cli.timed.traffic import ARRAY, INSTRUCTION, nbytes_of

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_CALLED = re.compile(r"\b(?:calls|to_apply|body|condition)=%([\w.-]+)")
_BRANCHES = re.compile(r"(?:true_computation|false_computation)=\S+|branch_computations=\{.*?\}")
_NAME = re.compile(r"%([\w.-]+)")
# Each gives the multiple of its operands that a device sends, in a group of n.
_SHARES: dict[str, Callable[[int], float]] = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: n - 1,
    "reduce-scatter": lambda n: (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "ragged-all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
    "collective-broadcast": lambda n: 1,
    "send": lambda n: 1,
}


class Exchange(NamedTuple):
    kind: str
    types: tuple[str, ...]  # These are the arrays that go in, such as "bf16[8,128]".
    nbytes: int  # One device sends this much each time.
    times: int = 1
    is_open: bool = False  # It is in a loop of unknown length, of which one turn is counted.


def bytes_sent(hlo: str) -> int:
    return _total(exchanges(hlo))


def exchanges(hlo: str) -> list[Exchange]:
    """Lists the collectives that run. Of a conditional, it takes the branch that sends the most."""
    found = _COMPUTATION.findall(hlo)
    (entry,) = (name for is_entry, name, _ in found if is_entry)
    devices = re.search(r"num_partitions=(\d+)", hlo)
    bodies = {name: body for _, name, body in found}
    return list(_in_computation(bodies, entry, int(devices[1]) if devices else 1))


def _in_computation(bodies: Mapping[str, str], name: str, devices: int) -> Iterator[Exchange]:
    def inside(name: str) -> list[Exchange]:
        return list(_in_computation(bodies, name, devices))

    types: dict[str, str] = {}
    for line in bodies[name].splitlines():
        if not (found := INSTRUCTION.search(line)):
            continue
        types[found["name"]], kind = found["type"], found["op"].removesuffix("-start")
        if kind in _SHARES:
            reads = _NAME.findall(found["reads"])[: 1 if kind == "ragged-all-to-all" else None]
            arrays = [x for read in reads for x in ARRAY.finditer(types[read])]
            nbytes = sum(map(nbytes_of, arrays)) * _SHARES[kind](_group_size(line, devices))
            yield Exchange(kind, tuple(x[0] for x in arrays), round(nbytes))
        elif kind == "conditional":
            yield from max(
                map(inside, _NAME.findall(" ".join(_BRANCHES.findall(line)))), key=_total
            )
        elif kind == "while":
            trips = re.search(r'"known_trip_count":\{(?:"n":"(\d+)")?', line)
            for x in (x for called in _CALLED.findall(line) for x in inside(called)):
                times = x.times * (int(trips[1] or 0) if trips else 1)
                yield x._replace(times=times, is_open=x.is_open or not trips)
        elif not kind.endswith(("-done", "-update")):
            yield from (x for called in _CALLED.findall(line) for x in inside(called))


def _group_size(line: str, devices: int) -> int:
    """Reads `replica_groups`, which XLA prints as lists, as a table's shape, or as mesh axes."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if table := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(table[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"'([^']*)'=(\d+)", mesh[1]))
        axes = re.findall(r"'([^']*)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    if re.search(r"replica_groups=(?!\{\})", line):
        raise RuntimeError(f"cannot read the groups of {line[:300]}")
    return devices


def _total(found: list[Exchange]) -> int:
    return sum(x.nbytes * x.times for x in found)
