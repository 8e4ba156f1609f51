"""How ranks meet over a module's gradients. Each says what it needs, and all serve every request.

So a rank may read `weight.grad` alone, as for a log: the others serve it from their own next read, their first edit
or their step. In the last two they stay until every rank has come.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from shardparam.base.errors import CollectiveError
from shardparam.comm.communicator import Communicator
from shardparam.gradients.reduction.early import Wish
from shardparam.torch.gradients.mean import Edits

_CALL = "a read of weight.grad after backward, or a step"


class Status(NamedTuple):
    """What some ranks have done with a module since its last reduction. Weights are given by number."""

    edit_digests: frozenset[int] = frozenset()  # each rank's digest of its edits of the means
    touched: frozenset[int] = frozenset()  # the means that the program has had in its hands
    changed: frozenset[int] = frozenset()  # the weights that PyTorch has written to
    discarded: frozenset[bool] = frozenset()  # whether each rank has cleared gradients that were never reduced
    has_shares: bool = False
    wish: Wish = Wish([], True)

    def combine(self, other: Status) -> Status:
        return Status(
            self.edit_digests | other.edit_digests,
            self.touched | other.touched,
            self.changed | other.changed,
            self.discarded | other.discarded,
            self.has_shares or other.has_shares,
            self.wish.combine(other.wish),
        )


class NormRequest(NamedTuple):
    """Asks for the norm of a weight's mean after some edits."""

    number: int
    order: float
    edits: Edits


class Requests(NamedTuple):
    """What some ranks need of one module's gradients."""

    status: Status = Status()
    reads: bool = False  # their means
    wholes: bool = False  # the means, joined from their shares
    norms: frozenset[NormRequest] = frozenset()
    edits: bool = False  # nothing: they are about to edit them, as a clip does
    finishes: bool = False  # nothing more: a step is about to use them
    has_read: bool = False  # one that finishes has read them, and has had no backward pass since

    def combine(self, other: Requests) -> Requests:
        return Requests(
            self.status.combine(other.status),
            self.reads or other.reads,
            self.wholes or other.wholes,
            self.norms | other.norms,
            self.edits or other.edits,
            self.finishes or other.finishes,
            self.has_read or other.has_read,
        )


class Served(Protocol):
    """What a meeting needs of a `ModuleGradients`."""

    world: Communicator
    key: tuple[int, str]

    def serve(self, requests: Requests) -> None: ...


def _combine(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Any, Any]:
    by_module = dict(first[0])
    for key, requests in second[0].items():
        by_module[key] = by_module[key].combine(requests) if key in by_module else requests
    return by_module, first[1] & second[1]


def meet(module: Served, make: Callable[[], Requests], known: list[Any]) -> Status:
    """Collective over the world: returns the module's status once this rank's requests are served.

    Meanwhile it serves the others' requests, for any of the `known` modules.
    """
    by_key = {other.key: other for other in known}
    while True:
        mine = make()
        by_module, known_to_all = module.world.agree(_CALL, ({module.key: mine}, frozenset(by_key)), _combine)
        asked = {key: r for key, r in sorted(by_module.items()) if r.reads or r.wholes or r.norms}
        if asked or len(by_module) > 1:
            _check(by_module, asked, known_to_all)
        for key, requests in asked.items():
            by_key[key].serve(requests)
        found = by_module[module.key]
        if not ((mine.edits and asked) or (mine.finishes and (asked or found.edits))):
            return found.status


def _check(by_module: dict[Any, Requests], asked: dict[Any, Requests], known_to_all: frozenset[Any]) -> None:
    if not asked or not known_to_all.issuperset(asked):
        modules = " and ".join(f"{title} (number {number + 1} of from_torch)" for number, title in sorted(by_module))
        raise CollectiveError(
            f"ranks disagree: they read or step the gradients of different modules, {modules}; the first read of "
            "weight.grad after backward is collective, so do the same on every rank"
        )
    for (_, title), requests in asked.items():
        is_lagging = requests.has_read or (requests.finishes and len(requests.status.discarded) > 1)
        if requests.reads and (requests.wholes or requests.norms or requests.edits or is_lagging):
            raise CollectiveError(
                f"ranks disagree: some read the gradients of {title} from one backward pass, and others have gone on "
                "to the next; a rank may read weight.grad alone only if the others clip or step next"
            )
