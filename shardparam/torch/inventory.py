"""What a module holds: its `state_dict`, entry by entry, and whether that has changed."""

import enum
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardparam.base.errors import WrongTypeError
from shardparam.torch.construction.storage import recipe_of
from shardparam.torch.internals import ignoring_subclasses, registries


class Kind(enum.Enum):
    """What an entry of a `state_dict` is to its module."""

    WEIGHT = enum.auto()
    BUFFER = enum.auto()
    EXTRA = enum.auto()  # from `get_extra_state`


class Entry(NamedTuple):
    """One tensor of a `state_dict`."""

    names: list[str]  # a tied one has several
    kind: Kind
    tensor: Any
    places: list[tuple[Any, str]]  # the modules that hold it, and under which attribute


def take_inventory(module: Any) -> list[Entry]:
    """Raises if there is anything in the `state_dict` that cannot be followed."""
    registered: dict[int, tuple[Kind, list[tuple[Any, str]]]] = {}
    for owner in module.modules():
        for kind, registry in zip((Kind.WEIGHT, Kind.BUFFER), registries(owner)):
            for attribute, tensor in registry.items():
                registered.setdefault(id(tensor), (kind, []))[1].append((owner, attribute))
    entries: dict[int, Entry] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        _check_tensor(name, tensor)
        if name.rpartition(".")[2] == "_extra_state":
            owner = module.get_submodule(name.rpartition(".")[0])
            entries[-len(entries) - 1] = Entry([name], Kind.EXTRA, tensor, [(owner, "")])
        elif id(tensor) in registered:
            kind, places = registered[id(tensor)]
            entries.setdefault(id(tensor), Entry([], kind, tensor, places)).names.append(name)
        else:
            raise ValueError(f"the state_dict's {name!r} is made by a hook, and is no parameter or buffer to follow")
    for name, weight in module.named_parameters():
        if id(weight) not in entries and weight.requires_grad:
            raise ValueError(f"{name!r} is trained, but a hook keeps it out of the state_dict; freeze it or show it")
    return list(entries.values())


def _check_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise WrongTypeError(
            f"the state_dict's {name!r} is {type(tensor).__name__}, which a checkpoint cannot follow; "
            "make it a tensor, or keep it in a save's extra="
        )
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        raise WrongTypeError(f"{name!r} has no shape yet; run the module once before sp.from_torch")
    if tensor.is_meta:
        raise WrongTypeError(
            f"{name!r} is on the meta device, which has lost its initialization; build the module inside "
            "`with sp.torch.lazy():` instead"
        )
    if tensor.device.type != "cpu" or tensor.layout != torch.strided:
        raise WrongTypeError(
            f"{name!r} is a {tensor.layout} tensor on {tensor.device}; from_torch needs dense CPU tensors"
        )


def refuse_overlaps(entries: list[Entry]) -> None:
    def spans() -> Iterator[tuple[int, int, str]]:
        for names, kind, tensor, _ in entries:
            if tensor.numel() and kind is not Kind.EXTRA and recipe_of(tensor) is None:  # a lazy one has no memory
                reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
                yield tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size(), names[0]

    with ignoring_subclasses():
        for (_, stop, first), (start, _, second) in itertools.pairwise(sorted(spans())):
            if start < stop:
                raise ValueError(
                    f"{first!r} and {second!r} are different tensors in the same memory, which would come apart; tie "
                    "them by using one Parameter in both places, and transpose or slice it in forward"
                )


class Structure:
    """Tells quickly whether any module has gained, lost or replaced a tensor or submodule."""

    def __init__(self, module: Any) -> None:
        self._registries = [registry for owner in module.modules() for registry in registries(owner)]
        self._held = [value for registry in self._registries for value in registry.values()]  # so that ids stay theirs
        self._ids = list(map(id, self._held))

    def has_changed(self) -> bool:
        return list(map(id, itertools.chain.from_iterable(map(dict.values, self._registries)))) != self._ids
