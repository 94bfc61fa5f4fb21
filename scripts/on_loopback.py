"""Runs a program as several hosts of `jax.distributed`, on this machine's CPU and loopback address.

    python scripts/on_loopback.py 2 examples/pretrain.py --steps 3

Each process also gets `--coordinator=HOST:PORT --processes=N --process=I`.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any


def run(processes: int, arguments: Sequence[Any], seconds: float = float("inf")) -> int:
    """Returns the first failure's status, or 0. A failure ends the others, which would wait."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # gRPC would send even a loopback connection to a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    command = [sys.executable, *arguments, f"--coordinator={address}", f"--processes={processes}"]
    hosts = [
        subprocess.Popen([*command, f"--process={n}"], env=environment) for n in range(processes)
    ]
    deadline = time.monotonic() + seconds
    try:
        while None in (statuses := [x.poll() for x in hosts]) and not any(statuses):
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(command, seconds)
            time.sleep(0.1)
        return next(filter(None, statuses), 0)
    finally:
        for host in hosts:
            host.kill()
            host.wait()


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[1].isdigit() or not int(sys.argv[1]):
        sys.exit(__doc__)
    sys.exit(run(int(sys.argv[1]), sys.argv[2:]))
