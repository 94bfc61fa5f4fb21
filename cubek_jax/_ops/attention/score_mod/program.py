"""The program of a `score_mod`, as attention's problem holds it."""

from dataclasses import dataclass, field
from typing import Any

from cubek_jax._expr.program import Program, Steps

# Arrays that are read at an index which only the kernel can compute are joined into one flat table
# of floats and one of integers. This gives each table's axis a letter.
TABLES = {"floats": "Z", "integers": "Y"}


@dataclass(frozen=True, repr=False, kw_only=True)
class ScoreProgram(Program):
    """The part of a score function that must be computed for every logit.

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

    def has_constant_slope(self, name: str) -> bool:
        return self.steps[self.slope(name)].op == "constant"

    @property
    def only_adds(self) -> bool:
        """Whether the logit is the score plus something that does not depend on the score."""
        reading, adding = set(), set()  # The steps that depend on the score, and those that add.
        for number, step in enumerate(self.steps[: self.logit + 1]):
            moving = [x for x in step.inputs if x in reading]
            if step.op == "input" and step.value == "score":
                is_sum = True
            elif not moving:
                continue
            else:
                is_added = step.op == "add" or (step.op == "sub" and moving[0] == step.inputs[0])
                is_sum = is_added and len(moving) == 1 and moving[0] in adding
            reading.add(number)
            if is_sum:
                adding.add(number)
        return self.logit in adding


def table_for(dtype: Any) -> str:
    return "floats" if "float" in dtype.name or "complex" in dtype.name else "integers"
