"""Changes JAX only while one of our calls needs the change, and then puts everything back."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

type Patch = tuple[dict[Any, Any], Any, Any]  # A registry or a module's `vars`, a key and a value.


class Patches:
    """Applies patches when the first thread enters, and removes them when the last one leaves.

    Other threads see them meanwhile, so each must leave what is not our own call as it was.
    """

    def __init__(self, patches: Callable[[], list[Patch]]) -> None:
        self._patches, self._users, self._lock = patches, 0, threading.Lock()
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        self.hold()
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def hold(self) -> None:
        """Applies the patches, and does not remove them."""
        with self._lock:
            for table, key, value in [] if self._users else self._patches():
                if key in table:
                    self._undo.callback(table.__setitem__, key, table[key])
                else:
                    self._undo.callback(table.pop, key)
                table[key] = value
            self._users += 1
