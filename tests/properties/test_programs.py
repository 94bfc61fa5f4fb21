"""`with_kernels(f)` means what `f` does, for generated programs like attention or a loss.

Queries and keys are small integers times a power of two, and so are the scales. The scores are then
exact in every dtype, so the two programs can differ only by what is done to the scores afterwards.
"""

import functools
import random
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cubek_jax as ck
from support import BF16, F16, F32, wide

B, H, T, S, D = 2, 4, 6, 8, 8
BIAS_SHAPES = (B, H, T, S), (1, H, T, S), (B, 1, 1, S), (1, H, 1, S), (B, 1, T, 1), ()
DTYPES = BF16, F16, F32
ROW, COLUMN = (functools.partial(jax.lax.broadcasted_iota, jnp.int32, (T, S), n) for n in (0, 1))

CONDITIONS = {
    "causal": lambda _: jnp.tri(T, S, dtype=bool),
    "causal, from floats": lambda _: jnp.tril(jnp.ones((S, S)))[:T] != 0,
    "strictly causal": lambda _: COLUMN() < ROW(),
    "window": lambda _: (COLUMN() <= ROW() + 1) & (ROW() - COLUMN() < 2),
    "stripes": lambda _: (ROW() + COLUMN()) % 3 != 1,
    "keys": lambda data: data["keys"][:, None, None],
    "both sides": lambda data: data["queries"][:, None, :, None] & data["keys"][:, None, None],
    "segments": lambda data: data["ids"][:, None, :T, None] == data["ids"][:, None, None],
    "array": lambda data: data["array"],
    "nothing": lambda _: jnp.asarray(False),
    "everything": lambda _: jnp.asarray(True),
}
MASKS = {
    "where": lambda x, keep, fill: jnp.where(keep, x, fill),
    "where not": lambda x, keep, fill: jnp.where(~keep, fill, x),
    "added": lambda x, keep, fill: x + jnp.where(keep, 0, fill),
    "added in f32": lambda x, keep, fill: x + jnp.where(keep, F32(0), F32(fill)),
    "added product": lambda x, keep, fill: (1 - keep.astype(x.dtype)) * fill + x,
    "subtracted": lambda x, keep, fill: x * keep - -fill * (1 - keep.astype(x.dtype)),
    "two added": lambda x, keep, fill: (
        x + (jnp.where(keep, 0, fill) + jnp.where(COLUMN() < S - 1, 0, fill))
    ),
}
FILLS = -np.inf, "lowest", "lowest", -1e9, -1e9, -1e4, -1e4, -30.0
SCALES = {
    "times": lambda x, _: x * 0.25,
    "over": lambda x, _: x / jnp.sqrt(4.0),
    "negated": lambda x, _: x * -0.5,
    "traced": lambda x, scale: x * scale.astype(x.dtype),
    "over traced": lambda x, scale: x / (1 / scale).astype(x.dtype),
}
BIASES = {
    "add": lambda x, bias, _: x + bias,
    "add, narrowed": lambda x, bias, _: bias.astype(x.dtype) + x,
    "subtract": lambda x, bias, _: x - -bias,
    "add, masked": lambda x, bias, keep: x + jnp.where(keep, bias, -1e4),
    "add with a mask": lambda x, bias, keep: x + (bias + jnp.where(keep, 0, -1e4)),
}


def conditions(data):
    return {name: make(data) for name, make in CONDITIONS.items()} | {"kept": data["kept"]}


@dataclass(frozen=True)
class Program:
    """It is called on the arrays that get gradients, and on those that the masks are made from."""

    dtype: str
    scores: str  # The first matmul's dtype.
    steps: tuple[tuple, ...]
    softmax: str
    after: str
    condition: str  # It serves the softmax, and what is done after it.
    key_heads: int  # With fewer than H, the heads are merged between the matmuls.
    sinks: str  # It says at which end sinks are joined to the logits, if at all.

    @classmethod
    def generate(cls, seed):
        generator = random.Random(seed)
        pick, condition = generator.choice, generator.choice([*CONDITIONS])

        def step():
            dtype, keep = np.dtype(pick(DTYPES)).name, pick([condition, pick([*CONDITIONS])])
            options = [
                ("cast", dtype),
                ("scale", pick([*SCALES])),
                ("cap",),
                ("bias", pick([*BIASES]), pick(BIAS_SHAPES), dtype, keep),
                ("mask", pick([*MASKS]), keep, pick(FILLS)),
                ("foreign",),
            ]
            return generator.choices(options, [4, 4, 2, 6, 10, 0.5])[0]

        dtype = np.dtype(pick(DTYPES)).name
        return cls(
            dtype,
            pick([dtype, "float32"]),
            tuple(step() for _ in range(generator.randint(1, 5))),
            pick(["jax.nn", "jax.nn", "in f32", "by hand", "where"]),
            pick(["", "", "", "zeroed", "dropout", "scaled dropout"]),
            condition,
            pick([H, 2, 2, 1]),
            pick(["", "", "", "last", "last", "first"]),
        )

    def logits(self, floats, keeps):
        q = floats["q"].reshape(B, T, self.key_heads, -1, D)
        x = jnp.einsum("btkgd,bskd->bkgts", q, floats["k"], preferred_element_type=self.scores)
        x = x.reshape(B, H, T, S)
        for number, step in enumerate(self.steps):
            match step:
                case "cast", dtype:
                    x = x.astype(dtype)
                case "scale", name:
                    x = SCALES[name](x, floats["scale"])
                case ("cap",):
                    x = 2 * jnp.tanh(x / 2)
                case "bias", name, _, _, keep:
                    x = BIASES[name](x, floats[f"bias {number}"], keeps[keep])
                case "mask", name, keep, fill:
                    lowest = float(jnp.finfo(x.dtype).min)
                    fill = lowest if fill == "lowest" else fill
                    x = MASKS[name](x, keeps[keep], fill)
                case ("foreign",):
                    x = jnp.maximum(x, -1)
        return x

    def weights(self, x, floats, keeps):
        keep, has_sinks = keeps[self.condition], self.sinks and self.softmax != "where"
        if has_sinks:
            parts = (
                x,
                jnp.broadcast_to(floats["sinks"][:, None, None], (B, H, T, 1)).astype(x.dtype),
            )
            x = jnp.concatenate(parts if self.sinks == "last" else parts[::-1], -1)
        if self.softmax == "by hand":
            terms = jnp.exp(x - x.max(-1, keepdims=True))
            p = terms / terms.sum(-1, keepdims=True)
        else:
            x = x.astype(F32) if self.softmax == "in f32" else x
            p = jax.nn.softmax(x, where=keep if self.softmax == "where" else None)
        if has_sinks:
            p = p[..., :-1] if self.sinks == "last" else p[..., 1:]
        if self.after == "zeroed":
            return jnp.where(keep, p, 0)
        if self.after == "dropout":
            return jnp.where(keeps["kept"], p / 0.75, 0)
        return p * (keeps["kept"].astype(p.dtype) / 0.5) if self.after else p

    def __call__(self, floats, data):
        keeps = conditions(data)
        weights = self.weights(self.logits(floats, keeps), floats, keeps).astype(self.dtype)
        weights = weights.reshape(B, self.key_heads, -1, T, S)
        return jnp.einsum("bkgts,bskd->btkgd", weights, floats["v"]).reshape(B, T, H, D)

    @property
    def epsilon(self):
        """The spacing of its narrowest dtype. f32 counts as f16, for a logit near -1e4."""
        return 2**-7 if "bfloat16" in repr(self) else 2**-10

    def inputs(self, seed, *, large_scores=False, large_biases=False):
        generator = np.random.default_rng(seed)
        # The scores then pass a fill of -1e4, or in a dtype that has room for them one of -1e9.
        size = (
            2**5 if "'float16" in repr(self) else 2 ** generator.choice([5, 14])
        ) ** large_scores
        floats = {
            "q": generator.integers(-2, 3, (B, T, H, D)) * size * (1 + large_scores),
            "k": generator.integers(-2, 3, (B, S, self.key_heads, D)) * size,
            "v": generator.standard_normal((B, S, self.key_heads, D)),
        }
        floats = {name: x.astype(self.dtype) for name, x in floats.items()}
        floats["scale"] = F32(generator.choice([0.5, 0.125, -0.5]))
        floats["sinks"] = self._bias(generator, (H,), F32, large_biases)
        for number, (kind, *details) in enumerate(self.steps):
            if kind == "bias":
                floats[f"bias {number}"] = self._bias(generator, *details[1:3], large_biases)
        lengths = generator.choice([0, 1, 3, S, S], (2, B, 1))
        data = {
            "queries": np.arange(T) < lengths[0],
            "keys": np.arange(S) < lengths[1],
            "ids": generator.integers(0, 3, (B, S), np.int32),
            "array": generator.random((B, 1, T, S)) < generator.choice([0.15, 0.7]),
            "kept": generator.random((B, H, T, S)) < 0.75,
        }
        return floats, data, generator.standard_normal((B, T, H, D)).astype(self.dtype)

    def _bias(self, generator, shape, dtype, is_large):
        bias, lowest = generator.standard_normal(shape), float(jnp.finfo(dtype).min)
        # Beside 300, a rounding of the cap could decide which way the sum is rounded.
        middling = 0 if ("cap",) in self.steps else 300
        offsets = generator.choice([middling, 1e4, -1e4, 1e9, -1e9, lowest, -np.inf], 2)
        bias = bias + generator.choice([0, *offsets] if is_large else [0], shape)
        return np.where(bias == -np.inf, bias, bias.clip(lowest, -lowest / 4)).astype(dtype)


def with_gradients(function, floats, data, cotangent):
    out, pullback = jax.vjp(lambda floats: function(floats, data), floats)
    return {"out": out, **pullback(cotangent)[0]}


def values(function, floats, data, _):
    return {"out": function(floats, data)}


def as_written(run, program, floats, data, cotangent):
    """Its results, and for each the size of the terms that were summed into it, and may cancel."""
    keeps, results = conditions(data), run(program, floats, data, cotangent)
    logits = program.logits(floats, keeps)
    # A logit of NaN or +inf spoils its row, even if dropout then drops each of its weights.
    is_sound = (logits < jnp.inf).all(-1).swapaxes(1, 2)[..., None]
    results["out"] = jnp.where(is_sound, results["out"], jnp.nan)
    if run is values:
        return results, {"out": jnp.ones(1)}
    weights = jnp.nan_to_num(jax.nn.softmax(jnp.maximum(logits.astype(F32), -3e38)))
    weights = jnp.maximum(weights, jnp.nan_to_num(program.weights(logits, floats, keeps)))
    noise = np.random.default_rng(0).standard_normal((4, *logits.shape), F32) * D**0.5
    # A cap's slope is `1 - tanh**2`, whose terms cancel too.
    uncapped = replace(program, steps=[() if x == ("cap",) else x for x in program.steps])
    _, pullback = jax.vjp(lambda floats: uncapped.logits(floats, keeps), floats)
    (terms,) = jax.vmap(pullback)((weights * noise).astype(logits.dtype))
    return results, terms | dict.fromkeys(["out", "v", "sinks"], jnp.ones(1))


def is_fused(program):
    plans = ck.explain(ck.with_kernels(program), *program.inputs(0)[:2]).plans
    return "attention" in {plan.op for plan in plans}


def assert_means_the_same(program, run, draws):
    # XLA may otherwise skip a rounding in one of the two, and not in the other.
    jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    ours = jit(functools.partial(run, ck.with_kernels(program)))
    theirs = jit(functools.partial(as_written, run, program))
    for draw in range(draws):
        inputs = program.inputs(draw, large_scores=draw % 4 > 1, large_biases=draw % 2 > 0)
        got, (want, terms) = jax.tree.map(wide, (ours(*inputs), theirs(*inputs)))
        # A NaN in one row spreads through the gradients, in a way that no one relies on.
        for name in want if np.isfinite(want["out"]).all() else ["out"]:
            # A sum whose terms overflow has no right value.
            is_number = np.isfinite(want[name]) & np.isfinite(terms[name]).all(0)
            sizes = np.append(want[name][is_number], terms[name][np.isfinite(terms[name])])
            np.testing.assert_allclose(
                got[name][is_number],
                want[name][is_number],
                rtol=0,
                atol=4 * program.epsilon * np.abs(sizes).max(initial=0),
                err_msg=f"{name} in draw {draw} of {program}",
            )


def sampled(seeds, *, always):
    return [*seeds[:always], *(pytest.param(x, marks=pytest.mark.sampled) for x in seeds[always:])]


VALUES, GRADIENTS, EMULATED = range(20), range(100, 108), (226, 244)


@pytest.mark.parametrize("seed", sampled(VALUES, always=2))
def test_a_program_keeps_its_values(seed):
    with ck.implementation("xla"):
        assert_means_the_same(Program.generate(seed), values, draws=24)


@pytest.mark.parametrize("seed", sampled(GRADIENTS, always=1))
def test_a_program_keeps_its_gradients(seed):
    with ck.implementation("xla"):
        assert_means_the_same(Program.generate(seed), with_gradients, draws=24)


@pytest.mark.emulator
@pytest.mark.slow
@pytest.mark.parametrize("seed", EMULATED)
def test_a_program_keeps_its_meaning_on_the_kernels(seed):
    program = Program.generate(seed)
    with ck.implementation("emulate"):
        assert is_fused(program)
        assert_means_the_same(program, with_gradients, draws=4)


@pytest.mark.slow
def test_most_of_the_programs_are_fused():
    assert np.mean([is_fused(Program.generate(x)) for x in (*VALUES, *GRADIENTS)]) >= 0.75


V = 24
# Each changes the logits, or does the same to the tokens of both the logits and the labels.
CHANGES = {
    "bias": lambda z, bias: z + bias,
    "less the bias": lambda z, bias: z - bias,
    "scale": lambda z, _: z / 4,
    "cap": lambda z, _: jnp.tanh(z / 8) * 8,
    "cast": lambda z, _: z.astype(F32),
    "foreign": lambda z, _: jnp.maximum(z, -1),
}
MOVES = {
    "shift": lambda x, rank: x[(slice(None),) * (rank - 1) + (slice(1, None),)],
    "stride": lambda x, _: jax.lax.slice_in_dim(x, 0, None, 2),
    "swap": lambda x, rank: x.swapaxes(0, rank - 1),
    "flatten": lambda x, rank: x.reshape(-1, *x.shape[rank:]),
    "expand": lambda x, _: x[None],
}
NORMALISERS = {
    "log_softmax": jax.nn.log_softmax,
    "logsumexp": lambda z: z - jax.nn.logsumexp(z, -1, keepdims=True),
    "by hand": lambda z: (
        (y := z - z.max(-1, keepdims=True)) - jnp.log(jnp.exp(y).sum(-1))[..., None]
    ),
    "afterwards": lambda z: z,
}
PICKS = {
    "take": lambda z, y: jnp.take_along_axis(z, y[..., None], -1)[..., 0],
    "clip": lambda z, y: jnp.take_along_axis(z, y[..., None], -1, mode="clip")[..., 0],
    "index": lambda z, y: z.reshape(-1, V)[jnp.arange(y.size), y.ravel()].reshape(y.shape),
    "one-hot": lambda z, y: (jax.nn.one_hot(y, V) * z).sum(-1),
    "optax": lambda z, y: -optax.softmax_cross_entropy_with_integer_labels(z, y),
}


@dataclass(frozen=True)
class LossProgram:
    is_tied: bool
    before: tuple[str, ...]  # These changes and moves come before the normaliser.
    normaliser: str
    after: tuple[str, ...]
    pick: str

    @classmethod
    def generate(cls, seed):
        generator = random.Random(seed)
        before = generator.sample([*CHANGES, *MOVES], generator.randint(0, 4))
        after = generator.sample([x for x in MOVES if x not in before], generator.randint(0, 1))
        normaliser, pick = (generator.choice([*x]) for x in (NORMALISERS, PICKS))
        normaliser = "afterwards" if pick == "optax" else normaliser
        return cls(generator.random() < 0.5, tuple(before), normaliser, tuple(after), pick)

    def __call__(self, floats, y):
        x, weight = floats["x"], floats["weight"]
        z = jnp.einsum("btd,vd->btv", x, weight) if self.is_tied else x @ weight.T
        for step in (*self.before, None, *self.after):
            if step in MOVES:
                z, y = (MOVES[step](each, y.ndim) for each in (z, y))
            else:
                z = CHANGES[step](z, floats["bias"]) if step else NORMALISERS[self.normaliser](z)
        is_raw = self.normaliser == "afterwards" and self.pick != "optax"
        return (jax.nn.logsumexp(z, -1) if is_raw else 0) - PICKS[self.pick](z, y)

    def inputs(self, seed):
        generator = np.random.default_rng(seed)
        floats = {
            "x": generator.integers(-2, 3, (4, T, D)) * 2.0 ** generator.choice([-2, 3]),
            "weight": generator.integers(-2, 3, (V, D)),
            "bias": generator.standard_normal(V),
        }
        labels = generator.integers(*((-2 * V, 2 * V) if seed % 2 else (0, V)), (4, T), np.int32)
        return {name: x.astype(F32) for name, x in floats.items()}, labels


LOSSES = range(24)


@pytest.mark.parametrize("seed", sampled(LOSSES, always=2))
def test_a_loss_keeps_its_values_and_gradients_for_any_label(seed):
    def run(function, floats, labels):
        out, pullback = jax.vjp(lambda floats: function(floats, labels), floats)
        return {"out": out, **pullback(jnp.cos(jnp.arange(out.size)).reshape(out.shape))[0]}

    program = LossProgram.generate(seed)
    ours, theirs = (jax.jit(functools.partial(run, f)) for f in (ck.with_kernels(program), program))
    for inputs in map(program.inputs, range(6)):
        with ck.implementation("xla"), jax.default_matmul_precision("highest"):
            got, want = ours(*inputs), theirs(*inputs)
        for name, x in want.items():
            atol = 2**-14 * np.nanmax(np.abs(x), initial=1)
            np.testing.assert_allclose(got[name], x, atol=atol, err_msg=f"{name} of {program}")


@pytest.mark.slow
def test_most_of_the_losses_are_fused():
    programs = map(LossProgram.generate, LOSSES)
    plans = [ck.explain(ck.with_kernels(x), *x.inputs(0)).plans for x in programs]
    assert np.mean([x[0].op == "cross_entropy" for x in plans]) >= 0.6
