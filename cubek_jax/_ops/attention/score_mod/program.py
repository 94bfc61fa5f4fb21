"""A score function, recorded as straight-line arithmetic on scalars."""

from dataclasses import dataclass, field
from typing import Any

# What is read at an index that only a kernel can compute lies in one flat table of each kind.
TABLES = {"floats": "Z", "integers": "Y"}


@dataclass(frozen=True)
class Step:
    """`op` names a primitive, or one of these:

    "input": the score, an index or an operand, which `value` names.
    "constant": `value` is its bytes.
    "read": the element of its first input, flattened, at its second.
    """

    op: str
    inputs: tuple[int, ...]  # Earlier steps, by their numbers.
    dtype: Any
    shape: tuple[int, ...] = ()
    value: Any = None  # For a primitive, its parameters as pairs.
    result: int = 0  # Which of the primitive's results it is.
    primitive: Any = None


type Steps = tuple[Step, ...]


@dataclass(frozen=True)
class ScoreProgram:
    """The part of a score function that must be computed for every logit.

    Its inputs are the score, the tables, and *terms*: vectors along the queries, the keys or the
    diagonals, which XLA computes beforehand. Programs compare by what they compute.
    """

    steps: Steps  # With derivatives, and with no calls.
    logit: int
    slopes: tuple[tuple[str, int], ...]  # The logit's derivative by the score and by each term.
    obstacle: str | None  # Why no kernel can run it.
    definition: Steps = field(compare=False)  # For XLA. The last is the logit.
    label: str = field(compare=False)

    def __repr__(self) -> str:
        return self.label

    def slope(self, name: str) -> int:
        return dict(self.slopes)[name]

    @property
    def only_adds(self) -> bool:
        """Whether the logit is the score plus something that ignores it."""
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

    def has_constant_slope(self, name: str) -> bool:
        return self.steps[self.slope(name)].op == "constant"


def table_for(dtype: Any) -> str:
    return "floats" if "float" in dtype.name or "complex" in dtype.name else "integers"
