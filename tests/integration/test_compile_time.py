"""Counts the work of building kernels, none of which should be done twice."""

import contextlib
import functools
import gc
import re
from unittest import mock

import jax
import pytest
from jax import P
from jax.experimental.mosaic import gpu as mosaic_gpu
from jax.experimental.mosaic.gpu import core as mosaic_core

import cubek_jax as ck
from cubek_jax._backends.sm90.matmul import kernel
from cubek_jax._compat import shortcuts
from cubek_jax._ops.matmul.tiled import selector
from cubek_jax._runtime import operation
from cubek_jax._runtime.compiler import absent_gpu, ptx
from cubek_jax._runtime.execution import emulation
from integration.sharding_cases import AUTO, EXPLICIT
from integration.test_sharding import placed
from support import F32, like, with_gradients

pytestmark = pytest.mark.compiles
needs_shortcuts = pytest.mark.skipif(not shortcuts.ARE_TAKEN, reason="this JAX takes no shortcuts")


@pytest.fixture
def spy(monkeypatch):
    def on(owner, name):
        usual = getattr(owner, name)
        watched = mock.Mock(wraps=usual)
        monkeypatch.setattr(owner, name, functools.wraps(usual)(lambda *x, **y: watched(*x, **y)))
        return watched

    return on


def lower(function, *arrays):
    with ck.implementation("kernel"):
        return jax.jit(lambda *xs: function(*xs)).trace(*arrays).lower(lowering_platforms=("cuda",))


@needs_shortcuts
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_equal_layers_on_a_mesh_build_one_kernel(axis_type, spy):
    def layers(x, w):
        for _ in range(4):
            x = ck.matmul(x, w)
        return x

    operation._select.cache_clear()
    searches, traces = spy(selector, "infer"), spy(kernel, "launch_kernel")
    lowerings = spy(mosaic_core, "_lower_as_gpu_kernel")
    mesh = jax.sharding.Mesh(absent_gpu.devices("h100", 2), "x", (axis_type,))
    arrays = placed(mesh, [like(128, 64), like(64, 64)], [P("x"), P()])
    with jax.set_mesh(mesh), ck.implementation("kernel"):
        hlo = jax.jit(layers).lower(*arrays).compile().as_text()
    hashes = re.findall(r'kernel_hash = "((?:[^"\\]|\\.)*)"', hlo)
    assert (len(hashes), len(set(hashes))) == (4, 1)  # Mosaic assembles once for each hash.
    assert traces.call_count == lowerings.call_count == 1
    assert 0 < searches.call_count <= 2  # One is for the whole call, and one for a shard.


@needs_shortcuts
def test_a_second_program_reuses_a_kernel_until_the_caches_are_cleared(spy):
    lowerings, x = spy(mosaic_core, "_lower_as_gpu_kernel"), like(64, 64)
    first = lower(ck.matmul, x, x).as_text()
    assert (lower(ck.matmul, x, x).as_text(), lowerings.call_count) == (first, 1)
    jax.clear_caches()
    lower(ck.matmul, x, x)
    assert lowerings.call_count == 2


@needs_shortcuts
def test_a_consumer_is_lowered_once_and_its_indexing_is_traced_once(spy):
    multiplies, traces = spy(mosaic_gpu, "wgmma"), spy(shortcuts._pallas(), "_commute_transform")
    strategy = ck.Forced(ck.explain(ck.matmul, like(64, 256), like(256, 64)).plans[0].blueprint)

    def counts(depth):
        lower(lambda a, b: ck.matmul(a, b, strategy=strategy), like(64, depth), like(depth, 64))
        return multiplies.call_count, traces.call_count

    (once, traced), again = counts(256), counts(512)
    assert (once, again) == (1, (2, traced))
    assert traced


def test_the_emulator_compiles_a_kernel_once_however_often_it_is_lowered(spy, monkeypatch):
    monkeypatch.setattr(emulation, "_kernels", {})
    compiles = spy(ptx, "compile_module")
    for _ in range(2):
        jax.clear_caches()
        with ck.implementation("emulate"):
            jax.jit(ck.sum).lower(like(64))
    assert compiles.call_count == 1


def causal(*arrays):
    return ck.dot_product_attention(*arrays, is_causal=True)


@needs_shortcuts
@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (ck.matmul, [like(8192, 3584), like(3584, 4096)]),
        (lambda a, b: ck.matmul(a.T, b), [like(8192, 3584), like(8192, 4096)]),  # It has a tail.
        (with_gradients(causal), [like(4, 4096, 16, 128)] * 4),
        (ck.softmax, [like(64, 1000, dtype=F32)]),
    ],
    ids=["matmul", "tail", "attention", "softmax"],
)
def test_the_shortcuts_change_no_module(function, arrays, monkeypatch):
    def modules():
        jax.clear_caches()
        seen.clear()
        lower(function, *arrays)
        return [re.sub(r'dump_basename = "\w+"', "", text) for text in seen]

    def inspect(module):
        """Mosaic asks this about a module both before and after it is serialised."""
        seen.append(module.operation.get_asm(print_generic_op_form=True))
        return usual(module)

    seen, usual = [], mosaic_core.launch_context.uses_collective_metadata
    monkeypatch.setattr(mosaic_core.launch_context, "uses_collective_metadata", inspect)
    shortened = modules()
    monkeypatch.setattr(shortcuts, "ARE_TAKEN", False)
    assert any("stable_mosaic_gpu" in text for text in shortened)
    assert [x == y for x, y in zip(shortened, modules(), strict=True)] == [True] * len(shortened)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_cycle_collector_is_left_as_it_was_even_after_an_error(is_enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if is_enabled else gc.disable)()
    with contextlib.suppress(KeyError), shortcuts.taken():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled() == is_enabled


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="this JAX has no store without a load")
def test_a_matmul_does_not_load_the_stages_that_it_overwrites(spy):
    loads, stores = (spy(mosaic_gpu.FragmentedArray, x) for x in ("load_tiled", "store_tiled"))
    jax.clear_caches()
    lower(ck.matmul, like(256, 256), like(256, 256))
    assert stores.called
    assert not loads.called


def test_a_buffer_with_two_views_is_indexed():
    """An odd number of tokens gives the weight's gradient such a buffer, which has no hash."""
    gradient = jax.grad(lambda x, w, y: ck.linear_cross_entropy(x, w.T, y).sum(), (0, 1))
    arrays = like(1023, 256), like(4096, 256), like(1023, dtype="int32")
    assert "mosaic_gpu" in lower(gradient, *arrays).as_text()
