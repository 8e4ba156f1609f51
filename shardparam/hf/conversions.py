"""`Conversions`: how transformers renames, fuses, splits and stacks a file's tensors into a model's weights."""

import copy
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

lazy import torch

from shardparam.base.errors import CheckpointError
from shardparam.base.text import first_few
from shardparam.hf import adapters, internals
from shardparam.layout.boxes import Shape
from shardparam.slices.stored_names import without_wrappers


class Converter:
    """Makes one or several of a model's weights from the stored tensors that are its `sources`."""

    def __init__(self, model: Any, transform: Any, first_result: str) -> None:
        self._model, self._transform, self._first_result = model, transform, first_result
        self.sources: dict[str, str] = {}  # with the pattern that each has matched

    def run(self, read: Callable[[str], Any]) -> dict[str, Any]:
        """The weights by name. `read` gives a source as a tensor."""
        transform = copy.deepcopy(self._transform)
        for name, pattern in self.sources.items():
            transform.add_tensor(self._first_result, name, pattern, read(name))
        made = transform.convert(self._first_result, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


class Made(NamedTuple):
    """A weight that a converter makes."""

    converter: Converter
    shape: Shape


class Conversions:
    """What some stored tensors are to one of transformers' models, which may have peft's wrappers inside.

    Attributes:
        renamed: by stored name, the name of each tensor that is taken as it is. It may have or lack the prefix of the
            base model, or be none of the model's.
        made: the weights that are computed, by the model's names.
    """

    def __init__(
        self,
        model: Any,
        shapes: Mapping[str, Shape],
        transforms: list[Any] | None = None,
        is_plain: bool = False,
    ) -> None:
        """`is_plain` says that they are a `state_dict`, in which a tensor under the model's own name is as it is."""
        self.own_names = {adapters.base_name(without_wrappers(name)): True for name in model.state_dict(keep_vars=True)}
        self.renamed: dict[str, str] = {}
        self.made: dict[str, Made] = {}
        kept = self.own_names if is_plain else ()
        transforms = internals.transforms_of(model) if transforms is None else transforms
        for converter in self._group(model, list(shapes), transforms, kept):
            self._try(converter, shapes)

    def is_taken(self, name: str) -> bool:
        """Whether a tensor is stored under this name, and keeps it."""
        return self.renamed.get(name) == name

    def _group(self, model: Any, names: list[str], transforms: list[Any], kept: Container[str]) -> list[Converter]:
        loading, found = internals.loading(), dict[str, Converter]()
        renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
        converting = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
        by_pattern = {pattern: transform for transform in converting for pattern in transform.source_patterns}
        for name in sorted(names, key=loading.dot_natural_key):  # the order in which experts are stacked
            if name in kept:
                self.renamed[name] = name
                continue
            renamed, pattern = loading.rename_source_key(name, renamings, converting)
            own, _ = loading.rename_source_key(renamed, [], [], model.base_model_prefix, self.own_names)
            if own not in self.own_names:
                self.renamed[name] = name if pattern or name in self.own_names else renamed
            elif pattern is None:
                self.renamed[name] = renamed
            else:
                found.setdefault(own, Converter(model, by_pattern[pattern], own)).sources[name] = pattern
        return list(found.values())

    def _try(self, converter: Converter, shapes: Mapping[str, Shape]) -> None:
        """Runs a converter without values, to learn what it makes."""
        empty = {name: torch.empty(shapes[name], device="meta") for name in converter.sources}
        try:
            results = converter.run(empty.__getitem__)
        except Exception as error:
            sources = first_few([repr(name) for name in converter.sources], 3)
            raise CheckpointError(f"transformers cannot convert {sources} into the model's weights: {error}") from error
        unchanged = {id(tensor): name for name, tensor in empty.items()}
        for name, tensor in results.items():
            if source := unchanged.pop(id(tensor), None):
                self.renamed[source] = name
            else:
                self.made[name] = Made(converter, tuple(tensor.shape))
