"""Every private JAX import and every difference between JAX versions."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import callback, config, core, dispatch, sharding_impls
from jax._src.interpreters import mlir
from jax._src.lax import lax
from jax._src.lib import xla_client
from jax.experimental.mosaic import gpu as mosaic_gpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax.errors import KernelUnavailableError

# Before 0.12 the interpreter only prints a race, and lacks instructions that we use.
HAS_INTERPRETER = jax.__version_info__ >= (0, 12)
_INTERPRETER_THREADS = 8  # A cluster's six warpgroups, their launch, and one to work.


def require_interpreter() -> None:
    if not HAS_INTERPRETER:
        raise KernelUnavailableError(
            f'"interpret" needs JAX 0.12 or later, and this is {jax.__version__}. '
            'Run `pip install -U jax`, or use "emulate", "auto" or "xla".'
        )


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Kernels traced and run in here are interpreted, and a race raises."""
    from jax._src.pallas.mosaic.interpret import thread_map  # Slow to import.
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory

    run_warpgroup = thread_map._run_jaxpr

    def run_warpgroup_apart(*arguments: Any) -> None:
        with jax.default_device(_interpreter_device()):
            run_warpgroup(*arguments)

    with (
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
        jax.default_device(_interpreter_device()),
        _calling_back_with_numpy(shared_memory),
        mock.patch.object(thread_map, "_run_jaxpr", run_warpgroup_apart),
    ):
        try:
            yield
        finally:
            gpu_callbacks.reset_gpu_interpret_mode_state()


@contextlib.contextmanager
def _calling_back_with_numpy(shared_memory: Any) -> Iterator[None]:
    """JAX puts each argument of a callback on a device, in two thirds of the interpreter's time."""
    usual = callback.io_callback_impl

    def call(*arrays: Any, **params: Any) -> Any:
        function = params["callback"].callback_func
        if "mosaic_gpu.interpret" not in str(
            getattr(getattr(function, "func", function), "__module__", "")
        ):
            return usual(*arrays, **params)
        return [np.asarray(x) for x in params["callback"](*map(np.array, arrays))]

    def to_int(x: Any) -> Any:
        return x if isinstance(x, core.Tracer) else int(x)

    with contextlib.ExitStack() as patches:
        if hasattr(shared_memory, "_to_int"):  # It only saves time, so other versions go without.
            patches.enter_context(mock.patch.object(shared_memory, "_to_int", to_int))
            patches.enter_context(mock.patch.object(callback, "io_callback_impl", call))
        yield


@functools.cache
def _interpreter_device() -> Any:
    """A CPU with a thread pool of its own.

    A warpgroup that waits at a barrier may block one of XLA's threads, as may each call that
    waits for the interpreter. The usual pool has only one for each core, and would deadlock.
    """
    with mock.patch.dict(os.environ, PJRT_NPROC=str(_INTERPRETER_THREADS)):
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


class CallbackRelay:
    """Lets what `custom_partitioning` lowers call back into Python.

    That lowering is a module of its own, made during the compile, and the executable keeps only
    the outer module's callbacks. So the outer one gets this, which passes calls on by a number.
    """

    def __init__(self, module: Any) -> None:
        self._index, self._callbacks = len(module.host_callbacks), list[Any]()
        module.add_host_callback(self)

    def __call__(self, number: Any, *arrays: Any) -> Any:
        return self._callbacks[int(number)](number, *arrays)

    @contextlib.contextmanager
    def catching(self, ctx: Any) -> Iterator[int]:
        """The one callback that is lowered in here gets this relay's index, and this number."""
        callbacks = ctx.module_context.host_callbacks
        callbacks[:] = [None] * self._index
        yield len(self._callbacks)
        self._callbacks.append(callbacks.pop())
        callbacks.clear()


def call_back(
    ctx: Any, values: Any, host: Callable[..., Any], results: Any, relay: CallbackRelay | None
) -> Any:
    """Lowers `host(*values)`, whose `results` are an abstract value or a list of them."""
    with relay.catching(ctx) if relay else contextlib.nullcontext(0) as number:
        call = functools.partial(
            jax.pure_callback, lambda _, *arrays: host(*arrays), results, np.int32(number)
        )
        return mlir.lower_fun(call, isinstance(results, list))(ctx, *values)


def spec_on(mesh: Any, sharding: Any, ndim: int) -> Any:
    """One of XLA's shardings as a `PartitionSpec`. One that `mesh` cannot express is replicated."""
    try:
        return sharding_impls.parse_flatten_op_sharding(sharding._to_xla_hlo_sharding(ndim), mesh)[
            0
        ]
    except (AssertionError, KeyError, ValueError):
        return jax.P()


def store(ref: Any, value: jax.Array) -> None:
    """A store that need not be perfectly coalesced, or free of bank conflicts."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def reduce_prod(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """A product along an axis, in a kernel."""
    _add_missing_product_rule()
    return lax.reduce_prod(x, axes)


@functools.cache
def _add_missing_product_rule() -> None:
    """Before 0.12 Mosaic can multiply along an axis, but Pallas has no rule that asks it to."""
    if jax.__version_info__ >= (0, 12):
        return
    from jax._src.pallas.mosaic_gpu import lowering

    rule = functools.partial(lowering._reduce_lowering_rule, "prod")
    lowering.register_lowering_rule(lax.reduce_prod_p, plgpu.LoweringSemantics.Lane)(rule)
    lowering._register_resource_estimator(lax.reduce_prod_p)(lowering._reduce_resource_estimator)


def tiled_layout(
    tiles: Sequence[Sequence[int]], warp_dims: Sequence[Any], lane_dims: Sequence[Any]
) -> Any:
    """Mosaic accepts only a layout's canonical form, and only a private flag gets there."""
    tiling = plgpu.Tiling(tuple(map(tuple, tiles)))
    layout = mosaic_gpu.TiledLayout(
        tiling, tuple(warp_dims), tuple(lane_dims), -1, _check_canonical=False
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def show_devices_to_lowering(primitive: Any) -> None:
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def after_lowering_for_cuda(rewrite: Callable[..., None]) -> None:
    """Has `rewrite(module, is_export=...)` edit each finished module. JAX has no such hook."""
    usual = mlir.lower_jaxpr_to_module

    @functools.wraps(usual)
    def lower(*arguments: Any, **options: Any) -> Any:
        lowered = usual(*arguments, **options)
        if {"cuda", "gpu"} & set(options["platforms"]):
            with lowered.module.context:
                rewrite(lowered.module, is_export=options["lowering_parameters"].for_export)
        return lowered

    mlir.lower_jaxpr_to_module = lower


def resolve_precision(precision: Any) -> Any:
    """A pair of `Precision`s or a dot algorithm, with `jax.default_matmul_precision` applied."""
    return lax.canonicalize_precision(precision) or (lax.Precision.DEFAULT,) * 2


def make_weak(x: jax.Array) -> jax.Array:
    return lax._convert_element_type(x, x.dtype, weak_type=True)


def vary_alike(*operands: jax.Array) -> Sequence[jax.Array]:
    """Under `shard_map`, casts the operands to vary over the same mesh axes."""
    return core.auto_insert_reshard(*operands)


@contextlib.contextmanager
def outside_any_vmap() -> Iterator[None]:
    """An eager call is lowered inside its vmap, whose mesh axes shard_map would refuse."""
    outer = core.trace_ctx.axis_env
    core.trace_ctx.set_axis_env(core.top_axis_env if outer.explicit_mesh_axis_names else outer)
    try:
        yield
    finally:
        core.trace_ctx.set_axis_env(outer)


def mapped_mesh_axes(axis_data: Any) -> tuple[Any, ...]:
    """The Explicit axes that split a mapped axis, even where they have since been made Auto."""
    return tuple(axis_data._ema or ())


def without_compilation_cache() -> contextlib.AbstractContextManager[None]:
    return config.enable_compilation_cache(False)


def hopper_attention_peer(
    q: jax.Array, k: jax.Array, v: jax.Array, *, is_causal: bool, block_keys: int
) -> jax.Array:
    """JAX's own Mosaic attention. It imports absl, takes f16 only, and applies no scale."""
    from jax.experimental.pallas.ops.gpu import attention_mgpu as peer

    backward: dict[str, Any] = dict.fromkeys(
        ("block_q_dq", "block_kv_dq", "block_q_dkv", "block_kv_dkv"), 64
    )
    config = peer.TuningConfig(
        block_q=64,
        block_kv=block_keys,
        max_concurrent_steps=2,
        causal=is_causal,
        compute_wgs_bwd=2,
        **backward,
    )
    # It asks the CUDA runtime for its version, which fails when compiling with no GPU.
    with mock.patch.object(
        peer, "cuda_versions", mock.Mock(cuda_runtime_get_version=lambda: 13000)
    ):
        return peer.attention(q, k, v, config)


def hopper_matmul_peer(
    a: jax.Array, b: jax.Array, *, sm_count: int, warpgroups_along: str, cluster_along: str | None
) -> jax.Array:
    """JAX's own Mosaic matmul, with 128x128 tiles for each of two warpgroups. It imports absl."""
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as peer

    config = peer.TuningConfig(
        tile_m=128,
        tile_n=128,
        tile_k=64,
        max_concurrent_steps=4,
        grid_tile_width=8,
        wg_dimension=peer.MatmulDimension[warpgroups_along],
        cluster_dimension=peer.MatmulDimension[cluster_along] if cluster_along else None,
    )
    # It asks the default device for its SMs, which fails when compiling with no GPU.
    with mock.patch.object(peer, "get_num_sms", return_value=sm_count):
        return peer.matmul(a, b, None, config)
