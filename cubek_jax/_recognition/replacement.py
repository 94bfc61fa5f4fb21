"""The call of fused attention that means what a matched pattern does."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax import masks
from cubek_jax._core import HALVES
from cubek_jax._fusion.graph import Atom, is_variable
from cubek_jax._ops.attention.api import attend
from cubek_jax._ops.attention.arguments import parse_parts
from cubek_jax._recognition.conditions import Condition, as_mask, as_segments
from cubek_jax._recognition.matching import Hide, Match, NotFusedError, Plus, Tanh, Times
from cubek_jax._recognition.values import UNIT, Trail, Value
from cubek_jax._runtime.arguments import broadcast, conform, spec_of
from cubek_jax._runtime.notes import noted

_BEYOND_ANY_LOGIT = -5e8


@dataclass
class _Logits:
    """`hide(cap(scale * scores) + early) + late`"""

    scales: list[Times] = field(default_factory=list)
    cap: float | None = None
    early: list[Plus] = field(default_factory=list)
    hide: Hide | None = None
    late: list[Plus] = field(default_factory=list)

    def add(self, stage: Any) -> None:
        is_bare = not (self.early or self.hide)
        if isinstance(stage, Plus):
            (self.late if self.hide else self.early).append(stage)
        elif isinstance(stage, Tanh) and is_bare and not self.cap:
            self.cap = 1.0
        elif isinstance(stage, Times) and not (self.early or self.late):
            self._scale(stage)
        elif isinstance(stage, Hide) and not self.hide:
            self.hide = stage
        elif isinstance(stage, Hide) and self.hide and stage[1:] == self.hide[1:] and not self.late:
            if stage.adds and stage.fill > -math.inf:
                raise NotFusedError("it adds several masks to its logits")
            self.hide = stage._replace(visible=self.hide.visible + stage.visible)
        else:
            raise NotFusedError(
                "its logits are not scaled, capped, biased and masked in that order"
            )

    def _scale(self, stage: Times) -> None:
        self.scales.append(stage)
        if not (self.cap or self.hide):
            return
        if isinstance(stage.factor, Value) or not 0 < stage.factor < math.inf:
            raise NotFusedError("a factor after its cap or its mask is not a positive constant")
        factor = 1 / stage.factor if stage.divides else stage.factor
        self.cap = self.cap and self.cap * factor
        self.hide = self.hide and self.hide._replace(fill=self.hide.fill * factor)


class Replacement:
    """Making one raises `NotFusedError` if there is none. Call it on the arrays of `atoms`."""

    def __init__(self, trail: Trail, match: Match) -> None:
        self.trail, self.match, self.logits = trail, match, _Logits()
        for stage in match.stages:
            self.logits.add(stage)
        self.visible = self.logits.hide.visible if self.logits.hide else ()
        self._read_weights()
        self.heads = self._heads()
        self.sizes = {
            c: n
            for x in (*self.heads, match.result)
            for c, n in zip(x.axes, x.atom.aval.shape, strict=True)
        }
        self._name_axes()
        sides = self.queries, match.keys
        self.masks = {x: mask for x in self.visible if (mask := as_mask(trail, x, sides))}
        self.segments = self._segments()
        self.atoms = list(dict.fromkeys(x.atom for x in self._read() if is_variable(x.atom)))
        self._require_mergeable_axes()
        self.arrays: Mapping[Atom, jax.Array] = {}

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        self.arrays = dict(zip(self.atoms, arrays, strict=True))
        result, value = self.match.result, self.heads[2]
        order = self.batch + self.queries + self.key_heads + self.group + self._dim(value)
        with jax.numpy_dtype_promotion("standard"):
            out = self._attend().reshape([self.sizes[c] for c in order])
        out = out.transpose([order.index(c) for c in result.axes.replace(UNIT, "")])
        return conform(out, result.atom.aval)

    def _read_weights(self) -> None:
        (kept, factor, summed), hide = self.match.weights, self.logits.hide
        self.zeroes_empty_rows = bool(kept) and set(self.visible) <= set(kept) and bool(hide)
        self.kept = [x for x in kept if not (self.zeroes_empty_rows and x in self.visible)]
        self.rate = 1 - 1 / factor
        if summed and not (self.zeroes_empty_rows and set(summed) == set(self.visible)):
            raise NotFusedError("its softmax sums over other keys than its mask leaves")
        if bool(self.kept) != (self.rate > 0) or self.rate < 0 or factor < 0:
            raise NotFusedError("its weights are changed after the softmax, and not by dropout")
        if (
            self.zeroes_empty_rows
            and hide
            and not (hide.fill == -math.inf or self._is_beyond_reach)
        ):
            raise NotFusedError("its weights are zeroed where its logits were only lowered")

    @property
    def _is_beyond_reach(self) -> bool:
        """Whether a row with any visible key gives the hidden ones no weight."""
        hide, has_bias = self.logits.hide, self.logits.early or self.logits.late
        return not has_bias and (hide is None or hide.fill <= _BEYOND_ANY_LOGIT)

    def _heads(self) -> Sequence[Value]:
        """As they were before being widened, if all three had the result's 16-bit dtype."""
        given = self.match.query, self.match.key, self.match.value
        steps = [self.trail.step(x) for x in given]
        narrow = [
            y[0] if name == "convert_element_type" and x.dtype == jnp.float32 else x
            for x, (name, y) in zip(given, steps, strict=True)
        ]
        is_narrow = all(
            x.dtype == self.match.result.dtype and x.letters == y.letters
            for x, y in zip(narrow, given, strict=True)
        )
        return narrow if is_narrow and narrow[0].dtype.name in HALVES else given

    def _name_axes(self) -> None:
        query, key, _ = self.heads
        outer = [c for c in query.axes if c in self.match.result.letters]
        shared, free = ([c for c in outer if (c in key.axes) == x] for x in (True, False))
        masked = "".join(x.value.axes for x in self.visible)
        self.queries = max(free, key=lambda c: (c in masked, self.sizes[c]), default="")
        self.group = "".join(c for c in free if c != self.queries)
        batch = len(shared) if outer[:1] == shared else len(shared) - 1
        self.batch, self.key_heads = "".join(shared[:batch]), "".join(shared[batch:])

    def _require_mergeable_axes(self) -> None:
        """Axes that become one can keep only the first's sharding."""
        later = self.batch[1:] + (self.key_heads + self.group)[1:]
        for x in *self._read(), self.match.result:
            if any(
                entry and c in later for c, entry in zip(x.axes, spec_of(x.atom.aval), strict=False)
            ):
                raise NotFusedError("an inner one of its batch or head axes is split over devices")

    def _segments(self) -> dict[Condition, list[Value]]:
        """At most one. Ids do not vary with the head."""
        sides = self.queries, self.match.keys
        for condition in (x for x in self.visible if x not in self.masks):
            ids = as_segments(self.trail, condition, sides)
            if ids and all(x.letters <= {*self.batch, *sides} for x in ids):
                return {condition: ids}
        return {}

    def _read(self) -> Iterable[Value]:
        logits = self.logits
        yield from self.heads
        yield from (x.factor for x in logits.scales if isinstance(x.factor, Value))
        yield from (x.bias for x in (*logits.early, *logits.late))
        yield from (x.value for x in (*self._dense(), *self.kept))
        yield from (x for ids in self.segments.values() for x in ids)

    def _dense(self) -> list[Condition]:
        return [x for x in self.visible if x not in self.masks and x not in self.segments]

    def _attend(self) -> jax.Array:
        hide, (query, key, value) = self.logits.hide, self._arranged_heads()
        precise = any(parse_parts(x or "default", query.dtype) > 2 for x in self.match.precisions)
        call = functools.partial(
            attend,
            query,
            key,
            value,
            scale=self._scale(),
            soft_cap=self.logits.cap,
            precision="highest" if precise else "default",
            kept=self._all(self.kept),
            dropout_rate=self.rate,
            is_causal=False,
        )
        bias = self._sum([*self.logits.early, *self.logits.late])
        rounding = None if bias is None else self._rounding()
        out, lse = call(bias=bias, score_mod=rounding, statistics=1, **self._hiding())
        if self.zeroes_empty_rows or (self._is_beyond_reach and self._always_sees_a_key):
            return out
        is_empty = (lse == -jnp.inf)[..., None]
        if hide is None or hide.fill == -math.inf:
            return out * jnp.where(is_empty, jnp.nan, 1).astype(out.dtype)
        if self._is_beyond_reach and not (hide.adds or self.kept):
            mean = value.mean(1, jnp.float32, keepdims=True).repeat(self._count(self.group), 2)
            return jnp.where(is_empty, mean.astype(out.dtype), out)

        @jax.checkpoint
        def with_every_key() -> jax.Array:
            with jax.named_scope(noted("runs only if a masked key has weight")):
                return call(
                    bias=self._sum(self.logits.early), mask=None, score_mod=self._score_mod()
                )[0]

        return lax.cond((lse < hide.fill / 2).any(), with_every_key, lambda: out)

    @property
    def _always_sees_a_key(self) -> bool:
        has_diagonal = self._count(self.queries) <= self._count(self.match.keys)
        windows = map(self.masks.get, self.visible)
        return all(
            isinstance(x, masks.Window) and min(x.left, x.right) >= 0 and has_diagonal
            for x in windows
        )

    def _hiding(self) -> dict[str, Any]:
        """Padding along both sides becomes segment ids, and not their outer product."""
        dense, ids = self._dense(), self._ids()
        along = [
            [x for x in dense if x.value.letters <= {*self.batch, side}]
            for side in (self.queries, self.match.keys)
        ]
        if not ids and all(along) and not set(along[0]) & set(along[1]):
            of_queries, of_keys = (self._all(x).astype(jnp.int32) for x in along)
            ids = of_queries[:, 0, :, 0], 2 - of_keys[:, 0, 0]
            dense = [x for x in dense if x not in (*along[0], *along[1])]
        counts = self._count(self.queries), self._count(self.match.keys)
        return {
            "mask": functools.reduce(operator.and_, self.masks.values()) if self.masks else None,
            "keep": self._all(dense),
            "segment_ids": tuple(
                jnp.broadcast_to(x, (len(x), n)) for x, n in zip(ids, counts, strict=False)
            )
            or None,
        }

    def _score_mod(self) -> Any:
        """Does to each logit what the pattern did from its mask on."""
        hide, late, ids = self.logits.hide, self._sum(self.logits.late), self._ids()
        dense = [self._all([x]) for x in self._dense()]
        rounding = self._rounding()
        assert hide

        def masked(score: jax.Array, *at: jax.Array) -> jax.Array:
            def element(x: jax.Array) -> jax.Array:
                return x[tuple(i if n > 1 else 0 for i, n in zip(at, x.shape, strict=True))]

            keeps = [*map(element, dense), *(~x.should_mask(*at[2:]) for x in self.masks.values())]
            if ids:
                keeps.append(element(ids[0][:, None, :, None]) == element(ids[1][:, None, None]))
            is_visible = functools.reduce(operator.and_, keeps, True)
            score = jnp.where(is_visible, score, score + hide.fill if hide.adds else hide.fill)
            score = score if late is None else score + element(late)
            return rounding(score) if rounding else score

        return masked

    def _rounding(self) -> Any:
        """A sum in 16 bits loses the logits beside a large bias, as in a row that is all masked."""
        logits = self.logits
        dtypes = [x.bias.dtype.name for x in (*logits.early, *logits.late)]
        dtype = next((x for x in (*dtypes, logits.hide and logits.hide.adds) if x in HALVES), None)

        def rounded(score: jax.Array, *_: jax.Array) -> jax.Array:
            return score.astype(dtype).astype(score.dtype)

        return rounded if dtype else None

    def _ids(self) -> tuple[jax.Array, ...]:
        pairs = (
            zip(x, (self.queries, self.match.keys), strict=True) for x in self.segments.values()
        )
        return tuple(self._arranged(x, self.batch, side) for x, side in next(pairs, ()))

    def _arranged_heads(self) -> list[jax.Array]:
        dtype = jnp.result_type(*(x.dtype for x in (*self.heads, self.match.result)))
        sides = self.queries, self.match.keys, self.match.keys
        heads = self.key_heads + self.group, self.key_heads, self.key_heads
        return [
            self._arranged(x, self.batch, side, own, self._dim(x)).astype(dtype)
            for x, side, own in zip(self.heads, sides, heads, strict=True)
        ]

    def _dim(self, x: Value) -> str:
        outer = self.batch + self.key_heads + self.group + self.queries + self.match.keys
        return "".join(x.letters - set(outer))

    def _scale(self) -> Any:
        scale: Any = 1.0
        for factor, divides in self.logits.scales:
            number = (
                self._arranged(factor).astype(jnp.float32) if isinstance(factor, Value) else factor
            )
            scale = scale / number if divides else scale * number
        return scale

    def _sum(self, terms: Sequence[Plus]) -> jax.Array | None:
        signed = [-self._per_logit(x) if minus else self._per_logit(x) for x, minus in terms]
        return functools.reduce(operator.add, signed) if signed else None

    def _all(self, conditions: Sequence[Condition]) -> Any:
        holds = [self._per_logit(x).astype(bool) for x, _ in conditions]
        holds = [~x if each.is_negated else x for x, each in zip(holds, conditions, strict=True)]
        return functools.reduce(operator.and_, holds) if holds else None

    def _per_logit(self, x: Value) -> jax.Array:
        heads = self.key_heads + self.group
        return self._arranged(x, self.batch, heads, self.queries, self.match.keys)

    def _arranged(self, x: Value, *groups: str) -> jax.Array:
        """With an axis for each group of letters, of size 1 if it has none of them."""
        array = self.arrays[x.atom] if is_variable(x.atom) else jnp.asarray(x.atom.val, x.dtype)
        array = lax.squeeze(array, [at for at, c in enumerate(x.axes) if c == UNIT])
        present = [group if x.letters & set(group) else "" for group in groups]
        every = "".join(present)
        array = broadcast(
            array, x.axes.replace(UNIT, ""), every, tuple(self.sizes[c] for c in every)
        )
        return array.reshape(list(map(self._count, present)))

    def _count(self, letters: str) -> int:
        return math.prod(self.sizes[c] for c in letters)
