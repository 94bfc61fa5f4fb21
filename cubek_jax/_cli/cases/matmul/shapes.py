"""Lists matmuls of real models. `bench` times them, and a test records their blueprints."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax

NN, NT, TN, BATCHED = "mk,kn->mn", "mk,nk->mn", "km,kn->mn", "bmk,bkn->bmn"


@dataclass(frozen=True)
class ModelShape:
    name: str
    subscripts: str
    a: tuple[int, ...]
    b: tuple[int, ...]
    dtype: str = "bfloat16"
    out_dtype: str | None = None
    precision: str | None = None
    is_memory_bound: bool = False

    @property
    def inputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(jax.ShapeDtypeStruct(shape, self.dtype) for shape in (self.a, self.b))

    @property
    def flops(self) -> int:
        axes = self.subscripts.split("->")[0].replace(",", "")
        return 2 * math.prod(dict(zip(axes, self.a + self.b, strict=True)).values())

    def through(self, einsum: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        options = dict(precision=self.precision, preferred_element_type=self.out_dtype)
        return lambda a, b: einsum(self.subscripts, a, b, **options)


_thin = functools.partial(ModelShape, is_memory_bound=True)

MODEL_SHAPES = (
    ModelShape("Llama 3 8B, q", NN, (8192, 4096), (4096, 4096)),
    ModelShape("Llama 3 8B, k", NN, (8192, 4096), (4096, 1024)),
    ModelShape("Llama 3 8B, up", NN, (8192, 4096), (4096, 14336)),
    ModelShape("Llama 3 8B, up, dx", NT, (8192, 14336), (4096, 14336)),
    ModelShape("Llama 3 8B, up, dw", TN, (8192, 4096), (8192, 14336)),
    ModelShape("Llama 3 8B, up, int8", NT, (8192, 4096), (14336, 4096), "int8", "int32"),
    ModelShape("Llama 3 8B, up, fp8", NT, (8192, 4096), (14336, 4096), "float8_e4m3fn", "bfloat16"),
    _thin("Llama 3 8B, q, decoding 1", NN, (1, 4096), (4096, 4096)),
    _thin("Llama 3 8B, up, decoding 8", NT, (8, 4096), (14336, 4096)),
    _thin("Llama 3 8B, down, decoding 16", NN, (16, 14336), (14336, 4096)),
    _thin("Llama 3 8B, up, decoding 64", NN, (64, 4096), (4096, 14336)),
    _thin("Llama 3 8B, logits, decoding 32", NT, (32, 4096), (128256, 4096)),
    _thin("Llama 3 8B, scores, decoding", "bgqd,bsgd->bgqs", (32, 8, 4, 128), (32, 4096, 8, 128)),
    _thin("Mixtral, router", NN, (8192, 4096), (4096, 8)),
    ModelShape("Mixtral, experts", BATCHED, (8, 512, 4096), (8, 4096, 14336)),
    _thin("LoRA rank 16, up", NN, (8192, 16), (16, 4096)),
    _thin("LoRA rank 16, down, dw", TN, (8192, 4096), (8192, 16)),
    ModelShape("GPT-2, qkv", NN, (8192, 768), (768, 2304)),
    ModelShape("GPT-2, projection, dw", TN, (32768, 768), (32768, 768)),
    ModelShape("GPT-2, scores", "bthd,bshd->bhts", (8, 1024, 12, 64), (8, 1024, 12, 64)),
    ModelShape("GPT-2, values", "bhts,bshd->bthd", (8, 12, 1024, 1024), (8, 1024, 12, 64)),
    ModelShape("GPT-2, logits", NT, (4096, 768), (50257, 768)),
    _thin("GPT-2, logits, decoding 1", NT, (1, 768), (50257, 768)),
    ModelShape("ViT-B, qkv, one image", NN, (197, 768), (768, 2304)),
    ModelShape("ViT-B, up, 64 images", "btk,kn->btn", (64, 197, 768), (768, 3072)),
    ModelShape("ViT-B, scores", "bthd,bshd->bhts", (64, 197, 12, 64), (64, 197, 12, 64)),
    ModelShape("MiniLM, up, TF32", NN, (8192, 384), (384, 1536), "float32"),
    ModelShape("BERT-large, up, TF32", NN, (8192, 1024), (1024, 4096), "float32"),
    ModelShape("BERT-large, up, exact", NN, (8192, 1024), (1024, 4096), "float32", None, "highest"),
    ModelShape("covariance, exact", TN, (2**18, 256), (2**18, 256), "float32", None, "highest"),
    _thin("matrix-vector", "mk,k->m", (8192, 8192), (8192,), "float32"),
    _thin("point cloud, rotation", NN, (10**6, 3), (3, 3), "float32"),
    _thin("point cloud, rotation, dw", TN, (10**6, 3), (10**6, 3), "float32"),
    _thin("70,000 poses", BATCHED, (70_000, 4, 4), (70_000, 4, 4), "float32"),
    _thin("70,000 small heads", BATCHED, (70_000, 16, 16), (70_000, 16, 16)),
)
