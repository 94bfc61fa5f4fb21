"""Runs a few lines of PTX, with no compiler."""

import threading

import jax
import numpy as np

from cubek_jax._emulator.kernel import Kernel
from cubek_jax._emulator.launch import Launch
from cubek_jax._emulator.settings import Settings
from cubek_jax._emulator.storage import addresses

X, OUT = addresses.of_buffer(0), addresses.of_buffer(1)

# %x and %out are the arrays, and %own_x and %own_out a thread's word of each. %smem is 8 KiB.
_KERNEL = """
.visible .entry planted(.param .u64 x, .param .u64 out, .param .align 64 .b8 map[128])
{{
.reg .pred %p<8>, %first; .reg .b16 %h<8>; .reg .b32 %r<64>, %t, %smem, %own_smem, %bar;
.reg .b64 %d<8>, %x, %out, %own_x, %own_out, %map;
.shared .align 16 .b8 __dynamic_shmem__0;
ld.param.b64 %x, [x]; ld.param.b64 %out, [out]; mov.b64 %map, map; cvta.param.u64 %map, %map;
mov.u32 %t, %tid.x; setp.eq.b32 %first, %t, 0;
mad.wide.u32 %own_x, %t, 4, %x; mad.wide.u32 %own_out, %t, 4, %out;
mov.b32 %smem, __dynamic_shmem__0; mad.lo.u32 %own_smem, %t, 4, %smem; add.u32 %bar, %smem, 8184;
{}
ret;
}}
"""


def run(
    body,
    x=None,
    *,
    threads=128,
    blocks=1,
    cluster=1,
    tensor=None,
    registers=64,
    cancel=None,
    **settings,
):
    """`x` and the result are 1,024 words."""
    x = np.arange(1024, dtype=np.uint32) if x is None else np.resize(x, 1024).view(np.uint32)
    parameters = [{0: X}, {0: OUT}, {0: tensor} if tensor else {}]
    launch = Launch((blocks, 1, 1), (cluster, 1, 1), (threads, 1, 1), 8192, parameters)
    kernel = Kernel(_KERNEL.format(body), launch, registers, obeys_setmaxnreg=True)
    settings = Settings(**{"sm_count": 4, "shared_memory_bytes": 232_448} | settings)
    out = jax.ShapeDtypeStruct((1024,), "uint32")
    return kernel.run([x], [out], {}, settings, cancel=cancel or threading.Event())[0]
