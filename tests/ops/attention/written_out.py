"""Attention with every option, in a few lines of plain JAX that JAX differentiates."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import cubek_jax as ck
from ops.attention.oracle import dense_mask
from support import normal, wide

# Of a result's largest element. f32 has two bf16 parts by default, and three at HIGHEST.
_EPSILON = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-15, "highest": 2**-20}
_HIDING = "mask is_causal local_window_size query_seq_lengths key_value_seq_lengths segment_ids"


def kept_by_dropout(shape, rate, rng, query_offset=0):
    """`[batch, heads, queries, keys]`, read off XLA's result for equal weights."""
    batch, heads, queries, keys = shape
    q, k = (np.zeros((batch, n, heads, 1), np.float32) for n in (queries, keys))
    v = np.broadcast_to(np.eye(keys, dtype=np.float32)[:, None], (batch, keys, heads, keys))
    with ck.implementation("xla"):
        out = ck.dot_product_attention(
            q, k, v, dropout_rate=rate, dropout_rng=rng, query_offset=query_offset
        )
    return np.asarray(out).swapaxes(1, 2) != 0


def written_out(q, k, v, *, keep, kept, bias=0, score_mod=None, sinks=None, **options):
    dtype = jnp.promote_types(q.dtype, jnp.float32)
    if (table := options.get("page_table")) is not None:
        k, v = (x[np.clip(table, 0, len(x) - 1)].reshape(len(q), -1, *x.shape[2:]) for x in (k, v))
    k, v = (
        jnp.repeat(jnp.nan_to_num(x.astype(q.dtype)), q.shape[2] // k.shape[2], 2) for x in (k, v)
    )
    logits = jnp.einsum("bthd,bshd->bhts", q.astype(dtype), k.astype(dtype))
    logits *= options.get("scale", q.shape[-1] ** -0.5)
    if cap := options.get("logits_soft_cap"):
        logits = cap * jnp.tanh(logits / cap)
    logits += bias
    if score_mod:
        batch, head, row, column = jnp.indices(logits.shape, jnp.int32, sparse=True)
        offset = np.reshape(options.get("query_offset", 0), (-1, 1, 1, 1)).astype(np.int32)
        logits = jnp.broadcast_to(score_mod(logits, batch, head, row + offset, column), keep.shape)
    sink = -jnp.inf if sinks is None else sinks[:, None, None]
    logits = jnp.concatenate(
        [jnp.where(keep, logits, -jnp.inf), jnp.full((*keep.shape[:3], 1), sink, dtype)], -1
    )
    is_empty = (logits == -jnp.inf).all(-1)
    logits = jnp.where(is_empty[..., None], 0, logits)
    weights = jnp.where(is_empty[..., None], 0, jax.nn.softmax(logits))[..., :-1]
    weights = weights * kept / (1 - options.get("dropout_rate", 0))
    out = jnp.einsum("bhts,bshd->bthd", weights.astype(q.dtype).astype(dtype), v.astype(dtype))
    lse = jnp.where(is_empty, -jnp.inf, jax.nn.logsumexp(logits, -1))
    return out.astype(q.dtype), lse.swapaxes(1, 2)


def assert_right(
    q, k, v, *, learned=None, derivatives="grad", score_mod=None, transform=None, on=None, **options
):
    """Each result may err twice as far as plain JAX in its dtype, and by two roundings besides.

    `learned` are differentiated too. Those that are no keyword of attention go to `score_mod` as
    its first argument. NumPy values among `options` are traced. `transform` wraps our function.
    `on` has a `mesh`, and an `attend` that shards the call over it.
    """
    arrays = {"query": q, "key": k, "value": v, **(learned or {})}
    table = options.get("page_table")
    shape = len(q), q.shape[2], q.shape[1], k.shape[1] * (1 if table is None else table.shape[1])
    offset = options.get("query_offset", 0)
    keep = dense_mask(
        shape, query_offset=offset, **{x: options[x] for x in _HIDING.split() if x in options}
    )
    rate = options.get("dropout_rate")
    kept = kept_by_dropout(shape, rate, options["dropout_rng"], offset) if rate else True

    def call(function, arrays, **given):
        own = {x: arrays[x] for x in ("bias", "sinks", "scale") if x in arrays}
        if score_mod:
            own["score_mod"] = jax.tree_util.Partial(score_mod, arrays)
        return function(arrays["query"], arrays["key"], arrays["value"], **given, **own)

    def plain(arrays):
        return call(written_out, arrays, keep=keep, kept=kept, **options)

    leaves, tree = jax.tree.flatten(options)

    def ours(arrays):
        traced = [jax.lax.optimization_barrier(x) if _is_numpy(x) else x for x in leaves]
        attend = on.attend if on else ck.dot_product_attention
        return call(attend, arrays, return_residual=True, **tree.unflatten(traced))

    seeds = _seeds(derivatives, arrays, jax.eval_shape(plain, arrays))
    with jax.set_mesh(on.mesh) if on else contextlib.nullcontext():
        got = _differentiated((transform or (lambda f: f))(ours), derivatives)(arrays, seeds)
    with jax.default_device(jax.devices("cpu")[0]):
        rounded = _differentiated(plain, derivatives)(arrays, seeds)
        with jax.enable_x64(True):
            truth = _differentiated(plain, derivatives)(*jax.tree.map(wide, (arrays, seeds)))
    epsilon = _EPSILON[options.get("precision") or q.dtype.name]
    for name, x in got.items():
        want, finite = np.asarray(truth[name]), np.isfinite(truth[name])
        assert (x.shape, x.dtype) == (want.shape, rounded[name].dtype), name
        np.testing.assert_array_equal(wide(x)[~finite], want[~finite], err_msg=name)
        ours_off, plain_off = (
            np.abs(wide(y)[finite] - want[finite]).max(initial=0) for y in (x, rounded[name])
        )
        own = min(epsilon, 2**-15) if name == "lse" else epsilon
        allowed = 2 * plain_off + 2 * own * max(np.abs(want[finite]).max(initial=0), 2**-6)
        assert ours_off <= allowed, f"{name} errs by {ours_off / allowed:.2f} of what is allowed"


def _is_numpy(x):
    return isinstance(x, np.ndarray | np.generic)


def _seeds(derivatives, arrays, results):
    """Cotangents, or tangents of the arrays that `derivatives` names."""
    if derivatives == "grad":
        return tuple(normal(*x.shape, dtype=x.dtype, seed=7) for x in results)
    names = arrays if derivatives == "jvp" else derivatives or ()
    return {x: normal(*arrays[x].shape, dtype=arrays[x].dtype, seed=7) for x in names}


def _differentiated(function, derivatives):
    @jax.jit
    def run(arrays, seeds):
        if derivatives == "grad":
            results, pullback = jax.vjp(function, arrays)
            (changes,) = pullback(seeds)
        elif derivatives:
            start = {name: arrays[name] for name in seeds}
            results, tangents = jax.jvp(lambda x: function(arrays | x), [start], [seeds])
            changes = dict(zip(("out", "lse"), tangents, strict=True))
        else:
            results, changes = function(arrays), {}
        return {"out": results[0], "lse": results[1]} | {f"d {x}": y for x, y in changes.items()}

    return run


def paged(k, v, page_size, lengths=None, spare=3):
    """A shuffled cache and its table. What lies past `lengths` is NaN, and its entries are wild."""
    batch, keys = k.shape[:2]
    count = keys // page_size
    table = np.random.default_rng(0).permutation(batch * count + spare)[: batch * count]
    is_filled = np.arange(keys) < (keys if lengths is None else lengths[:, None])
    caches = []
    for x in k, v:
        cache = np.full((batch * count + spare, page_size, *x.shape[2:]), np.nan, x.dtype)
        x = np.where(is_filled[..., None, None], x, np.array(np.nan, x.dtype))
        cache[table] = x.reshape(-1, *cache.shape[1:])
        caches.append(cache)
    wild = np.resize([2**31 - 1, -(2**31), -1, 10**6], (batch, count))
    return *caches, np.where(is_filled[..., ::page_size], table.reshape(batch, count), wild).astype(
        np.int32
    )
