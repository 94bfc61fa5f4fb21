"""This module chooses what each device computes, when each holds one shard of a sequence.

Every query meets all the keys that it sees in one call. So no softmax is merged, every option keeps
its meaning, and the backward pass sees whole rows. There are three steps, and any may be trivial:

1. Neighbouring devices form a *team*, and trade heads for tokens in an all-to-all. Each then has a
   few heads of the team's whole *span* of the sequence.
2. If some spans have more work than others, the teams trade *pieces* of their queries.
3. Each team fetches the keys that it lacks: all of them, or the *halo* that a window reaches.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from cubek_jax._ops.attention.options.band import CAUSAL, UNLIMITED, Integers
from cubek_jax._ops.attention.problem import BAND, AttentionProblem

MAX_IMBALANCE = 1.1  # The busiest device may do this multiple of the mean work.
_PIECES = 1, 2, 4, 8, 16
_GATHERED_BYTES = 2**28  # A device fetches at most this much at a time, or else one key head.


@dataclass(frozen=True)
class Layout:
    """Says how `devices` share a call, of which `problem` has the whole length."""

    problem: AttentionProblem
    devices: int
    team: int  # This many devices share a span.
    pieces: int = 1
    has_halo: bool = False

    def __str__(self) -> str:
        steps = [f"all-to-all among {self.team}"] * (self.team > 1)
        if self.has_halo:
            steps.append(f"halo of {sum(self.halo)} keys")
        elif self.spans > 1:
            steps.append(f"{'balanced ' * (self.pieces > 1)}gather among {self.spans}")
        return (
            f"context parallel over {self.devices} devices by {' and '.join(steps)}, "
            f"each sending about {self.bytes_sent / 2**20:,.2f} MiB forward"
        )

    @property
    def spans(self) -> int:
        return self.devices // self.team

    def span(self, side: str) -> int:
        return self.problem.sizes[side] // self.spans

    @property
    def copies(self) -> int:
        """Counts the members of a team that need each key head, for a part of its query heads."""
        return self.team // math.gcd(self.team, self.problem.sizes["k"])

    @property
    def piece_sizes(self) -> list[int]:
        size, longer = divmod(self.span("t"), self.pieces)
        return [size + (piece < longer) for piece in range(self.pieces)]

    def source(self, span: Integers, piece: int) -> Integers:
        """Returns the span from which the team of `span` takes this piece.

        Pieces come in mirrored pairs, whose causal work always has the same sum. Further pairs are
        spaced along the sequence, for work that does not grow evenly.
        """
        shifted = (span + piece // 2 * 2 * self.spans // self.pieces) % self.spans
        return self.spans - 1 - shifted if piece % 2 else shifted

    def first_query(self, span: Integers, piece: int) -> Integers:
        return self.source(span, piece) * self.span("t") + sum(self.piece_sizes[:piece])

    @property
    def halo(self) -> tuple[int, int]:
        """Counts the keys that a span needs from before it and after it."""
        others = self.problem.sizes["s"] - self.span("s")
        left, right = (others if x is None else min(max(x, 0), others) for x in self.problem.window)
        return left, right

    @property
    def keys(self) -> int:
        """Counts the keys of a call. A mask object numbers them from zero, so it keeps them all."""
        whole = self.problem.sizes["s"]
        is_cut = self.has_halo and not self.problem.mask
        return min(self.span("s") + sum(self.halo), whole) if is_cut else whole

    @property
    def holds_all_keys(self) -> bool:
        """Says whether a device fetches keys into an array of the whole length."""
        return self.spans > 1 and self.keys == self.problem.sizes["s"]

    @property
    def rounds(self) -> int:
        """Counts the groups of key heads, which are fetched one after another to bound memory."""
        problem = self.problem
        if problem.is_empty or not self.holds_all_keys:
            return 1
        heads = problem.sizes["k"] * self.copies // self.team
        cache = problem.operand("key").nbytes + problem.operand("value").nbytes
        most = _GATHERED_BYTES * problem.sizes["k"] // cache
        return next((n for n in _divisors(heads) if heads // n <= most), heads)

    @cached_property
    def bytes_sent(self) -> float:
        """Counts what the busiest device sends to get the operands and to return the results."""
        problem = self.problem
        arrays = zip(problem.signature.arrays, (*problem.operands, *problem.results), strict=True)
        return sum(x.nbytes / self.devices * self._shards_sent(axes) for axes, x in arrays)

    def _shards_sent(self, axes: str) -> float:
        if not set("ts") & set(axes):
            return 0
        held = 1 if "g" in axes else self.copies if "k" in axes else self.team
        if "t" in axes:
            onward = 1 - 1 / self.pieces
        else:
            onward = sum(self.halo) / self.span("s") if self.has_halo else self.spans - 1
        return held * (1 - 1 / self.team + onward)

    @cached_property
    def imbalance(self) -> float:
        """Returns the busiest device's count of visible logits, over the mean count."""
        work = [
            sum(
                _visible(self.problem, self.first_query(span, piece), size)
                for piece, size in enumerate(self.piece_sizes)
            )
            for span in range(self.spans)
        ]
        return max(work) * self.spans / sum(work) if any(work) else 1.0


def choose(problem: AttentionProblem, devices: int) -> Layout:
    """Picks the layout that sends least, among those that spread the work evenly."""
    # Only an all-to-all evens out work that depends on the data.
    needs_teams = _work_is_unknown(problem) and not _all_to_all_is_wasteful(problem)

    def cost(layout: Layout) -> tuple[float, ...]:
        risk = layout.spans if needs_teams and not layout.has_halo else 1
        return max(layout.imbalance, MAX_IMBALANCE), risk, layout.bytes_sent

    return min(_candidates(problem, devices), key=cost)


def _candidates(problem: AttentionProblem, devices: int) -> Iterator[Layout]:
    sizes = problem.sizes
    is_grouped = all("k" in axes for axes in problem.signature.arrays if "g" in axes)
    heads = sizes["k"] * (sizes["g"] if is_grouped or sizes["k"] == 1 else 1)
    is_aligned = sizes["t"] == sizes["s"] and not problem.has("offset")
    for team in _divisors(math.gcd(devices, heads)):
        yield (plain := Layout(problem, devices, team))
        if plain.spans > 1:
            yield from (replace(plain, pieces=n) for n in _PIECES[1:] if n <= plain.span("t"))
            if is_aligned and sum(plain.halo) < sizes["s"] - plain.span("s"):
                yield replace(plain, has_halo=True)


def has_heads(axes: str) -> bool:
    return "k" in axes or "g" in axes


def _work_is_unknown(problem: AttentionProblem) -> bool:
    """Says whether data may give some queries more work than others."""
    hiding = [*BAND, "key_segments", "keep"]
    if problem.window == UNLIMITED:  # What hides the same keys from every query leaves work even.
        hiding = ["query_lengths", "key_segments"]
        hiding += ["keep"] * (problem.has("keep") and "t" in problem.axes("keep"))
    return bool(problem.mask) or any(map(problem.has, hiding))


def _all_to_all_is_wasteful(problem: AttentionProblem) -> bool:
    """Says whether it would move many queries to meet few keys, or copy an entry of every logit."""
    shared = (set(axes) for axes in problem.signature.inputs if not has_heads(axes))
    return problem.sizes["t"] > problem.sizes["s"] or any({"t", "s"} <= axes for axes in shared)


def _visible(problem: AttentionProblem, first: int, count: int) -> int:
    """Counts the logits that `count` queries see. An unknown mask is taken to be causal."""
    queries, keys, window = problem.sizes["t"], problem.sizes["s"], problem.window
    if window == UNLIMITED and (
        problem.mask or (problem.has("keep") and "t" in problem.axes("keep"))
    ):
        window = CAUSAL
    first += max(keys - queries, 0) if problem.has("offset") else 0

    def keys_before(distance: int) -> int:
        """Sums over the queries how many keys lie before a query's position plus `distance`."""
        start, stop = first + distance, first + distance + count
        return _ramp(stop) - _ramp(start) - _ramp(stop - keys) + _ramp(start - keys)

    left, right = window
    up_to_last = count * keys if right is None else keys_before(right + 1)
    return max(up_to_last - (0 if left is None else keys_before(-left)), 0)


def _ramp(n: int) -> int:
    """Sums the natural numbers below `n`."""
    return n * (n - 1) // 2 if n > 0 else 0


def _divisors(n: int) -> list[int]:
    return [x for x in range(1, n + 1) if n % x == 0]
