"""This module describes a call of a grouped matmul whose rows are copies of tokens."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.ragged_dot.problem import ROWS, RaggedProblem

TOKENS, CHOICES = "t", "j"


@dataclass(frozen=True, kw_only=True)
class RoutedProblem(RaggedProblem):
    """Describes a grouped matmul in which one array has `TOKENS` in place of `ROWS`.

    Two operands follow the groups' bounds: each row's token, and each token's rows, where -1 is
    none. A factor's tokens are gathered into rows, and a result's rows are summed into tokens.
    """

    own: ClassVar[str] = RaggedProblem.own + TOKENS + CHOICES

    @property
    def is_dual(self) -> bool:
        """Says whether a seventh operand, like B, makes a second product with A."""
        return False

    @property
    def is_twin(self) -> bool:
        """Says whether a seventh operand like B, times an eighth like A, adds to the product."""
        return False

    @cached_property
    def matmul(self) -> MatmulProblem:
        product = super().matmul
        further = product.signature.outputs * len(self.signature.further_outputs)
        return replace(product, signature=replace(product.signature, further_outputs=further))

    @cached_property
    def axes(self) -> list[str]:
        """Lists the axes of A, B and the result as the matmul sees them, with rows for tokens."""
        return [axes.replace(TOKENS, ROWS) for axes in super().axes]

    @property
    def gathered(self) -> int | None:
        """Returns the number of the factor that has tokens, or None if the result has them."""
        return next((at for at in (0, 1) if TOKENS in self.signature.inputs[at]), None)

    @property
    def whole(self) -> str:
        return ROWS + TOKENS + CHOICES

    @property
    def typical_values(self) -> dict[int, Any]:
        if self.mapped:
            return {}
        rows, tokens, choices = self.shape_of(self.whole[:3])
        order = np.random.default_rng(0).permutation(max(rows, tokens * choices))
        places = np.argsort(order)[: tokens * choices].reshape(tokens, choices)
        links = order[:rows] // choices % tokens, np.where(places < rows, places, -1)
        return super().typical_values | {4 + at: x.astype(np.int32) for at, x in enumerate(links)}


@dataclass(frozen=True, kw_only=True)
class RoutedPairProblem(RoutedProblem):
    """Describes the tokens' products with both the gate and the up matrices, or its transpose."""

    @property
    def is_dual(self) -> bool:
        return self.gathered is not None

    @property
    def is_twin(self) -> bool:
        return self.gathered is None


@dataclass(frozen=True, kw_only=True)
class RoutedGateProblem(RoutedProblem):
    """Describes `activation(x @ gate) * (x @ up) * scale`, and may also return the two products.

    The last two operands are the up matrices and each row's scale.
    """

    activation: str | None

    def __str__(self) -> str:
        saves = ", saving both products" * bool(self.signature.further_outputs)
        return f"{super().__str__()[:-1]}, {self.activation}{saves})"

    @property
    def is_dual(self) -> bool:
        return True

    @property
    def variant(self) -> str:
        return f"{super().variant} {self.activation}"

    @property
    def whole(self) -> str:
        return super().whole + "k"  # The gate needs whole sums.
