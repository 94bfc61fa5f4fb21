"""How the emulator says that it cannot go on."""


class KernelFaultError(RuntimeError):
    """The message names the kernel, the instruction, the thread and the rule that was broken."""


class UnknownInstructionError(NotImplementedError):
    """The emulator does not know what some part of a kernel means, and will not guess."""


class RuleError(Exception):
    """A broken rule, before it is known where. `at` counts among the threads or addresses."""

    def __init__(self, rule: str, at: int = 0) -> None:
        super().__init__(rule)
        self.at = at


def require(condition: object, rule: str) -> None:
    if not condition:
        raise RuleError(rule)
