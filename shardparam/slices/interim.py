"""States of a variable's values that are not meant to last, and what may be done in each."""

import enum
import threading
from typing import NamedTuple


class Use(enum.Flag):
    """What an operation does with a variable's values."""

    READ = enum.auto()  # take the values for the parameter's own, as a clone or a checkpoint of the weights does
    UPDATE = enum.auto()  # go on from them, as a step does, or a checkpoint that holds an optimizer's state
    REPLACE = enum.auto()  # overwrite them whole


class Interim(NamedTuple):
    """A passing state of some values, with the uses that it allows."""

    situation: str
    allows: Use
    thread: int | None = None  # the only one that it allows anything

    def check(self, use: Use, action: str, name: str) -> None:
        if use not in self.allows:
            raise RuntimeError(f"cannot {action} {name!r} {self.situation}")
        if self.thread not in (None, threading.get_ident()):
            raise RuntimeError(f"cannot {action} {name!r} while another thread has it {self.situation}")


GATHERED = Interim("inside `gathered`, where parameters are temporary copies; leave the block first", Use(0))


def averaged() -> Interim:
    situation = (
        "inside apply(), where it holds its average: the exit would undo a change, and only the weights alone can be "
        "saved; leave the block first"
    )
    return Interim(situation, Use.READ, threading.get_ident())


def torn_by(operation: str, error: BaseException) -> Interim:
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    return Interim(f"after {operation} that stopped half way ({cause}); load a checkpoint first", Use.REPLACE)
