"""The globals that each simulated rank has for itself, as a process would."""

import copy
import ctypes
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple


class _Globals(NamedTuple):
    """One rank's values of the process's globals, kept while other ranks run."""

    bit_generator: Any
    spare_normal: float | None  # NumPy draws normals in pairs, and keeps the second outside the bit generator
    python_state: Any
    modules: dict[str, ModuleType]


def _memory_of(value: object) -> bytes:
    return ctypes.string_at(id(value) + object.__basicsize__, type(value).__basicsize__ - object.__basicsize__)


class _TorchStates:
    """Switches PyTorch's global generator between ranks.

    PyTorch may be imported at any time. A rank that has not seen its generator yet starts as the caller's.
    """

    def __init__(self, seeded_apart: bool) -> None:
        self._states: dict[int | None, Any] = {}
        self._seeded_apart = seeded_apart

    def switch(self, leaving: int | None, following: int | None) -> None:
        if (generator := getattr(sys.modules.get("torch"), "default_generator", None)) is None:
            return
        self._states[leaving] = generator.get_state()
        if following in self._states or (None in self._states and not self._seeded_apart):
            generator.set_state(self._states[following if following in self._states else None])
        elif following is not None:  # as processes that nobody seeds, but alike in every run
            generator.manual_seed(0x5EED + following)


class ProcessState:
    """The global generators of NumPy, `random` and PyTorch, `__main__`, and the modules that `is_private` accepts.

    Each rank starts with copies of the caller's generators. The caller counts as rank `None`.
    """

    def __init__(self, ranks: int, is_private: Callable[[ModuleType], bool] | None = None) -> None:
        from numpy.random import mtrand

        self._numpy: Any = mtrand
        self._is_private, self._shared = is_private, set(sys.modules) - {"__main__"}
        self._present = _Globals(None, None, None, {"__main__": sys.modules["__main__"]})
        self._marks: tuple[Any, ...] = (None, None, None)
        first = self._capture()
        self._saved: dict[int | None, _Globals] = {
            rank: first._replace(bit_generator=copy.deepcopy(first.bit_generator)) for rank in range(ranks)
        }

        self._torch = _TorchStates(seeded_apart=is_private is not None)

    def _take_marks(self) -> tuple[Any, ...]:
        """Cheap signs of a change: reading out a generator's state takes longer than a whole collective."""
        python: Any = random.getstate.__self__  # type: ignore[attr-defined]
        modules = len(sys.modules), next(reversed(sys.modules))
        return _memory_of(self._numpy.get_state.__self__), (_memory_of(python), python.gauss_next), modules

    def _capture(self) -> _Globals:
        _, spare, python_state, modules = self._present
        numpy_changed, python_changed, modules_changed = (a != b for a, b in zip(self._take_marks(), self._marks))
        if numpy_changed:
            state = self._numpy.get_state(legacy=False)
            spare = state["gauss"] if state["has_gauss"] else None
        if python_changed:
            python_state = random.getstate()
        modules = {name: sys.modules[name] for name in modules if name in sys.modules}
        if modules_changed and self._is_private:
            for name in sys.modules.keys() - self._shared - modules.keys():
                if self._is_private(sys.modules[name]):
                    modules[name] = sys.modules[name]
                else:
                    self._shared.add(name)
        return _Globals(self._numpy.get_bit_generator(), spare, python_state, modules)

    def switch(self, leaving: int | None, following: int | None) -> None:
        old = self._saved[leaving] = self._capture()
        new = self._present = self._saved[following]
        for name in old.modules.keys() - new.modules.keys():
            del sys.modules[name]
        sys.modules.update(new.modules)
        self._numpy.set_bit_generator(new.bit_generator)  # which drops the spare normal
        if new.spare_normal is not None:
            self._numpy.set_state(new.bit_generator.state | {"has_gauss": 1, "gauss": new.spare_normal})
        if new.python_state != old.python_state:
            random.setstate(new.python_state)
        self._marks = self._take_marks()
        self._torch.switch(leaving, following)
