"""This backend serves Ampere and later: all threads load with `cp.async`, and run `mma.sync`."""

from cubek_jax._backends.sm80.attention import candidates as attention_candidates
from cubek_jax._backends.sm80.attention.backend import MmaAttention
from cubek_jax._backends.sm80.matmul import candidates
from cubek_jax._backends.sm80.matmul.backend import MmaMatmul
from cubek_jax._ops.backends import Backend

BACKEND = Backend(MmaMatmul, candidates, MmaAttention, attention_candidates)
