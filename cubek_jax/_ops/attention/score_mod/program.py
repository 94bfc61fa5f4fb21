"""Defines the program of a `score_mod`, as attention's problem holds it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cubek_jax._expr.program import Program, Steps

# Arrays that are read at an index which only the kernel can compute are joined into one flat table
# of floats and one of integers. This gives each table's axis a letter.
TABLES = {"floats": "Z", "integers": "Y"}
_ONE = np.float32(1).tobytes()


@dataclass(frozen=True, repr=False, kw_only=True)
class ScoreProgram(Program):
    """This is the part of a score function that must be computed for every logit.

    Its inputs are the score, the tables, and *terms*: vectors along the queries, the keys or the
    diagonals, which XLA computes beforehand. Its results are the logit, and then the logit's
    derivative by each input in `wrt`.
    """

    wrt: tuple[str, ...]
    obstacle: str | None  # This says why no kernel can run the program.
    definition: Steps = field(compare=False)  # XLA runs these steps, and the last is the logit.

    @property
    def logit(self) -> int:
        return self.results[0]

    def slope(self, name: str) -> int:
        """Returns the step that is the logit's derivative by this input."""
        return self.results[1 + self.wrt.index(name)]

    @property
    def only_adds(self) -> bool:
        """Says whether the logit is the score plus something that does not depend on the score."""
        if "score" in self.wrt and self.steps[self.slope("score")].value != _ONE:
            return False  # A custom derivative may give even the bare score another slope.
        is_sum: dict[int, bool] = {}  # It has an entry for each step that depends on the score.
        for number, step in enumerate(self.steps):
            if step.op == "input" and step.value == "score":
                is_sum[number] = True
            elif moving := [x for x in step.inputs if x in is_sum]:
                is_added = step.op == "add" or (step.op == "sub" and moving[0] == step.inputs[0])
                is_sum[number] = is_added and len(moving) == 1 and is_sum[moving[0]]
        return is_sum.get(self.logit, False)


def table_for(dtype: Any) -> str:
    return "floats" if "float" in dtype.name or "complex" in dtype.name else "integers"
