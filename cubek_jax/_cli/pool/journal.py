"""The results file: one line of JSON for each case that has ended, added as it ends."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

import cubek_jax as ck

type Row = dict[str, Any]  # Has a "name". A case with no result has an "error", or is "skipped".

_OPENING = b'{"setup": '


class CannotSaveError(Exception):
    """Results cannot be written to a file."""


def default_path(command: str) -> Path:
    folder = "." if os.access(".", os.W_OK) else tempfile.gettempdir()
    return Path(folder, f"cubek-jax-{command}.jsonl")


def setup() -> dict[str, Any]:
    """All that a result depends on, beyond its case. It opens the device, so a worker calls it."""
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


@contextlib.contextmanager
def saving(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotSaveError(f"{path} cannot be written: {error.strerror}") from None


class Journal:
    """The rows of one setup. Those of others stay in the file, unread."""

    def __init__(self, path: Path, setup: Mapping[str, Any]) -> None:
        self.path, self._setup = path, setup
        with saving(path), path.open("ab+") as file:
            file.seek(0)
            self._lines = file.read().split(b"\n")
            if not all(_OPENING.startswith(line[: len(_OPENING)]) for line in self._lines):
                raise CannotSaveError(f"{path} is not a results file; give --results another")
            if self._lines[-1]:  # A run was killed as it wrote.
                file.write(b"\n")

    def earlier_rows(self) -> dict[str, Row]:
        """The latest of each case."""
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
