"""Counts the bytes that a compiled program moves through device memory."""

import math
import re
from typing import NamedTuple

INSTRUCTION = re.compile(r"%(?P<name>\S+) = (?P<type>\(.*?\)|\S+) (?P<op>[\w-]+)\((?P<reads>.*?)\)")
ARRAY = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<shape>[\d,]*)\]")
_NO_LAUNCH = "parameter", "constant", "bitcast", "tuple", "get-tuple-element"


class Traffic(NamedTuple):
    nbytes: int
    launches: int


def traffic(hlo: str) -> Traffic:
    """Counts every launch's operands and results once, and the body of a loop only once.

    A conditional reads an index and an operand for each branch. Only the smallest branch counts.
    """
    sizes: dict[str, int] = {}
    moved = []
    for line in hlo.partition("\nENTRY ")[2].splitlines():
        if found := INSTRUCTION.search(line):
            arrays = list(ARRAY.finditer(found["type"]))
            has_workspace = "__cublas" in line and len(arrays) > 1
            sizes[found["name"]] = sum(map(nbytes_of, arrays[:-1] if has_workspace else arrays))
            if found["op"] not in _NO_LAUNCH:
                reads = [sizes[x] for x in set(re.findall(r"%([\w.-]+)", found["reads"]))]
                read = min(sorted(reads)[1:]) if found["op"] == "conditional" else sum(reads)
                moved.append(read + sizes[found["name"]])
    if not moved:
        raise RuntimeError("the compiled program has no launch to count")
    return Traffic(sum(moved), len(moved))


def nbytes_of(array: re.Match[str]) -> int:
    elements = math.prod(int(size) for size in array["shape"].split(",") if size)
    return elements * int(array["bits"] or 8) // 8
