"""The exceptions and warnings that cubek_jax raises."""

__all__ = ["FallbackWarning", "InvalidBlueprintError", "KernelUnavailableError", "TuningFileError"]


class InvalidBlueprintError(ValueError):
    """A forced blueprint is illegal, or no legal blueprint satisfies the hints."""


class KernelUnavailableError(NotImplementedError):
    """No kernel can run this call, and the chosen `ck.implementation` does not fall back."""


class TuningFileError(ValueError):
    """A file cannot be loaded as a `Tuning`. The message names it and the cause."""


class FallbackWarning(UserWarning):
    """A call on a GPU fell back to plain XLA, or `with_kernels` left large attention unfused."""
