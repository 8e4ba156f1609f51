"""The globals that each simulated rank has for itself, as a process would."""

import pickle
import random
import sys
from typing import Any

from numpy.random import mtrand


def _capture() -> tuple[Any, ...]:
    return mtrand.get_bit_generator(), pickle.dumps(mtrand.get_state(legacy=False)), random.getstate()


class ProcessState:
    """NumPy's and `random`'s global generators, and `__main__`. Each rank starts with the caller's, rank `None`."""

    def __init__(self, ranks: int) -> None:
        self._saved: dict[int | None, Any] = dict.fromkeys(range(ranks), (_capture(), sys.modules["__main__"]))

    def switch(self, leaving: int | None, following: int | None) -> None:
        now = _capture()
        self._saved[leaving] = (now, sys.modules["__main__"])
        (generator, numpy_state, python_state), sys.modules["__main__"] = self._saved[following]
        if (generator, numpy_state) != now[:2]:
            mtrand.set_bit_generator(generator)
            mtrand.set_state(pickle.loads(numpy_state))
        if python_state != now[2]:
            random.setstate(python_state)
