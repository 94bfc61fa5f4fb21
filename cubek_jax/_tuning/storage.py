"""Reads and writes the tuning file, which is versioned JSON. Reading it runs no code from it."""

import dataclasses
import json
import math
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from cubek_jax._core import AutotuneLevel, TileMatmulKind, TilingScheme
from cubek_jax._runtime.define import OPERATIONS
from cubek_jax._runtime.tuning_keys import Entry, Key, Table, Timing
from cubek_jax.errors import TuningFileError

FORMAT, VERSION = "cubek_jax tuning", 1
MAX_BYTES = 64 * 10**6

_NESTED: dict[str, Any] = {"tiling": lambda x: TilingScheme(**x), "tile_matmul": TileMatmulKind}


def save(table: Table, path: Path) -> None:
    """Replaces the file in one step, so that a reader never sees part of it."""
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("xb") as file:
            file.write(encode(table))
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def load(path: Path) -> Table:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    try:
        return decode(data)
    except ValueError as error:
        raise TuningFileError(f"{path} cannot be loaded: {error}") from None


def encode(table: Table) -> bytes:
    """Writes one entry a line, in a fixed order, so that two files are easy to compare."""
    lines = sorted(json.dumps(_entry_fields(x), default=lambda x: x.value) for x in table.entries)
    entries = ",\n".join(lines)
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [\n{entries}\n]}}\n'.encode()


def decode(data: bytes) -> Table:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES // 10**6} MB, which no tuning file is")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is cut short, or is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it is not a tuning file, as its "format" is not "{FORMAT}"')
    version, entries = document.get("version"), document.get("entries")
    if type(version) is int and version > VERSION:
        raise ValueError(f"its version, {version}, is newer than {VERSION}; upgrade cubek_jax")
    if version != VERSION or not isinstance(entries, list):
        raise ValueError(f'it needs "version": {VERSION} and a list of "entries"')
    return Table.of(_entry(number, fields) for number, fields in enumerate(entries, 1))


def _entry_fields(entry: Entry) -> dict[str, Any]:
    def timing(x: Timing) -> dict[str, Any]:
        fields = {k: v for k, v in dataclasses.asdict(x.blueprint).items() if v is not None}
        return {"blueprint": fields, "seconds": x.seconds}

    others: dict[str, Any] = {"xla_seconds": x} if (x := entry.xla_seconds) < math.inf else {}
    others |= {"candidates": list(map(timing, entry.candidates))} if entry.candidates else {}
    return entry.key._asdict() | {"timed_sizes": entry.timed_sizes} | timing(entry.winner) | others


def _entry(number: int, fields: Any) -> Entry:
    kinds = {operation.name: operation.blueprint_type for operation in OPERATIONS.values()}
    try:
        op, device, layout = (_typed(fields, name, str) for name in ("op", "device", "layout"))
        if op not in kinds:
            raise ValueError(f"op {op!r} is not one of {sorted(kinds)}")
        sizes, timed_sizes = (tuple(_typed(fields, x, list)) for x in ("sizes", "timed_sizes"))
        if any(type(size) is not int for size in sizes + timed_sizes):
            raise ValueError(f"sizes must be integers, got {sizes} and {timed_sizes}")
        key = Key(op, device, layout, sizes, AutotuneLevel(fields["level"]))
        winner, *others = (_timing(kinds[op], x) for x in (fields, *fields.get("candidates", ())))
        xla_seconds = _seconds(fields, "xla_seconds") if "xla_seconds" in fields else math.inf
    except KeyError as error:
        raise ValueError(f"entry {number} lacks {error}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"entry {number}: {error}") from None
    return Entry(key, timed_sizes, winner, tuple(others), xla_seconds)


def _timing(kind: type, fields: Any) -> Timing:
    given = _typed(fields, "blueprint", dict)
    blueprint = kind(**{k: _NESTED[k](x) if k in _NESTED else x for k, x in given.items()})
    return Timing(blueprint, _seconds(fields, "seconds"))


def _seconds(fields: Any, name: str) -> float:
    if not 0 < (seconds := float(_typed(fields, name, int | float))) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {seconds}")
    return seconds


def _typed(fields: Any, name: str, kind: Any) -> Any:
    if not isinstance(fields[name], kind):
        raise ValueError(f"{name} cannot be {fields[name]!r}")
    return fields[name]
