"""`Link`: what ties slices to the tensors of another library, which uses the same values."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

# The submodules that `torch.compile` and activation checkpointing put around a model's own.
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_IN_A_NAME = re.compile(rf"({'|'.join(WRAPPERS)})\.")


def without_wrappers(name: str) -> str:
    return _IN_A_NAME.sub("", name)


class Link(ABC):
    """One serves all of a model's slices, which it is given as `Any` since they refer to it."""

    slices: list[Any]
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

    @abstractmethod
    def other_names(self, slice: Any) -> list[str]:
        """The other names of a tied weight."""

    @abstractmethod
    def spellings(self, name: str) -> list[str]:
        """The other names under which the library would find a weight in a file."""

    @abstractmethod
    def contradiction(self, stored_name: str) -> str | None:
        """How a stored name that the model lacks shows another architecture, if it does."""


def note_written(slices: Iterable[Any]) -> None:
    by_link: dict[Link, list[Any]] = {}
    for slice in slices:
        if slice.link:
            by_link.setdefault(slice.link, []).append(slice)
    for link, its in by_link.items():
        link.written(its)
