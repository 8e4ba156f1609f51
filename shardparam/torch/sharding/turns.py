"""`Turns`: lets the ranks along a sharded axis run different units, as with LayerDrop or sequences that end apart.

Each fetch and each reduce-scatter begins with a call check. If that finds the ranks at different ones, they all make
the earliest: those that did not ask for it give their slices, or no gradients. Then the others ask again. A rank that
has ended its forward or backward keeps helping until all have.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardparam.base.errors import CollectiveError
from shardparam.comm.group import Group
from shardparam.torch.internals import never_compiled


class Moment(enum.IntEnum):
    """What a rank is waiting for. The lowest goes first, so that ranks which lag behind catch up."""

    USE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    END = enum.auto()


class _Wish(NamedTuple):
    """The call that one rank is at."""

    module: int
    moment: Moment
    place: int
    call: str


class Turns:
    """Orders the collective calls of one sharded module, which is known on all ranks by its `digest`."""

    def __init__(self, group: Group, digest: int) -> None:
        self._group, self._digest = group, digest
        self._helpers: dict[tuple[Moment, int], Callable[[str], object]] = {}
        self._depth = 0

    def offer(self, moment: Moment, help_with: Callable[[str], object]) -> Callable[..., object]:
        """Registers how to join a call that this rank has not asked for, and returns the function that asks.

        Calls are offered in the order of the forward. That function takes the call's name, and its work.
        """
        place = -len(self._helpers) if moment is Moment.BACKWARD else len(self._helpers)
        self._helpers[moment, place] = help_with
        return lambda call, work: self._take(_Wish(self._digest, moment, place, call), work)

    def _take[Result](self, mine: _Wish, work: Callable[[], Result]) -> Result:
        """Collective along the axis: does the work once the other ranks join it."""
        with self._group.operation:
            while True:
                try:
                    return self._group.wishing(mine, work)
                except CollectiveError as error:
                    if not self._can_settle(error.wishes):
                        raise
                    first = min(error.wishes)
                if first == mine:
                    return work()
                self._helpers[first.moment, first.place](first.call)

    def _can_settle(self, wishes: list[_Wish | None]) -> bool:
        moments = [wish.moment for wish in wishes if wish and wish.module == self._digest]
        return len(moments) == self._group.size and min(moments) < Moment.END

    @never_compiled
    def end(self, what: str) -> None:
        """Collective along the axis: helps the other ranks until they have come here too."""
        call = f"the end of {what}"
        self._take(_Wish(self._digest, Moment.END, 0, call), lambda: self._group.agree(call))

    def insist_on_end(self, what: str) -> None:
        """`end`, for a rank that has given up. Any rank that is at another end raises, and comes here in turn."""
        while not self._group.transport.failure:
            with contextlib.suppress(CollectiveError):
                return self.end(what)
        return None

    @property
    def is_in_scope(self) -> bool:
        return self._depth > 0

    @contextlib.contextmanager
    def scope(self, what: str) -> Iterator[None]:
        """Collective along the axis, unless it lies inside another: within it the ranks may run different units."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if not self._depth:
            self.end(what)
