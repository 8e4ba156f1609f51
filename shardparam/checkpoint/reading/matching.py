"""Matching variables with stored tensors: by `stored_name`, by a tie, or by a model's other spellings."""

import functools
import itertools
import os
from collections.abc import Iterator

import numpy as np

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.format.names import split_state_name
from shardparam.checkpoint.reading.catalog import Catalog, Tensor
from shardparam.checkpoint.reading.converted import Converted, as_seen
from shardparam.hf.folder import CONFIG
from shardparam.hf.quantization import is_activation_scale
from shardparam.layout.boxes import chunks
from shardparam.parameters.members import Members
from shardparam.slices.link import Link
from shardparam.slices.slice import Slice
from shardparam.slices.stored_names import without_wrappers

_COMPARED_AT_ONCE = 1 << 19


class Matcher:
    """Finds the tensors of one load, and then judges those that were not used.

    `mapping` gives the stored name for each of the parameters' own, if the user has passed `stored_name`.
    """

    def __init__(self, catalog: Catalog, mapping: dict[str, str] | None, links: list[Link]) -> None:
        self._catalog, self._mapping = catalog, mapping
        shapes = {name: tensor.shape for name, tensor in catalog.tensors.items() if name not in catalog.state}
        # Without a configuration beside them, the files are no model's folder, but perhaps its plain `state_dict`.
        is_plain = bool(catalog.manifest) or not os.path.exists(os.path.join(catalog.source.folder, CONFIG))
        self._tensors = as_seen(catalog, [its for link in links for its in link.names.conversions(shapes, is_plain)])
        self._seen_as = {tensor.name: name for name, tensor in self._tensors.items()}
        self._used: set[str] = set()
        self._matches: list[tuple[str, str, Link | None]] = []  # of parameters: the stored name, the own, the model

    def stored_name(self, key: str, is_state: bool = False) -> str:
        """The name to look for."""
        if not self._mapping:
            return key
        slot, name = split_state_name(key) if is_state else ("", key)
        return slot + self._mapping.get(name, name)

    def find_parameter(self, key: str, slice: Slice) -> Tensor | Converted | None:
        """The tensor that is stored under a parameter's key, or under any other name that its slice has."""
        link, first = slice.link, None
        for name in [key, *link.names.other_names(slice)] if link else [key]:
            if not (tensor := self._look_up("", self.stored_name(name), link)):
                continue
            self._matches.append((self._seen_as.get(tensor.name, tensor.name), name, link))
            first = first or tensor
            if tensor is not first and not _are_equal(first, tensor):
                raise CheckpointError(
                    f"{first.name!r} and {tensor.name!r} are one tied weight, but {self._catalog.path} holds different "
                    "values for them; untie them in the model"
                )
        return first

    def find_state(self, key: str, owner: Slice | None) -> Tensor | None:
        """The tensor of some optimizer state, which belongs to the parameter with the slice `owner`, or to none."""
        slot, name = split_state_name(self.stored_name(key, is_state=True))
        found = self._look_up(slot, name, owner.link if owner else None)
        return found if isinstance(found, Tensor) else None

    def note_used(self, names: list[str]) -> None:
        """Count these stored tensors as used, although no variable holds them."""
        self._used.update(names)

    def check_architecture(self, members: Members) -> None:
        """Raise if a tensor that was not used shows that the files are of another model than a whole one here."""
        asked = set(members.slices)
        whole = {link for link in members.links if asked.issuperset(link.slices)}
        if not whole or not (unused := self._seen_as.keys() - self._used - self._catalog.state):
            return
        places = self._places()
        for name in sorted(unused):
            if is_activation_scale(name):
                continue
            plain = without_wrappers(self._seen_as[name])
            prefix = next((prefix for prefix in _prefixes(plain) if prefix in places), "")
            reasons = [
                link.names.contradiction(own + plain.removeprefix(prefix)) if link in whole else None
                for link, own in places.get(prefix, {}).items()
            ]
            if reasons and all(reasons):
                raise CheckpointError(
                    f"{self._catalog.path} holds {name!r}, but {reasons[0]}, so it is of another architecture; "
                    "build the model that was saved, or pass strict=False to load what fits"
                )

    def _places(self) -> dict[str, dict[Link, str]]:
        """For each prefix of the matched stored names: the models that it leads into, and their own prefix for it.

        If `bert.encoder.w` has matched `encoder.w`, then `bert.` is that model's root, and `cls.w` lies outside it.
        """
        places: dict[str, dict[Link, str]] = {}
        for stored, own, link in self._matches:
            stored, own = without_wrappers(stored), without_wrappers(own)
            for stored_prefix, own_prefix in zip(_prefixes(stored), _prefixes(own)):
                if stored.removeprefix(stored_prefix) != own.removeprefix(own_prefix):
                    break
                models = places.setdefault(stored_prefix, {})
                if link:
                    models.setdefault(link, own_prefix)
        return places

    @functools.cached_property
    def _by_plain_name(self) -> dict[str, Tensor | Converted]:
        named = itertools.chain(self._catalog.tensors.items(), self._tensors.items())  # `stored_name` may give either
        return {without_wrappers(name): tensor for name, tensor in named}

    def _look_up(self, slot: str, name: str, link: Link | None) -> Tensor | Converted | None:
        found = self._tensors.get(slot + name)
        if not found:
            plain = without_wrappers(name)
            spellings = [plain, *link.names.spellings(plain)] if link else [plain]
            found = next(filter(None, (self._by_plain_name.get(slot + other) for other in spellings)), None)
        if found:
            self._used.add(found.name)
        return found


def _prefixes(name: str) -> Iterator[str]:
    """`a.b.`, `a.` and the empty string for `a.b.c`."""
    while name:
        name = name[: name.rfind(".", 0, -1) + 1]
        yield name


def _are_equal(first: Tensor | Converted, second: Tensor | Converted) -> bool:
    """Whether two tensors have the same values, NaNs included."""
    if first.shape != second.shape:
        return False
    for box in chunks(first.shape, _COMPARED_AT_ONCE):
        a, b = first.read(box, first.dtype), second.read(box, second.dtype)
        if a.dtype == b.dtype and a.tobytes() == b.tobytes():
            continue
        if not np.array_equal(a.astype(float), b.astype(float), equal_nan=True):
            return False
    return True
