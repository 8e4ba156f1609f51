"""`ModuleLink`: keeps a module and the slices of its `state_dict` from ever coming apart."""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import torch

from shardparam.base.dtypes import as_array
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.slices.link import Link
from shardparam.slices.slice import Slice
from shardparam.torch.arrays import to_torch
from shardparam.torch.guards import find_guard
from shardparam.torch.internals import ignoring_subclasses, registries
from shardparam.torch.inventory import Entry, Kind, Structure, take_inventory
from shardparam.torch.stored_names import ModuleNames


class Tie:
    """One slice's tensor."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.tensor = entry, entry.tensor
        self.is_sharded = False  # then the tensor has memory of its unit's, and else the slice's own
        self.at: int | None = None  # where the tensor's values should lie

    def note_address(self) -> None:
        self.at = self.tensor.data_ptr() if self.tensor.numel() else None


class ModuleLink(Link):
    def __init__(self, module: Any, ties: dict[Slice, Tie]) -> None:
        self.module, self.ties, self.slices = module, ties, list(ties)
        self.names = ModuleNames(module, {slice: tie.entry.names[1:] for slice, tie in ties.items()})
        self.buffers: ParameterTuple | None = None  # those that each step makes equal
        self.sharding: Any = None
        self.is_whole = False  # inside `sp.torch.gathered`
        self._structure = Structure(module)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a module that sp.from_torch has split cannot be copied or pickled; build another, and give it the "
            "state_dict() from inside sp.torch.gathered"
        )

    def follow_model(self) -> None:
        if self.sharding:
            self.sharding.abandon_backward()
        with ignoring_subclasses():
            for slice, tie in self.ties.items():
                self._follow(slice, tie)
        if self._structure.has_changed():
            self._check_entries()
            self._structure = Structure(self.module)

    def _check_entries(self) -> None:
        """A change is harmless if the `state_dict` has the same tensors as before, under the same names."""
        then, now = ({name: e for e in entries for name in e.names} for entries in self._inventories())
        for name in [*then, *now]:
            if name not in then or name not in now:
                change = f"{'gained' if name in now else 'lost'} {name!r}"
            elif now[name].kind is not Kind.EXTRA and now[name].tensor is not then[name].tensor:
                change = f"replaced {name!r}"
            else:
                continue
            raise RuntimeError(
                f"the module has {change} since sp.from_torch, so the parameters are no longer its own; "
                "finish changing the module first, and then call sp.from_torch"
            )

    def _inventories(self) -> tuple[list[Entry], list[Entry]]:
        return [tie.entry._replace(tensor=tie.tensor) for tie in self.ties.values()], take_inventory(self.module)

    def follow(self, slice: Slice) -> None:
        with ignoring_subclasses():
            self._follow(slice, self.ties[slice])

    def _follow(self, slice: Slice, tie: Tie) -> None:
        kind, (owner, attribute) = tie.entry.kind, tie.entry.places[0]
        if kind is Kind.EXTRA:
            self._take(slice, owner.get_extra_state())
            return
        if kind is Kind.WEIGHT:
            is_there = tie.at in (None, tie.tensor.data_ptr()) and tie.tensor.is_contiguous()
            if not (registries(owner)[0].get(attribute) is tie.tensor and is_there) and not self.is_whole:
                raise RuntimeError(
                    f"PyTorch has moved {slice.name!r} to new memory, as module.to(...) or assigning a new tensor "
                    "does; call sp.from_torch after that, or copy in place with copy_"
                )
            return
        current = registries(owner)[1].get(attribute)
        if tie.at not in (None, tie.tensor.data_ptr()):  # PyTorch may have freed the old memory, as share_memory does
            slice.adopt(np.empty(slice.shape, slice.dtype))
            if current is not tie.tensor:
                self._take(slice, current)
        elif current is not tie.tensor:  # it takes the values of a tensor that was assigned, and its own place back
            self._take(slice, current)
        else:
            return
        setattr(owner, attribute, tie.tensor)

    @staticmethod
    def _take(slice: Slice, tensor: Any) -> None:
        found = as_array(tensor, repr(slice.name)) if isinstance(tensor, torch.Tensor) else None
        if found is None or (found.shape, found.dtype) != (slice.shape, slice.dtype):
            now = type(tensor).__name__ if found is None else f"{found.dtype} {found.shape}"
            raise RuntimeError(
                f"{slice.name!r} was {slice.dtype} {slice.shape}, and is now {now}; call sp.from_torch again"
            )
        assert slice.array is not None
        np.copyto(slice.array, found)

    def adopted(self, slice: Slice) -> None:
        tie = self.ties[slice]
        assert slice.array is not None
        if tie.entry.kind is Kind.BUFFER:
            self._take(slice, tie.tensor)
        with ignoring_subclasses():
            if not tie.is_sharded:
                tie.tensor.data = to_torch(slice.array)
                tie.note_address()
        if guard := find_guard(tie.tensor):
            guard.copy = None
            guard.lift(tie.tensor, "lazy")
            if not (guard.reasons or guard.link):
                guard.remove(tie.tensor)

    def written(self, slices: Iterable[Slice]) -> None:
        edited = []
        for slice in slices:
            tie = self.ties[slice]
            if tie.entry.kind is Kind.EXTRA and slice.array is not None:
                tie.entry.places[0][0].set_extra_state(to_torch(slice.array.copy()))
            elif tie.is_sharded:
                self.sharding.outdate(slice)
            else:
                edited.append(tie.tensor)
        torch.autograd.graph.increment_version(edited)

    def stepped(self) -> None:
        self.unweighted = ""
        if self.buffers:
            self.buffers.broadcast()

    def depends_on_batches(self) -> str | None:
        for name, module in self.module.named_modules():
            is_running = getattr(module, "track_running_stats", False) or isinstance(module, torch.nn.SyncBatchNorm)
            if module.training and is_running:
                return f"{name or type(module).__name__!r} keeps or shares batch statistics"
        return None
