"""Applies a pass to a jaxpr, and to the bodies of the `jit`s, loops and other calls inside it."""

import weakref
from collections.abc import Hashable
from typing import Any

from jax.extend import core

from cubek_jax._compat.tracing import CONTAINERS
from cubek_jax._rewrite.graph import Equation

# A function that JAX traced once must stay one function, or it would be compiled again.
# None stands for "unchanged", since a value that referred to its key would keep it alive.
_results: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


class Pass:
    """Rewrites jaxprs. A subclass is a frozen dataclass, so that equal passes share results."""

    def __call__(self, jaxpr: Any) -> Any:
        """Returns the rewritten jaxpr, which is the same object if nothing changed."""
        known = _results.setdefault(jaxpr, {})
        if self not in known:
            equations = self.edit(jaxpr)
            known[self] = None if equations == list(jaxpr.eqns) else jaxpr.replace(eqns=equations)
        return jaxpr if known[self] is None else known[self]

    def edit(self, jaxpr: Any) -> list[Equation]:
        """Returns the new equations. It calls `enter` on those that may hold other jaxprs."""
        raise NotImplementedError

    def enter(self, equation: Equation) -> Equation:
        if equation.primitive.name not in CONTAINERS:
            return equation
        params = {name: self.parameter(name, value) for name, value in equation.params.items()}
        is_same = all(params[name] is value for name, value in equation.params.items())
        return equation if is_same else equation.replace(params=params)

    def parameter(self, name: str, value: Any) -> Any:
        if name == "branches":
            return value if (branches := tuple(map(self, value))) == value else branches
        return self(value) if isinstance(value, core.Jaxpr) else value
