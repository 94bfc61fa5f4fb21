"""Lets a forward consumer take two slices of 64 rows in turn, against the same keys and values.

A block of 256 queries then loads half as much for each query, and needs no more registers for S.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from cubek_jax._backends.sm90.attention.consumer import Consumer
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._ops.attention.fused.scheduler import Block


@dataclass(frozen=True)
class Slice(Consumer):
    """Acts as the consumer of one slice, which `warpgroup` numbers among those of the block."""

    owner: Index  # This is the warpgroup that runs it.
    is_first: bool  # A warpgroup's first slice waits for each stage,
    is_last: bool  # and its last releases it.

    @classmethod
    def all_of(cls, consumer: Consumer) -> Sequence["Slice"]:
        count, owner = consumer.geometry.slices // consumer.geometry.consumers, consumer.warpgroup
        shared = {x.name: getattr(consumer, x.name) for x in fields(consumer)} | {"owner": owner}
        numbers = [owner * count + at for at in range(count)] if count > 1 else [owner]
        return [
            cls(**shared | {"warpgroup": number}, is_first=at == 0, is_last=at == count - 1)
            for at, number in enumerate(numbers)
        ]

    def wait_for_auxiliary(self, block: Block) -> Index:
        if self.is_first:
            return super().wait_for_auxiliary(block)
        pipeline = self.shared.pipelines.get(self.geometry.auxiliary)
        return pipeline.stage(block.step) if pipeline else None

    def release_auxiliary(self, step: Index, *, was_read: bool) -> None:
        if self.is_last:
            super().release_auxiliary(step, was_read=was_read)
