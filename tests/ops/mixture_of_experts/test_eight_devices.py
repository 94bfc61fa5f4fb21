"""`mixture_of_experts` on a mesh of three axes. It needs a process with eight devices."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import P

import cubek_jax as ck
from ops.mixture_of_experts.oracle import arrays, assert_accurate, random_routing, step

# Each has the specs of the tokens, the gate and the down matrices.
SPLITS = {
    "Explicit": (P(("a", "b"), "c"), P(("c", "a"), "b"), P(("c", "a"), None, "b")),  # FSDP too
    "Auto": (P("a", "b"), P(("b", "a"), None, "c"), P(("b", "a"), "c")),  # tensor parallelism too
}


@pytest.mark.emulator
@pytest.mark.parametrize("kind", SPLITS)
def test_the_kernels_under_uneven_routing(kind):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-m", __name__, kind], env=environment, check=True, timeout=300)


def assert_right(kind):
    mesh = jax.make_mesh(
        (2, 2, 2), tuple("abc"), (jax.sharding.AxisType[kind],) * 3, devices=jax.devices("cpu")
    )
    tokens, gate, down = SPLITS[kind]
    ours = jax.jit(lambda e, *xs: step(ck.mixture_of_experts, e)(*xs))
    fair = random_routing(4, 128, 1, count=8)
    # Only the last row's devices need further rounds, and most experts get nothing.
    lopsided = np.where(np.arange(4)[:, None, None] == 3, 5, np.minimum(fair, 0) - fair % 2)
    for experts in fair, lopsided.astype(np.int32):
        given, specs = arrays(experts, 8), (*[tokens] * 3, gate, gate, down, tokens)
        with jax.set_mesh(mesh), ck.implementation("emulate"):
            got = jax.device_get(ours(*map(jax.device_put, (experts, *given), specs)))
        assert_accurate(got, experts, *given)


if __name__ == "__main__":
    assert_right(sys.argv[1])
