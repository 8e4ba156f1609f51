"""`ModuleLink`: keeps a module and the slices of its `state_dict` from ever coming apart."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from shardparam.base.dtypes import as_array
from shardparam.base.errors import CheckpointError
from shardparam.base.text import table
from shardparam.comm.communicator import Communicator
from shardparam.comm.lanes import Job
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.slices.link import Link
from shardparam.slices.slice import Slice
from shardparam.torch.arrays import to_torch
from shardparam.torch.arrivals import Arrivals
from shardparam.torch.construction.origins import origins_of
from shardparam.torch.construction.recipes import Recorded
from shardparam.torch.construction.storage import recipe_of
from shardparam.torch.gradients.module_gradients import ModuleGradients
from shardparam.torch.guards import Guard, find_guard, gradient_of
from shardparam.torch.internals import (
    ignoring_subclasses,
    never_compiled,
    registries,
    set_versions,
    tensors_sharing_memory,
    version_of,
)
from shardparam.torch.inventory import Entry, Kind, Structure, take_inventory
from shardparam.torch.stored_names import ModuleNames


class Tie:
    """One slice's tensor, and where its values should lie."""

    def __init__(self, entry: Entry, is_sharded: bool, is_elsewhere: bool) -> None:
        self.entry, self.tensor = entry, entry.tensor
        self.is_sharded = is_sharded  # then the tensor has memory of its unit's
        self.is_elsewhere = is_elsewhere  # on other stages
        self.is_its_slice = not (is_sharded or is_elsewhere)  # in the same memory
        self.at: int | None = None
        self._expected_owners = 0  # of that memory, while nothing but the tensor and the slice refers to it

    def note_address(self) -> None:
        with ignoring_subclasses():
            self.at = self._address() if self.tensor.numel() else None

    def has_moved(self) -> bool:
        return self.at is not None and self.at != self._address()

    def _address(self) -> int:
        """A unit's memory changes with each fetch, but its storage stays."""
        return id(self.tensor.untyped_storage()) if self.is_sharded else self.tensor.data_ptr()

    def note_memory(self, is_borrowed: bool) -> None:
        """The tensor and the slice now share memory, which is PyTorch's if it `is_borrowed`."""
        self.note_address()
        self._expected_owners = _owners_of_unshared_memory(self.tensor.dtype, is_borrowed)

    def note_lent(self) -> None:
        """The program has the slice's array, and nothing tells how long it keeps that."""
        self._expected_owners = 0

    def is_sole_owner(self) -> bool:
        with ignoring_subclasses():
            return 0 < tensors_sharing_memory(self.tensor) == self._expected_owners


@functools.cache
def _owners_of_unshared_memory(dtype: Any, is_borrowed: bool) -> int:
    sample = torch.nn.Parameter(torch.zeros(1, dtype=dtype), requires_grad=False)
    array = as_array(sample, "a weight") if is_borrowed else None
    count = tensors_sharing_memory(sample)
    del array
    return count


def _weight_at(owner: Any, attribute: str) -> Any:
    """A parametrization, as peft puts around experts for a call, keeps the weight as its `original`."""
    weights, _, children = registries(owner)
    if attribute not in weights and attribute in children.get("parametrizations", ()):
        return getattr(children["parametrizations"][attribute], "original", None)
    return weights.get(attribute)


class ModuleLink(Link):
    """Follows what PyTorch does to a module's tensors, and tells PyTorch what shardparam does to their slices."""

    def __init__(self, module: Any, world: Communicator, replicas: Communicator, ties: dict[Slice, Tie]) -> None:
        self.replicas = replicas  # this rank, and one for each other batch
        self.module, self.ties, self.slices = module, ties, list(ties)
        self.names = ModuleNames(module, {slice: tie.entry.names[1:] for slice, tie in ties.items()})
        self.gradients = ModuleGradients(world, type(module).__name__, self._sync_buffers)
        self.sharding: Any = None
        self.stage: Any = None
        self._tensor_parallelism: Any = None
        self._experts: list[Any] = []
        self._turns: list[Any] = []
        self._is_unread = False
        self.is_whole = False  # inside `sp.torch.gathered`
        self.is_padding = False  # the forward that is running repeats a batch, only to keep the other ranks company
        self._buffers: ParameterTuple | None = None
        self._structure, self._arrivals = Structure(module), Arrivals()
        by_tensor = {id(tie.tensor): slice for slice, tie in ties.items()}
        computed = {s: tie.tensor for s, tie in ties.items() if not isinstance(recipe_of(tie.tensor), Recorded)}
        origins = {s: [by_tensor[id(w)] for w in origins_of(t) if id(w) in by_tensor] for s, t in computed.items()}
        self._origins = {slice: its for slice, its in origins.items() if its}  # until it is loaded or trained

    def use_params(self, params: ParameterTuple) -> None:
        self.params, self._members = params, dict(zip(params.members.slices, params.members.variables))

    def initialize_on_use(self) -> None:
        """The module is a pretrained one, so the first use of a lazy weight gives all their values."""
        self._is_unread = True
        for guard in filter(None, (find_guard(tie.tensor) for tie in self.ties.values())):
            guard.initialize_on_use(self.initialize_if_pretrained)

    @never_compiled
    def initialize_if_pretrained(self) -> None:
        """Collective over the world, the first time."""
        if self._is_unread:
            with torch.inference_mode(False):
                self.params.init_data()
            self._is_unread = False

    def prepare_for_reading(self, use: str) -> None:
        """Returns once all its slices have their values, or raises. For a lazy pretrained model it is collective."""
        self.follow_model()
        self.await_values()
        for guard in filter(None, (find_guard(tie.tensor) for tie in self.ties.values())):
            guard.await_slice(use)

    def member(self, slice: Slice) -> Any:
        return self._members[slice]

    @property
    def has_collective_forward(self) -> bool:
        """Whether ranks with different samples must run the module equally often."""
        syncs = (isinstance(module, torch.nn.SyncBatchNorm) and module.training for module in self.module.modules())
        return bool(self._turns) or any(syncs)

    def use_sharding(self, sharding: Any) -> None:
        self.sharding = sharding

    def use_tensor_parallelism(self, split_module: Any) -> None:
        self._tensor_parallelism = split_module

    def use_stage(self, stage: Any) -> None:
        self.stage = stage

    def use_experts(self, experts: list[Any]) -> None:
        self._experts = experts

    def use_turns(self, turns: list[Any]) -> None:
        """One for each axis along which ranks with different samples run the module together."""
        self._turns = turns

    @contextlib.contextmanager
    def scope(self, what: str) -> Iterator[None]:
        """Inside it those ranks may make different calls of the module, and even different numbers of them."""
        with contextlib.ExitStack() as scopes:
            for turns in () if self.is_whole else self._turns:
                scopes.enter_context(turns.scope(what))
            yield

    def leave_together(self, what: str) -> None:
        """Collective along the axes of its turns, also after an exception on one rank: the others then raise too."""
        for turns in self._turns:
            if not turns.is_in_scope:  # whose own end the others may have come to
                turns.insist_on_end(what)

    def describe(self) -> str:
        parts = [part.describe() for part in (self.stage, self._tensor_parallelism) if part]
        if self._experts:
            parts.append(table([["experts", "form"], *(experts.describe() for experts in self._experts)], right=0))
        return "\n\n".join(filter(None, parts))

    def buffers_on_all_stages(self) -> list[Any]:
        ties = self.ties.items()
        return [tie.tensor for slice, tie in ties if tie.entry.kind is Kind.BUFFER and not slice.placement.layout]

    def sync_at_each_reduction(self, buffers: ParameterTuple) -> None:
        self._buffers = buffers

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Inside it the module's weights are whole, so that it makes no collective call."""
        self.is_whole = True
        try:
            yield
        finally:
            self.is_whole = False

    @contextlib.contextmanager
    def padding(self) -> Iterator[None]:
        """Inside it a forward counts for nothing. It leaves the buffers alone, but for statistics of all ranks."""
        modules = [module for module in self.module.modules() if not isinstance(module, torch.nn.SyncBatchNorm)]
        buffers = [(m, name, b) for m in modules for name, b in registries(m)[1].items() if b is not None]
        held = [(m, name, b, b.clone()) for m, name, b in buffers if not find_guard(b)]  # else it is another stage's
        self.is_padding = True
        try:
            yield
        finally:
            self.is_padding = False
            for module, name, buffer, values in held:
                if buffer.shape == values.shape:
                    buffer.data.copy_(values)  # which keeps its version, for a backward that is still to come
                setattr(module, name, buffer)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a module that sp.from_torch has split cannot be copied or pickled; build another, and give it the "
            "state_dict() from inside sp.torch.gathered"
        )

    def follow_model(self) -> None:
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
        tie = self.ties[slice]
        if self._is_arriving(tie):
            Guard.of(tie.tensor).check("a use of its slice")
        with ignoring_subclasses():
            self._follow(slice, tie)

    def _is_arriving(self, tie: Tie) -> bool:
        return bool(self._arrivals and (guard := find_guard(tie.tensor)) and guard.await_values)

    def lend(self, slice: Slice) -> None:
        self.follow(slice)
        self.ties[slice].note_lent()

    def _follow(self, slice: Slice, tie: Tie) -> None:
        kind, (owner, attribute) = tie.entry.kind, tie.entry.places[0]
        if tie.is_elsewhere:
            return
        if kind is Kind.EXTRA:
            self._take(slice, owner.get_extra_state())
            return
        if kind is Kind.WEIGHT:
            is_there = self._is_arriving(tie) or (not tie.has_moved() and tie.tensor.is_contiguous())
            if not (_weight_at(owner, attribute) is tie.tensor and is_there) and not self.is_whole:
                raise RuntimeError(
                    f"PyTorch has moved {slice.name!r} to new memory, as module.to(...) or assigning a new tensor "
                    "does; call sp.from_torch after that, or copy in place with copy_"
                )
            return
        current = registries(owner)[1].get(attribute)
        if tie.has_moved():  # PyTorch may have freed the old memory, as share_memory does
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
        if tie.entry.kind is Kind.BUFFER and tie.is_its_slice:
            self._take(slice, tie.tensor)
        if tie.is_its_slice:
            with ignoring_subclasses():
                tie.tensor.data = to_torch(slice.array)
            tie.note_memory(is_borrowed=False)
        if guard := find_guard(tie.tensor):
            guard.allow_copies(None)
            guard.lift(tie.tensor, "lazy")

    def written(self, slices: Iterable[Slice]) -> None:
        edited = []
        for slice in slices:
            tie = self.ties[slice]
            if tie.entry.kind is Kind.EXTRA and slice.array is not None:
                tie.entry.places[0][0].set_extra_state(to_torch(slice.array.copy()))
            elif tie.is_sharded:
                self.sharding.outdate(slice)
            elif tie.is_its_slice:
                edited.append(tie.tensor)
        with ignoring_subclasses():
            torch.autograd.graph.increment_version(edited)
            for gradient in filter(None, map(gradient_of, edited)):
                gradient.note_weight_agrees()
        torch.clear_autocast_cache()  # which holds casts of the old values

    def check_load(self, slices: list[Slice]) -> None:
        loaded = set(slices)
        left = {slice: origins for slice, origins in self._origins.items() if slice not in loaded}
        for slice, origins in left.items():
            if replaced := next(filter(loaded.__contains__, origins), None):
                raise CheckpointError(
                    f"{slice.name!r} was computed from the values that {replaced.name!r} had inside sp.torch.lazy(), "
                    "and this load would replace only those; load both, or open the model with from_pretrained "
                    "inside sp.torch.lazy(), so that it is computed from the stored values"
                )
        self._origins = left

    def expect_values(self, slices: list[Slice], job: Job) -> None:
        ties = [self.ties[slice] for slice in slices]
        # A compiled graph takes its weights without asking their class.
        is_watched = not self.gradients.is_traced and all(tie.is_its_slice for tie in ties)
        if is_watched and all(tie.is_sole_owner() for tie in ties):
            self._arrivals.expect(job, [tie.tensor for tie in ties])
        else:
            job.wait()

    def await_values(self) -> None:
        self._arrivals.wait_for_all()

    def before_reduction(self, links: list[Any], weight: float | None, is_whole: bool) -> None:
        modules = list(dict.fromkeys(module for link in links for module in link.modules_of_gradients))
        for link in links:
            link.forget_origins()
        for module in modules:
            module.finish(modules, weight, is_whole)

    def forget_origins(self) -> None:
        """Once they are trained, computed weights have values of their own."""
        self._origins = {}

    @functools.cached_property
    def modules_of_gradients(self) -> list[ModuleGradients]:
        """Its own, and those of earlier calls of `from_torch` that took some of the same weights."""
        gradients = filter(None, (gradient_of(tie.tensor) for tie in self.ties.values()))
        return list(dict.fromkeys([*(gradient.siblings for gradient in gradients), self.gradients]))

    def _sync_buffers(self) -> None:
        """Collective over the world. Their versions stay, as under DDP, so that a graph that was retained can run."""
        if self._buffers:
            tensors = [self.ties[slice].tensor for slice in self._buffers.members.slices]
            versions = list(map(version_of, tensors))
            self._buffers.broadcast()
            set_versions(tensors, versions)

    def depends_on_batches(self) -> str | None:
        for name, module in self.module.named_modules():
            is_running = getattr(module, "track_running_stats", False) or isinstance(module, torch.nn.SyncBatchNorm)
            if module.training and is_running:
                return f"{name or type(module).__name__!r} keeps or shares batch statistics"
        return None


def links_in(module: Any) -> list[ModuleLink]:
    """Those of the calls of `from_torch` that have taken a module's weights."""
    gradients = filter(None, map(gradient_of, module.parameters()))
    return list(dict.fromkeys(gradient.slice.link for gradient in gradients))
