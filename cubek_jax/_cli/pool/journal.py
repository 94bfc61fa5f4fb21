"""Keeps the results file, which gets a line of JSON as each case ends."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

import cubek_jax as ck
from cubek_jax._cli.output import UsageError, saving

type Row = dict[str, Any]  # A row has a "name", and a result, an "error" or why it was "skipped".

_OPENING = b'{"setup": '


def setup() -> dict[str, Any]:
    """Returns what every result depends on. It opens the device, so only a worker may call it."""
    device = jax.local_devices()[0]
    return {
        "code": digest_of(Path(ck.__file__).parent),
        "jax": jax.__version__,
        "device": device.device_kind,
        "sms": getattr(device, "core_count", None),
        "platform": device.client.platform_version,
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
    }


def digest_of(package: Path) -> str:
    sources = [(x.relative_to(package).as_posix(), x.read_bytes()) for x in package.rglob("*.py")]
    return hashlib.sha256(repr(sorted(sources)).encode()).hexdigest()[:16]


class Journal:
    """Reads and adds the rows of one setup. Rows of other setups stay in the file."""

    def __init__(self, path: Path, setup: Mapping[str, Any]) -> None:
        self.path, self._setup = path, setup
        with saving(path), path.open("ab+") as file:
            file.seek(0)
            self._lines = file.read().split(b"\n")
            if not all(_OPENING.startswith(line[: len(_OPENING)]) for line in self._lines):
                raise UsageError(f"{path} is not a results file; give --results another")
            if self._lines[-1]:  # A run was killed as it wrote.
                file.write(b"\n")

    def earlier_rows(self) -> dict[str, Row]:
        """Returns the latest row of each case."""
        rows = {}
        for line in self._lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                if row.pop("setup") == self._setup:
                    rows[row["name"]] = row
        return rows

    def add(self, row: Row) -> None:
        with saving(self.path), self.path.open("a") as file:
            file.write(json.dumps({"setup": self._setup} | row) + "\n")
