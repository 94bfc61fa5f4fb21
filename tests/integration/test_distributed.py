"""One data-parallel step across two processes. Each runs this file as a program."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from support import F16, assert_close, in_float64, like, normal
from tools.tuning_support import tuned

X, W = normal(4, 8, 16, dtype=F16), normal(16, 1, 8, dtype=F16) / 4


def gradient(einsum, attend):
    def loss(w, x):
        q = einsum("btc,chd->bthd", x, w)
        return (attend(q, q, q, is_causal=True).astype(jnp.float32) ** 2).sum()

    return jax.jit(jax.grad(loss))


def worker(address, number, folder):
    jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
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
def test_both_processes_get_the_whole_batchs_gradient_and_one_tuning(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    workers = [
        subprocess.Popen([sys.executable, __file__, address, n, tmp_path], env=environment)
        for n in "01"
    ]
    try:
        assert [each.wait(timeout=200) for each in workers] == [0, 0]
    finally:
        for each in workers:
            each.kill()
    first, second = (np.load(tmp_path / f"{n}.npy") for n in "01")
    np.testing.assert_array_equal(first, second)
    tunings = {ck.Tuning.load(tmp_path / f"{n}.json") for n in "01"}
    assert tunings == {tuned(ck.sum, like(2**20), seconds=lambda x: x.splits)}
    want = in_float64(gradient(jnp.einsum, jax.nn.dot_product_attention), W, X)
    assert_close(first, want, roundings=16)


if __name__ == "__main__":
    worker(*sys.argv[1:])
