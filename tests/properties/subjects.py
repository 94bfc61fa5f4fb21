"""The calls that the test of hard values makes, and the inputs that are hard for each.

A subject is our call, the same in plain JAX, and a function from `Draw` to lists of inputs.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import cubek_jax as ck
from properties import plain
from support import wide

CHUNK = 128  # Cross-entropy's, for this test, so that a small vocabulary has a loop and a rest.


@dataclass
class Draw:
    dtype: type
    random: np.random.Generator

    def __call__(self, *shape, times=1.0, plus=0.0, dtype=None):
        """Unit normal, scaled and moved."""
        x = self.random.standard_normal(shape) * times + plus
        return np.clip(x, -self.largest, self.largest).astype(dtype or self.dtype)

    def f32(self, *shape, **how):
        return self(*shape, **how, dtype=np.float32)

    @property
    def largest(self):
        return float(jnp.finfo(self.dtype).max)

    @property
    def smallest(self):
        """XLA flushes subnormal f32 numbers to zero, so this leaves room for products."""
        return max(float(jnp.finfo(self.dtype).tiny), 2.0**-100)

    def hard(self, *shape):
        """One array of each kind that is hard along a row."""
        return {
            "ordinary": self(*shape),
            "offset": self(*shape, plus=-100),
            "large offset": self(*shape, times=16, plus=3000),
            "saturated": self(*shape, times=300),
            "huge": self(*shape, times=self.largest**0.5 / 256),
            "largest": self(*shape, times=self.largest / 512),
            "tiny": self(*shape, times=self.smallest * 4),
        }


class Subject(NamedTuple):
    ours: Callable
    theirs: Callable
    inputs: Callable  # From a `Draw` to the arguments of each kind of input.
    takes_precision: bool = True


def _pair(ours, theirs, inputs, **options):
    return Subject(*(functools.partial(f, **options) for f in (ours, theirs)), inputs)


def _factors(draw, weights=((72, 40),), rows=24):
    """Rows that are hard, beside weights that keep their products in range."""
    found = {
        kind: (x, *(draw(*shape, times=0.125) for shape in weights))
        for kind, x in draw.hard(rows, 72).items()
    }
    ends = (
        draw(rows, 72, times=draw.largest / 32),
        *(draw(*x, times=draw.smallest * 4) for x in weights),
    )
    return found | {"both ends": ends}


def _with_bias(draw):
    return {kind: (*given, draw(40)) for kind, given in _factors(draw).items()}


def _gates(draw):
    found = _factors(draw, [(72, 40)] * 2)
    size = draw.largest**0.375  # Its cube is out of range.
    found["huge gates"] = draw(24, 72), draw(72, 40, times=size), draw(72, 40, times=1 / size)
    return {kind: (*given, draw(40, 16, times=0.125)) for kind, given in found.items()}


def _mlp(gated_linear, matmul):
    """The gate's gradient is then the epilogue of the second matmul's."""

    def run(x, gate, up, down, activation, **precision):
        return matmul(
            gated_linear(x, gate, up, activation=activation, **precision), down, **precision
        )

    return run


def _quantised(rows, scale_shape):
    def inputs(draw):
        weight = draw.random.integers(-128, 128, (64, 48), np.int8)
        # Neighbours among these nearly cancel, so rounding each would show.
        pairs = np.stack([weight[:32] // 2, 1 - weight[:32] // 2], 1).reshape(64, 48)
        outlier = weight // 64
        outlier[0, 0] = 127

        def scale(size):
            return abs(draw.f32(*scale_shape, plus=2)) * np.float32(size)

        return {
            "ordinary": (draw(rows, 64), weight, scale(2**-7)),
            "small scale": (draw(rows, 64, times=2**10), weight, scale(2**-26)),
            "large scale": (draw(rows, 64, times=2**-12), outlier, scale(2**9)),
            "offset": (draw(rows, 64, plus=100), pairs, scale(2**-7)),
        }

    def ours(x, weight, scale, **precision):
        return ck.linear(x, weight, weight_scale=scale, **precision)

    return Subject(ours, plain.quantised, inputs)


def _groups(draw):
    sizes = np.int32([5, 0, 19])
    return {kind: (*x, sizes) for kind, x in _factors(draw, [(3, 72, 64)]).items()}


def _routes(draw):
    """One of the four experts gets no token, and some tokens choose an expert twice."""
    experts = draw.random.choice(np.int32([0, 2, 3]), (24, 2))

    def given(x, gate, up, down=0.125, weights=0.5):
        weights = draw(24, 2, times=weights / 4, plus=weights)
        return x, experts, weights, gate, up, draw(4, 40, 16, times=down)

    found = {kind: given(*x) for kind, x in _factors(draw, [(4, 72, 40)] * 2).items()}
    ordinary = [found["ordinary"][at] for at in (0, 3, 4)]
    return found | {
        "small weights": given(*ordinary, down=64, weights=2**-13),
        "large weights": given(*ordinary, down=2**-10, weights=2**10),
    }


_recomputing = functools.partial(
    ck.linear_cross_entropy, strategy=ck.Inferred(ck.CrossEntropyHints(recompute=True))
)


def _logits(vocabulary):
    def inputs(draw):
        def labelled(x, weight, right=0.5):
            """So large a share of the labels are those of the largest logits."""
            top = (wide(x[0]) @ wide(weight)).argmax()
            weight[:, [top, -1]] = weight[:, [-1, top]]  # The first token's is in the last chunk.
            best = (wide(x) @ wide(weight)).argmax(-1)
            others = draw.random.integers(0, vocabulary, len(x))
            return (
                x,
                weight,
                np.where(draw.random.random(len(x)) < right, best, others).astype("int32"),
            )

        def weight(**how):
            return draw(40, vocabulary, **{"times": 0.125} | how)

        found = {kind: labelled(x, weight()) for kind, x in draw.hard(24, 40).items()}
        x = draw(24, 40)
        balanced = (x - wide(x).mean(-1, keepdims=True)).astype(x.dtype)
        return found | {
            "confident": labelled(draw(24, 40, times=30), weight(), right=1),
            "logits near -100": labelled(draw(24, 40, plus=5), weight(plus=-0.5)),
            "weights share an offset": labelled(balanced, weight(plus=8)),
        }

    return inputs


def _rows(*weights, length=200):
    def inputs(draw):
        others = [draw.f32(length, plus=1) for _ in range(len(weights))]
        return {kind: (x, *others) for kind, x in draw.hard(24, length).items()}

    return inputs


def _along_rows(ours, theirs, inputs=None):
    return Subject(ours, theirs, inputs or _rows(), takes_precision=False)


def _reduction(name, theirs, inputs=None):
    pair = (functools.partial(f, axis=-1) for f in (getattr(ck, name), theirs))
    return _along_rows(*pair, inputs)


_QUERIES, _KEYS, _HEADS = 24, 72, 4


def _heads(draw, dim):
    def given(q=None, k=None, v=None):
        shapes = (1, _QUERIES, _HEADS, dim), *[(1, _KEYS, _HEADS // 2, dim)] * 2
        return [draw(*shape, **how or {}) for shape, how in zip(shapes, (q, k, v), strict=True)]

    each_dim = draw.random.choice([0, 0, 3, -30, 100], dim)
    root = draw.largest**0.5
    return {
        "ordinary": given(),
        "keys share a small offset": given(k={"plus": 4}),
        "keys share an offset": given(k={"plus": 100}),
        "keys share an offset in some dims": given(k={"plus": each_dim}),
        "values share an offset": given(v={"plus": -100}),
        "both share an offset": given(k={"plus": -20}, v={"plus": 20}),
        "saturated": given(q={"times": 60}),
        "saturated, with offsets": given(q={"times": 60}, k={"plus": -100}, v={"plus": 100}),
        "huge logits": given(q={"times": root / 64}, k={"times": root / 64}),
        "both ends": given(q={"times": draw.smallest * 16}, k={"times": 1 / draw.smallest / 16}),
        "largest values": given(v={"times": draw.largest / 2048}),
    }


def _attention(*, dim=16, learned=(), keep=True, with_lse=False, **options):
    """`learned` names the further arguments that are differentiated."""

    def ours(q, k, v, *others, **precision):
        named = dict(zip(learned, others, strict=True)) | options | precision
        return ck.dot_product_attention(q, k, v, return_residual=True, **named)[: 1 + with_lse]

    def theirs(q, k, v, *others, **precision):
        named = dict(zip(learned, others, strict=True)) | options | precision
        return plain.attention(q, k, v, keep=keep, **named)[: 1 + with_lse]

    def inputs(draw):
        others = {
            "sinks": draw.f32(_HEADS, plus=3),
            "bias": draw.f32(1, _HEADS, _QUERIES, _KEYS),
            "scale": np.float32(-0.3),
        }
        return {kind: (*x, *map(others.get, learned)) for kind, x in _heads(draw, dim).items()}

    return Subject(ours, theirs, inputs)


def _packed():
    """Two documents, each with its own offset, and then zeros."""
    ids = np.int32(np.arange(_QUERIES) // 10)[None], np.int32(np.arange(_KEYS) // 30)[None]
    subject = _attention(segment_ids=ids, keep=ids[1] == ids[0].T)

    def inputs(draw):
        found = subject.inputs(draw)
        q, k, v = found["keys share an offset"]
        factors = np.array([1, -0.5, 0], k.dtype)[ids[1]][..., None, None]
        return found | {"each document has an offset": (q, k * factors, v)}

    return subject._replace(inputs=inputs)


_CAUSAL = np.tri(_QUERIES, _KEYS, dtype=bool)

SUBJECTS = {
    "matmul": Subject(ck.matmul, plain.matmul, _factors),
    **{
        f"linear, {name}": _pair(ck.linear, plain.linear, _with_bias, activation=name)
        for name in ("gelu", "silu")
    },
    **{
        f"gated MLP, {name}": _pair(
            _mlp(ck.gated_linear, ck.matmul),
            _mlp(plain.gated_linear, plain.matmul),
            _gates,
            activation=name,
        )
        for name in ("gelu", "silu")
    },
    "quantised, few tokens": _quantised(8, (48,)),
    "quantised, many tokens": _quantised(72, (48,)),
    "quantised, groups": _quantised(72, (2, 48)),
    "ragged_dot": Subject(ck.ragged_dot, plain.ragged_dot, _groups),
    "cross-entropy": Subject(
        ck.linear_cross_entropy, plain.linear_cross_entropy, _logits(CHUNK + 5)
    ),
    "cross-entropy, capped": _pair(
        ck.linear_cross_entropy,
        plain.linear_cross_entropy,
        _logits(CHUNK - 7),
        logits_soft_cap=30.0,
    ),
    "cross-entropy, recomputed": Subject(
        _recomputing, plain.linear_cross_entropy, _logits(CHUNK + 5)
    ),
    "cross-entropy, recomputed and capped": _pair(
        _recomputing, plain.linear_cross_entropy, _logits(CHUNK - 7), logits_soft_cap=30.0
    ),
    "rms_norm": _along_rows(ck.rms_norm, plain.rms_norm, _rows("scale")),
    "layer_norm": _along_rows(ck.layer_norm, plain.layer_norm, _rows("scale", "bias")),
    "softmax": _along_rows(ck.softmax, jax.nn.softmax),
    "log_softmax": _along_rows(ck.log_softmax, jax.nn.log_softmax),
    "scale_and_mask": _along_rows(
        lambda x: ck.scale_and_mask(x, 0.3, ck.masks.Causal(), fill=0), lambda x: jnp.tril(x * 0.3)
    ),
    "logsumexp": _reduction("logsumexp", jax.nn.logsumexp),
    "sum": _reduction("sum", jnp.sum),
    "mean": _reduction("mean", jnp.mean),
    "max": _reduction("max", jnp.max),
    "min": _reduction("min", jnp.min),
    "max_abs": _reduction("max_abs", lambda x, axis: abs(x).max(axis)),
    "prod": _reduction("prod", jnp.prod, _rows(length=6)),
    "attention": _attention(),
    "attention, causal, in one backward kernel": _attention(dim=64, is_causal=True, keep=_CAUSAL),
    "attention, lengths and the logsumexp": _attention(
        key_value_seq_lengths=np.int32([50]), keep=np.arange(_KEYS) < 50, with_lse=True
    ),
    "attention, sinks": _attention(learned=["sinks"], with_lse=True),
    "attention, a bias and a scale": _attention(learned=["bias", "scale"]),
    "attention, packed documents": _packed(),
    "attention, a bias": _attention(learned=["bias"]),
    "attention, capped": _attention(logits_soft_cap=200.0),
    "attention, ALiBi": _attention(score_mod=lambda s, b, h, q, kv: s + (kv - q) / (8 + h)),
    "attention, a bent score": _attention(score_mod=lambda s, b, h, q, kv: s + s * s / 4096),
    "mixture_of_experts": Subject(ck.mixture_of_experts, plain.mixture_of_experts, _routes),
}
