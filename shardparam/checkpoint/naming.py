"""Finding parameters among stored names: a mapping, ties, a model's prefixes, and another architecture."""

import functools

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.catalog import Catalog, Tensor
from shardparam.checkpoint.comparing import Values, gap
from shardparam.parameters.members import Members
from shardparam.slices.link import Link
from shardparam.slices.slice import Slice
from shardparam.slices.stored_names import without_wrappers

_OF_ACTIVATIONS = ("input_scale", "output_scale", "k_scale", "v_scale")  # a quantizer's, which floats do not need


def split_state_name(name: str) -> tuple[str, str]:
    """`optimizer/<kind>/<slot>.` and the parameter's name, which is empty for what belongs to no parameter."""
    head, dot, rest = name.partition(".")
    return head + dot, rest


class Names:
    def __init__(self, catalog: Catalog, mapping: dict[str, str] | None) -> None:
        """`mapping` gives the stored name for each of the parameters' own."""
        self._catalog, self._mapping = catalog, mapping
        self.used: set[str] = set()

    @functools.cached_property
    def _by_plain_name(self) -> dict[str, Tensor]:
        return {without_wrappers(name): tensor for name, tensor in self._catalog.tensors.items()}

    def stored(self, key: str, is_state: bool) -> str:
        head, name = split_state_name(key) if is_state else ("", key)
        return head + self._mapping.get(name, name) if self._mapping else key

    def _look_up(self, head: str, name: str, link: Link | None) -> Tensor | None:
        if found := self._catalog.tensors.get(head + name):
            return found
        names = [plain := without_wrappers(name), *(link.names.spellings(plain) if link else ())]
        return next(filter(None, (self._by_plain_name.get(head + other) for other in names)), None)

    def find(self, stored: str, slice: Slice, is_state: bool = False) -> Tensor | None:
        """The tensor that is stored under a name, or under any other that the slice, or the state's owner, has."""
        (head, name), link = split_state_name(stored) if is_state else ("", stored), slice.link
        ties = [self.stored(other, False) for other in link.names.other_names(slice)] if link and not is_state else []
        found = [tensor for name in (name, *ties) if (tensor := self._look_up(head, name, link))]
        if not found:
            return None
        first, *others = found
        for other in others:
            if other is not first and (first.shape != other.shape or gap(Values(first), Values(other)).elements):
                raise CheckpointError(
                    f"{first.name!r} and {other.name!r} are one tied weight, but {self._catalog.path} holds different "
                    "values for them; untie them in the model"
                )
        self.used.update(tensor.name for tensor in found)
        return first

    def check_architecture(self, members: Members) -> None:
        """Raise if a name that was not used shows that the files are of another model than a whole one here."""
        asked = set(members.slices)
        whole = [link for link in members.links if asked.issuperset(link.slices)]
        surplus = self._catalog.tensors.keys() - self.used - self._catalog.state if whole else ()
        for name in sorted(surplus):
            if name.rpartition(".")[2] in _OF_ACTIVATIONS:
                continue
            reasons = [link.names.contradiction(without_wrappers(name)) for link in whole]
            if reason := next(filter(None, reasons), None):
                raise CheckpointError(
                    f"{self._catalog.path} holds {name!r}, but {reason}, so it is of another architecture; "
                    "build the model that was saved, or pass strict=False to load what fits"
                )
