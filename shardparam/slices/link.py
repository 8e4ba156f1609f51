"""`Link`: what ties slices to the tensors of another library, which uses the same values."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from shardparam.slices.stored_names import StoredNames


class Link(ABC):
    """One serves all of a model's slices, which it is given as `Any` since they refer to it."""

    slices: list[Any]
    names: StoredNames
    unweighted: str = ""  # why the gradients made since the last step have counted all ranks alike, if they have

    @abstractmethod
    def follow_model(self) -> None:
        """Before an operation on a tuple: catch up with changes to the model, or raise."""

    @abstractmethod
    def follow(self, slice: Any) -> None:
        """Before a slice's memory is touched: the library may have moved or freed it."""

    @abstractmethod
    def adopted(self, slice: Any) -> None:
        """The slice has got its first values, in new memory."""

    @abstractmethod
    def written(self, slices: Iterable[Any]) -> None:
        """We have changed the values of these."""

    @abstractmethod
    def stepped(self) -> None:
        """Collective over the world: an optimizer has made a step."""

    @abstractmethod
    def depends_on_batches(self) -> str | None:
        """What in the model keeps statistics of the batches that a rank sees, if anything does."""


def note_written(slices: Iterable[Any]) -> None:
    by_link: dict[Link, list[Any]] = {}
    for slice in slices:
        if slice.link:
            by_link.setdefault(slice.link, []).append(slice)
    for link, its in by_link.items():
        link.written(its)
