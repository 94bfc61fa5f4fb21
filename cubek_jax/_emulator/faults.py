"""The emulator raises these errors when it cannot go on."""


class KernelFaultError(RuntimeError):
    """A kernel broke a rule. The message names the kernel, instruction, thread and rule."""


class UnknownInstructionError(NotImplementedError):
    """The emulator does not know what some part of a kernel means, and will not guess."""


class RuleError(Exception):
    """A rule was broken by the thread or address at index `at`. Callers add the location."""

    def __init__(self, rule: str, at: int = 0) -> None:
        super().__init__(rule)
        self.at = at


def require(condition: object, rule: str) -> None:
    if not condition:
        raise RuleError(rule)
