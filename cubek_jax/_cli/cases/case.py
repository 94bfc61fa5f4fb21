"""What a case of `check` or `bench` is. Each operation has its own beside it, in `cases`."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

import cubek_jax as ck

BF16, F16, F32 = "bfloat16", "float16", "float32"
OURS = "ours"
XLA, CUDNN, MOSAIC, TOKAMAX = "xla", "cudnn", "jax mosaic", "tokamax"
TWO_KERNELS = "our two kernels"  # Attention's other backward routine.
PLAIN = "our plain"  # Attention without the feature that a case is for.
CHUNKED = "xla in chunks"
PEERS = XLA, CUDNN, MOSAIC, TOKAMAX, TWO_KERNELS, PLAIN, CHUNKED
MODEL_PREFIX = "matmul of "
STEP_SUFFIX = ", with gradients"
MMA = "on mma.sync"  # In the name of a case that runs other GPUs' kernels on a Hopper, by a hint.

# XLA is otherwise free to pick its Triton matmul, as it is in a user's program.
CUBLAS = {"xla_gpu_enable_triton_gemm": False}

MMA_HINT = ck.Inferred(ck.MatmulHints(tile_matmul=ck.TileMatmulKind.MMA))

type Function = Callable[..., Any]


@dataclass(frozen=True)
class CheckCase:
    """`reference` is plain JAX, and gets the inputs as float64."""

    name: str
    ours: Callable[..., jax.Array]
    reference: Callable[..., jax.Array]
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    needs_gpu: bool = False  # Too large for every run on a CPU.
    needs_hopper: bool = False  # It forces wgmma, or elsewhere would repeat another case.
    has_gradients: bool = True
    tolerance: float | None = None  # In place of that of each array's dtype.
    rounds_on_the_way: bool = False  # It may then err twice as far as `reference` in its dtype.
    adjusted: Callable[..., list[Any]] | None = None  # Makes the inputs from the usual ones.
    one_rounding_more: bool = False  # For cases in which plain JAX may be exact by luck.


class Adapter(NamedTuple):
    """Makes a peer with other conventions compute what we do. Neither function is timed."""

    inputs: Function  # Gives the peer's, from ours.
    results: Function  # Gives ours, from the peer's.


@dataclass(frozen=True)
class BenchCase:
    """A contender may have several tunings; its fastest counts.

    A case with `flops` is held against the matmul ceiling, and any other against the copy's.
    """

    name: str
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    contenders: Mapping[str, Sequence[Function]]
    flops: int | None = None
    compiler_options: dict[str, Any] = field(default_factory=dict)
    nbytes: int | None = None  # What must move, if that is less than the inputs and the result.
    reports_memory: bool = False
    # The most bytes that ours may move, as a multiple of XLA's. None where they are not counted.
    most_traffic: float | None = None
    needs_hopper: bool = False  # As in `CheckCase`.
    adjusted: Callable[..., list[Any]] | None = None  # As in `CheckCase`.
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # By the contender.
    unlike: tuple[str, ...] = ()  # The contenders that give other values than ours, by design.

    def inputs_of(self, contender: str) -> Sequence[jax.ShapeDtypeStruct]:
        adapter = self.adapters.get(contender)
        return jax.eval_shape(adapter.inputs, *self.inputs) if adapter else self.inputs


def on_mma[C: (CheckCase, BenchCase)](case: C) -> C:
    """Names and marks a case whose calls have the hint `MMA_HINT`."""
    return replace(case, name=f"{case.name}, {MMA}", needs_hopper=True)


def has_mosaic_peer() -> bool:
    return importlib.util.find_spec("absl") is not None


def array(*shape: int, dtype: str = "bfloat16") -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def label(x: jax.ShapeDtypeStruct) -> str:
    return f"{x.dtype.name.replace('float', 'f')} {'x'.join(map(str, x.shape))}"


def case_name(family: str, *inputs: jax.ShapeDtypeStruct, note: str = "") -> str:
    shapes = (f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in inputs)
    return " ".join([family, *shapes, note]).strip().replace("float", "f")


def with_gradients(function: Function, cotangent: jax.Array, *inputs: jax.Array) -> Any:
    result, pullback = jax.vjp(function, *inputs)
    return result, pullback(cotangent)
