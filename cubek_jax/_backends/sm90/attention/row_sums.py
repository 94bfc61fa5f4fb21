"""Sums each row of the rounded weights, which a derivative needs: see `remainder.py`.

Threads would take three instructions for each weight to widen and add them. So the tensor cores
multiply the weights by a matrix of equal *shares*, eight columns wide, beside P V. Threads do the
work only if a blueprint leaves no room for that matrix or for its sums.
"""

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import mosaic
from cubek_jax._backends.sm90 import tma
from cubek_jax._backends.sm90.attention.consumer import Consumer
from cubek_jax._backends.sm90.attention.shared import SharedStorage
from cubek_jax._compat import pallas
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.online_softmax import OnlineSoftmax
from cubek_jax._kernels.common.registers import fill, varying_zero
from cubek_jax._ops.attention.fused.consumer import Parts, Tiles, split, transposed
from cubek_jax._ops.attention.fused.softmax import Update

_SUMS = "sums"


def fill_shares(shared: SharedStorage, warpgroup: Index) -> None:
    """Has the first consumer write the shares. The other waits for it before it reads them."""
    if shared.shares is None:
        return
    smem = shared.shares.at[0]

    @pl.when(warpgroup == 0)
    def _() -> None:
        layout = tma.strip_layout(mosaic.SWIZZLE_BYTES[0] // smem.dtype.itemsize)
        pallas.store(smem, fill(smem.shape, 1 / smem.shape[0], smem.dtype, layout))
        plgpu.commit_smem()


def shares(consumer: Consumer, step: Index) -> Parts:
    # Its descriptors never change, so they would be hoisted into registers but for this zero.
    return transposed([consumer.shared.shares.at[varying_zero(step)]])


def factors(consumer: Consumer, step: Index) -> dict[str, Parts]:
    """Returns what the weights are multiplied by, other than V, under the name of its total."""
    return {} if consumer.shared.shares is None else {_SUMS: shares(consumer, step)}


def taken_from(consumer: Consumer, softmax: OnlineSoftmax) -> tuple[OnlineSoftmax, Tiles]:
    """Moves the sums out of the softmax's state, if the tensor cores will add to them."""
    if consumer.shared.shares is None:
        return softmax, {}
    return softmax._replace(rounded_row_sums=None), {_SUMS: softmax.rounded_row_sums}


def put_back(softmax: OnlineSoftmax, totals: Tiles) -> OnlineSoftmax:
    return softmax._replace(rounded_row_sums=totals.get(_SUMS, softmax.rounded_row_sums))


def rounded(consumer: Consumer, update: Update) -> tuple[OnlineSoftmax, Parts]:
    """Rounds the weights for the tensor cores. Threads add them to any sums left in the state."""
    (softmax, p, alpha), problem = update, consumer.geometry.problem
    softmax, p = softmax.round(p, alpha, problem.weight_dtype)
    return softmax, split(p, problem)
