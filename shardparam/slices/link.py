"""`Link`: what ties slices to the tensors of another library, which uses the same values."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from shardparam.comm.lanes import Job
from shardparam.slices.stored_names import StoredNames


class Link(ABC):
    """Tells a model of another library what happens to its slices. They are given as `Any`, since they refer to it."""

    slices: list[Any]  # in the model's order
    names: StoredNames

    @abstractmethod
    def follow_model(self) -> None:
        """Before an operation on a tuple: catches up with changes to the model, or raises."""

    @abstractmethod
    def follow(self, slice: Any) -> None:
        """Before a slice's memory is touched: the library may have moved or freed it, or its values be on their way."""

    @abstractmethod
    def lend(self, slice: Any) -> None:
        """`follow`, before the program is given the slice's array."""

    @abstractmethod
    def adopted(self, slice: Any) -> None:
        """The slice has got its first values, in new memory."""

    @abstractmethod
    def written(self, slices: Iterable[Any]) -> None:
        """We have changed the values of these."""

    @abstractmethod
    def check_load(self, slices: list[Any]) -> None:
        """Raises if a load of just these slices would leave the model wrong."""

    @abstractmethod
    def expect_values(self, slices: list[Any], job: Job) -> None:
        """A job is bringing these slices' new values. Whatever uses one must wait for it."""

    @abstractmethod
    def await_values(self) -> None:
        """Waits for all that `expect_values` was told of."""

    @abstractmethod
    def before_reduction(self, links: list[Link], weight: float | None, is_whole: bool) -> None:
        """Collective over the world, on the first of the links whose gradients are about to be reduced.

        It finishes what the program has begun with them. With `is_whole`, no gradient is left in shares.
        """

    @abstractmethod
    def describe(self) -> str:
        """What a summary says of how the model runs, if there is anything to say."""

    @abstractmethod
    def depends_on_batches(self) -> str | None:
        """What in the model keeps statistics of the batches that a rank sees, if anything does."""


def by_link(slices: Iterable[Any]) -> dict[Link, list[Any]]:
    found: dict[Link, list[Any]] = {}
    for slice in slices:
        if slice.link:
            found.setdefault(slice.link, []).append(slice)
    return found


def note_written(slices: Iterable[Any]) -> None:
    for link, its in by_link(slices).items():
        link.written(its)
