"""Attention in NumPy float64, with dense masks and gradients by hand."""

import dataclasses

import jax
import numpy as np

import cubek_jax as ck
from support import BF16, normal, wide

# A result is rounded once and its weights once. XLA also rounds the gradient of the weights.
_EPSILON = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-20}


def dense_mask(
    shape,
    *,
    mask=None,
    is_causal=False,
    local_window_size=None,
    query_offset=0,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    segment_ids=None,
):
    batch, _, t, s = np.indices(shape)
    position = t + np.broadcast_to(query_offset, shape[:1]).astype(np.int64)[batch]
    keep = np.ones(shape, bool)
    if isinstance(mask, ck.masks.Mask):
        keep &= ~np.asarray(mask.should_mask(position.astype(np.int32), s.astype(np.int32)))
    elif mask is not None:
        keep &= mask
    if is_causal:
        keep &= s <= position
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        keep &= (position - s <= left) & (s - position <= right)
    if query_seq_lengths is not None:
        keep &= t < np.asarray(query_seq_lengths)[batch]
    if key_value_seq_lengths is not None:
        keep &= s < np.asarray(key_value_seq_lengths)[batch]
    if segment_ids is not None:
        of_queries, of_keys = segment_ids if type(segment_ids) is tuple else (segment_ids,) * 2
        keep &= of_queries[batch, t] == of_keys[batch, s]
    return keep


def oracle(q, k, v, bias, do, dlse, *, scale=None, logits_soft_cap=None, **masks):
    """By name, each result and gradient, and the size of the terms that were summed into it."""
    group, scale = q.shape[2] // k.shape[2], q.shape[3] ** -0.5 if scale is None else float(scale)
    q, k, v, do = (np.nan_to_num(wide(x), posinf=0, neginf=0).swapaxes(1, 2) for x in (q, k, v, do))
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    logits, slope = q @ k.mT * scale, 1.0
    if logits_soft_cap:
        tanh = np.tanh(logits / logits_soft_cap)
        logits, slope = logits_soft_cap * tanh, 1 - tanh**2
    logits = logits if bias is None else logits + wide(bias)
    logits = np.where(dense_mask(logits.shape, **masks), logits, -np.inf)
    top = logits.max(-1, keepdims=True)
    p = np.exp(logits - np.where(top == -np.inf, 0, top))
    total = np.where(top == -np.inf, 1, p.sum(-1, keepdims=True))
    p, dlse = p / total, wide(dlse).swapaxes(1, 2)[..., None]
    out = p @ v
    ds = p * (do @ v.mT - (out * do).sum(-1, keepdims=True) + dlse)
    spread = np.sqrt(((p @ v**2) * do**2).sum(-1, keepdims=True))
    ds_size = np.abs(ds) + p * spread

    def product(a, a_size, b, heads=1):
        def gathered(x):
            return x.reshape(len(x), -1, heads, *x.shape[2:]).sum(2).swapaxes(1, 2)

        return gathered(a @ b), np.sqrt(gathered(a_size**2 @ b**2))

    dz, dz_size = ds * slope * scale, ds_size * abs(scale)
    results = {
        "out": product(p, p, v),
        "lse": ((top + np.log(total))[..., 0].swapaxes(1, 2), 1.0),
        "dq": product(dz, dz_size, k),
        "dk": product(dz.mT, dz_size.mT, q, group),
        "dv": product(p.mT, p.mT, do, group),
    }
    if bias is not None:
        summed = tuple(np.flatnonzero(np.array((1,) * (4 - bias.ndim) + bias.shape) == 1))
        dbias, squares = (x.sum(summed).reshape(bias.shape) for x in (ds, ds_size**2))
        results["dbias"] = dbias, np.sqrt(squares)
    return results


def ours(q, k, v, bias, do, dlse, *, gradients=True, **options):
    def attend(q, k, v, bias):
        return ck.dot_product_attention(q, k, v, bias, return_residual=True, **options)

    @jax.jit
    def run(q, k, v, bias, do, dlse):
        if not gradients:
            return attend(q, k, v, bias)
        results, pullback = jax.vjp(attend, q, k, v, bias)
        return *results, *pullback((do, dlse))

    named = zip(
        ("out", "lse", "dq", "dk", "dv", "dbias"), run(q, k, v, bias, do, dlse), strict=False
    )
    return {name: x for name, x in named if x is not None}


def assert_right(q, k, v, bias=None, *, gradients=True, strategy=None, precision=None, **options):
    """An element may err by three roundings of the terms that make it up, and one of itself."""
    random = np.random.default_rng(1)
    do = random.standard_normal((*q.shape[:3], v.shape[3])).astype(q.dtype)
    dlse = random.standard_normal(q.shape[:3]).astype(np.float32)
    arrays = q, k, v, bias, do, dlse
    got = ours(*arrays, gradients=gradients, strategy=strategy, precision=precision, **options)
    truth, epsilon = oracle(*arrays, **options), _EPSILON[q.dtype.name]
    for name, x in got.items():
        want, size = truth[name]
        assert x.shape == want.shape, name
        finite = np.isfinite(want)
        np.testing.assert_array_equal(wide(x)[~finite], want[~finite], err_msg=name)
        own = 2**-19 if name == "lse" else max(epsilon, _EPSILON[x.dtype.name])
        shared = 2**-14 if name == "lse" else 3 * epsilon
        # f16 has no bits left for the smallest weights.
        floor = 2**-20 * (1 + np.abs(want[finite]).max(initial=0))
        allowed = own * np.abs(np.where(finite, want, 0)) + shared * size + floor
        error = np.abs(wide(x)[finite] - want[finite]) / allowed[finite]
        assert error.max(initial=0) <= 1, f"{name} errs by {error.max():.2f} of what is allowed"


def heads(batch, queries, keys, query_heads, key_heads, dim, value_dim=None, dtype=BF16):
    return (
        normal(batch, queries, query_heads, dim, dtype=dtype),
        normal(batch, keys, key_heads, dim, dtype=dtype, seed=1),
        normal(batch, keys, key_heads, value_dim or dim, dtype=dtype, seed=2),
    )


def blocks(queries, keys, **fields):
    return ck.Forced(ck.AttentionBlueprint(block_queries=queries, block_keys=keys, **fields))


@dataclasses.dataclass(frozen=True)
class Prefix(ck.masks.Mask):
    length: int

    def should_mask(self, row, col):
        return col >= self.length
