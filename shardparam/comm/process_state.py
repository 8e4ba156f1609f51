"""The globals that each simulated rank has for itself, as a process would."""

import pickle
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from numpy.random import mtrand


class _Globals(NamedTuple):
    bit_generator: Any
    numpy_state: bytes
    python_state: Any
    modules: dict[str, ModuleType]


class ProcessState:
    """NumPy's and `random`'s global generators, `__main__`, and the modules that `is_private` accepts.

    Each rank starts with the caller's generators. The caller counts as rank `None`.
    """

    def __init__(self, ranks: int, is_private: Callable[[ModuleType], bool] | None = None) -> None:
        self._is_private, self._shared = is_private, set(sys.modules) - {"__main__"}
        self._saved: dict[int | None, _Globals] = dict.fromkeys(range(ranks), self._capture())

    def _capture(self) -> _Globals:
        modules = {"__main__": sys.modules["__main__"]}
        if self._is_private:
            for name in sys.modules.keys() - self._shared - modules.keys():
                if self._is_private(sys.modules[name]):
                    modules[name] = sys.modules[name]
                else:
                    self._shared.add(name)
        state = pickle.dumps(mtrand.get_state(legacy=False))
        return _Globals(mtrand.get_bit_generator(), state, random.getstate(), modules)

    def switch(self, leaving: int | None, following: int | None) -> None:
        old = self._saved[leaving] = self._capture()
        new = self._saved[following]
        for name in old.modules.keys() - new.modules.keys():
            del sys.modules[name]
        sys.modules.update(new.modules)
        if new[:2] != old[:2]:
            mtrand.set_bit_generator(new.bit_generator)
            mtrand.set_state(pickle.loads(new.numpy_state))
        if new.python_state != old.python_state:
            random.setstate(new.python_state)
