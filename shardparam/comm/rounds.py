"""The one loop over rounds. It gives each round a slot of a lane's scratch memory, and keeps several under way."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from shardparam.comm.group import Group
from shardparam.comm.lanes import Lane, Work

_SCRATCH_BYTES = 48 << 20  # for the rounds that a lane has under way
_LAG = 2  # so many rounds are in each stage at once: when one's messages have left, the next's keep the link busy


def count_slots(group: Group, stages: int, row_bytes: int) -> int:
    """How many rounds are under way at once, which is the same on all ranks. On one host a round stays in the cache."""
    if not group.hosts.are_several:
        return 1
    return max(1, min(_LAG * stages, _SCRATCH_BYTES // (3 * group.size * row_bytes)))


def run_rounds[Contents](
    lane: Lane, rounds: Iterable[Contents], run: Callable[[Contents, Lane, int], Work], slots: int, slot_bytes: int
) -> Work:
    """Calls `run(round, lane, address of its slot)` for each round. All of them must yield equally often.

    Every rank posts its messages in the same order.
    """
    scratch = lane.scratch(slots * slot_bytes)
    if slots == 1:
        for contents in rounds:
            yield from run(contents, lane, scratch)
        return
    waiting = (run(contents, lane, scratch + k % slots * slot_bytes) for k, contents in enumerate(rounds))
    under_way = deque[tuple[int, Work, Any]]()  # when each is due, and what it waits for
    for tick in itertools.count():
        while under_way and under_way[0][0] <= tick:
            _, round, posted = under_way.popleft()
            yield posted
            under_way.extend((tick + _LAG, round, posted) for posted in itertools.islice(round, 1))
        if len(under_way) < slots and (new := next(waiting, None)):
            under_way.extend((tick + _LAG, new, posted) for posted in itertools.islice(new, 1))
        elif not under_way:
            return
