"""Spares Pallas the work that it would repeat as it lowers one of our kernels.

The shortcuts only save compile time: the module comes out the same without them. They rely on the
details of Pallas's lowering, so a JAX that is newer than those tested takes none.
"""

import contextlib
import contextvars
import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.mlir import ir, passmanager
from jax.interpreters import mlir

from cubek_jax._compat import private
from cubek_jax._compat.patches import Patch, Patches
from cubek_jax._core import holding

ARE_TAKEN = jax.__version_info__ <= (0, 12, 1)

type Function = Callable[..., Any]

_is_ours = contextvars.ContextVar("is_ours", default=False)
_modules: weakref.WeakKeyDictionary[Any, tuple[bytes, Any]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def taken() -> Iterator[None]:
    """Takes the shortcuts for the kernels that this block lowers."""
    with _without_collections(), holding(_is_ours, True), _patches.applied():
        yield


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Defers Python's cycle collector, which a kernel's many objects would set off repeatedly."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@Patches
def _patches() -> list[Patch]:
    if not ARE_TAKEN:
        return []
    pallas = _pallas()
    shortcuts: list[Patch] = [
        (vars(pallas.mgpu.core), "_run_serde_pass", _serialised_in_place),
        (vars(pallas), "lower_unpipelined_jaxpr_to_module", _module_once),
        (vars(pallas), "_lower_fn_with_avals", _indexing_once),
        *((rules, lax.cond_p, _branches_once) for rules in pallas.mosaic_lowering_rules.values()),
    ]
    return [(table, key, _if_ours(shortcut, table[key])) for table, key, shortcut in shortcuts]


def _pallas() -> Any:
    return private("jax._src.pallas.mosaic_gpu.lowering")


def _if_ours(shortcut: Function, usual: Function) -> Function:
    shortened = functools.partial(shortcut, usual)
    return lambda *args, **keywords: (shortened if _is_ours.get() else usual)(*args, **keywords)


def _module_once(usual: Function, grid: Any, mesh: Any, body: Any, *args: Any, **rest: Any) -> Any:
    """Lowers a traced kernel once. It is kept as bytes, as each program has its own context."""
    if kept := _modules.get(body):
        return dataclasses.replace(kept[1], module=ir.Module.parse(kept[0]))
    result = usual(grid, mesh, body, *args, **rest)
    bytecode = mlir.module_to_bytecode(result.module)
    _modules[body] = bytecode, dataclasses.replace(result, module=None)
    return result


def _serialised_in_place(
    _: Function, module: ir.Module, *, serialize: bool, ir_version: int | None = None
) -> ir.Module:
    """Mosaic would copy the module first, but each of ours is built or parsed for a single use."""
    version = "" if ir_version is None else f" target-version={ir_version}"
    serde = f"builtin.module(mosaic_gpu-serde{{serialize={str(serialize).lower()}{version}}})"
    context, were_allowed = module.context, module.context.allow_unregistered_dialects
    context.allow_unregistered_dialects = True
    try:
        passmanager.PassManager.parse(serde, context).run(module.operation)
    finally:
        context.allow_unregistered_dialects = were_allowed
    return module


def _branches_once(usual: Function, ctx: Any, index: Any, *args: Any, **params: Any) -> Any:
    """Lowers a `cond` that has no results by filling in one whose branches are empty.

    Pallas would lower the first branch twice, to learn its results' types. In a warp-specialised
    kernel that branch is the consumer, which is nearly all of the code.
    """
    if ctx.avals_out:
        return usual(ctx, index, *args, **params)
    branches, place = params["branches"], ir.InsertionPoint.current
    usual(ctx, index, **params | {"branches": [_empty_branch()] * len(branches)})
    # Inside another branch that is being filled in, the block already ends with its terminator.
    default, *cases = place.block.operations[-1 if place.ref_operation is None else -2].regions
    lower = functools.partial(_pallas().lower_jaxpr_to_mosaic_gpu, ctx.module_ctx, ctx.launch_ctx)
    for branch, region in zip(branches, (*cases, default), strict=True):
        with ir.InsertionPoint.at_block_terminator(region.blocks[0]):
            lower(branch, args, branch.consts)
    return []


@functools.cache
def _empty_branch() -> Any:
    return jax.make_jaxpr(lambda: ())()


def _indexing_once(usual: Function, function: functools.partial[Any], avals: Any) -> Any:
    """Pallas traces a new `partial` whenever a tiled buffer is indexed, so no cache would hit."""
    # A union of buffers has `refs`, and once it has been indexed JAX fails to hash it.
    if any(hasattr(x, "refs") for x in function.args):
        return usual(function, avals)
    return usual(_stable_partial(function.func, *function.args), avals)


@functools.lru_cache(maxsize=1024)
def _stable_partial(function: Function, *first: Any) -> Function:
    def call(*others: Any) -> Any:
        # The trace would otherwise carry one kernel's source lines into those that follow it.
        with source_info_util.user_context(private("jax._src.lib:_jax").Traceback.get_traceback()):
            return function(*first, *others)

    return call
