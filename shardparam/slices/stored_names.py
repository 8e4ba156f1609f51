"""`StoredNames`: how a model of another library finds its tensors in a file."""

import re
from abc import ABC, abstractmethod
from typing import Any

# The submodules that `torch.compile` and activation checkpointing put around a model's own.
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_IN_A_NAME = re.compile(rf"({'|'.join(WRAPPERS)})\.")


def without_wrappers(name: str) -> str:
    """The name that a tensor has in the model without those submodules."""
    return _IN_A_NAME.sub("", name)


class StoredNames(ABC):
    """Says which stored names stand for a model's slices, and which ones show that the file is another model's."""

    @abstractmethod
    def other_names(self, slice: Any) -> list[str]:
        """The other names of a tied weight."""

    @abstractmethod
    def spellings(self, name: str) -> list[str]:
        """The other names under which the library would find a weight in a file."""

    @abstractmethod
    def conversions(self, shapes: dict[str, tuple[int, ...]], is_plain: bool) -> list[Any]:
        """The `Conversions` that the library would apply to stored tensors, which may be a plain `state_dict`."""

    @abstractmethod
    def may_lack(self, name: str) -> bool:
        """Whether the library makes a weight anew, without complaint, if a model's files lack it."""

    @abstractmethod
    def contradiction(self, name: str) -> str | None:
        """Why a file with a tensor that the model lacks, and would call `name`, is of another model, if it is."""

    @abstractmethod
    def adapters(self) -> list[dict[str, Any]]:
        """What a save must note, as JSON data, for the model's adapters to be folded into its weights later."""
