"""One data-parallel step across two processes. Each runs this file as a program."""

import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
import on_loopback
from support import F16, assert_close, in_float64, like, normal
from tools.tuning_support import tuned

X, W = normal(4, 8, 16, dtype=F16), normal(16, 1, 8, dtype=F16) / 4


def gradient(einsum, attend):
    def loss(w, x):
        q = einsum("btc,chd->bthd", x, w)
        return (attend(q, q, q, is_causal=True).astype(jnp.float32) ** 2).sum()

    return jax.jit(jax.grad(loss))


def worker(folder, coordinator, processes, number):
    jax.distributed.initialize(coordinator, int(processes), int(number))
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    with jax.set_mesh(mesh), ck.implementation("emulate"):
        rows = jax.NamedSharding(mesh, jax.P("data"))
        x = jax.make_array_from_process_local_data(rows, np.split(X, 2)[int(number)])
        dw = gradient(ck.einsum, ck.dot_product_attention)(W, x)
    # Each process's timer favours another blueprint, and both must end with the first's.
    tuning = tuned(ck.sum, like(2**20), seconds=lambda x: x.splits ** (1 - 2 * int(number)))
    tuning.save(Path(folder, f"{number}.json"))
    np.save(Path(folder, number), dw.addressable_data(0))


@pytest.mark.emulator
def test_both_processes_get_the_whole_batchs_gradient_and_one_tuning(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    assert on_loopback.run(2, [__file__, tmp_path], seconds=200) == 0
    first, second = (np.load(tmp_path / f"{n}.npy") for n in "01")
    np.testing.assert_array_equal(first, second)
    tunings = {ck.Tuning.load(tmp_path / f"{n}.json") for n in "01"}
    assert tunings == {tuned(ck.sum, like(2**20), seconds=lambda x: x.splits)}
    want = in_float64(gradient(jnp.einsum, jax.nn.dot_product_attention), W, X)
    assert_close(first, want, roundings=16)


def test_a_host_that_fails_ends_the_others():
    program = "import sys, time; sys.exit(3) if '--process=1' in sys.argv else time.sleep(600)"
    assert on_loopback.run(2, ["-c", program], seconds=100) == 3


if __name__ == "__main__":
    worker(*(x.split("=")[-1] for x in sys.argv[1:]))
