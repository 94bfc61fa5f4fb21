"""Packs documents of text into rows of bytes, with no padding."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from llama import Batch

VOCABULARY = 256
BOUNDARY = b"\0"  # It is a document's first token, and its last label.


def documents(files: Sequence[Path], separator: bytes) -> list[bytes]:
    pieces = (x.strip() for file in files for x in file.read_bytes().split(separator))
    return [x for x in pieces if x]


def batches(texts: Sequence[bytes], rows: int, length: int) -> Iterator[Batch]:
    """Shuffles the documents for each epoch. One that overruns a row goes on in the next."""
    stream, size = _shuffled(texts), rows * length
    pending = np.zeros((len(Batch._fields), 0), np.int32)
    while True:
        parts, count = [pending], pending.shape[1]
        while count < size:
            parts.append(next(stream))
            count += parts[-1].shape[1]
        # The rest of a long document is not copied again for each batch.
        taken, pending = np.split(np.concatenate(parts, 1) if parts[1:] else pending, [size], 1)
        batch = Batch(*taken.reshape(-1, rows, length))
        yield batch._replace(segment_ids=(batch.positions == 0).cumsum(1, np.int32))


def _shuffled(texts: Sequence[bytes]) -> Iterator[np.ndarray]:
    """Yields each document's fields. The seeds are fixed, so every host makes the same batches."""
    for epoch in itertools.count():
        for number in np.random.default_rng(epoch).permutation(len(texts)):
            ids = np.frombuffer(BOUNDARY + texts[number] + BOUNDARY, np.uint8)
            positions = np.arange(len(ids) - 1)
            yield np.int32(Batch(ids[:-1], ids[1:], np.zeros_like(positions), positions))
