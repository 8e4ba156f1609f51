"""`from_torch`: a module's `state_dict` as parameters, and the splits that change the module to use their slices."""

from collections import defaultdict
from typing import Any

import torch

from shardparam.base.activity import OBSERVERS
from shardparam.base.addresses import address
from shardparam.base.dtypes import as_array
from shardparam.base.errors import WrongTypeError, check_flag
from shardparam.comm.group import Details
from shardparam.hf import generation
from shardparam.init.initializer import FromArray
from shardparam.init.meta import MetaTensor, initializer
from shardparam.parameters.parameter import Parameter, Residence
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.variable import Variable
from shardparam.runtime.world import world
from shardparam.slices.slice import Slice
from shardparam.torch.arrays import numpy_dtype, tensor_without_memory
from shardparam.torch.axes import Axes, Place
from shardparam.torch.batch_norm import SyncForward
from shardparam.torch.construction.storage import recipe_of
from shardparam.torch.ddp import refuse_ddp
from shardparam.torch.experts import SplitExperts, find_experts, weights_of
from shardparam.torch.guards import Guard, find_guard, gradient_of, set_own_grad
from shardparam.torch.internals import ignoring_subclasses, is_profiling
from shardparam.torch.inventory import Entry, Kind, refuse_overlaps, take_inventory
from shardparam.torch.module_link import ModuleLink, Tie
from shardparam.torch.pipeline.partition import Partition, without_small_lists
from shardparam.torch.pipeline.stage import Stage
from shardparam.torch.sharding.division import choose_units, owners_of_weights
from shardparam.torch.sharding.hooks import Sharding
from shardparam.torch.sharding.memory import MemoryPool
from shardparam.torch.sharding.turns import Turns
from shardparam.torch.sharding.unit import Unit
from shardparam.torch.split_weight import fetch_on_use
from shardparam.torch.tensor_parallel.axis import Axis
from shardparam.torch.tensor_parallel.plan import Plan
from shardparam.torch.tensor_parallel.split_module import SplitModule

OBSERVERS.use_profiler(is_profiling, torch.profiler.record_function)


class _Borrowed(FromArray):
    """A tensor's values until they are cut, without a copy."""

    def __init__(self, tensor: Any, name: str) -> None:
        self.array = as_array(tensor, repr(name))


class _Splits:
    """How a module is to be split. Making it checks everything, and changes nothing."""

    def __init__(self, module: Any, axes: Axes, units: Any, plan: Any, stages: Any, regather: bool) -> None:
        self.axes = axes
        self.units = choose_units(module, units) if axes.shard or axes.pipeline else []
        self.plan = Plan(module, plan, axes.size(axes.tensor_parallel)) if axes.tensor_parallel else None
        staged = without_small_lists(module, self.units) if axes.pipeline and units is None else self.units
        self.partition = Partition(module, staged, axes.size(axes.pipeline), stages) if axes.pipeline else None
        self.experts = find_experts(module) if axes.experts else []
        self._holders = self.partition.holders() if self.partition else {}
        self._owners = owners_of_weights(module, self.units)
        self._numbers, self._root = {unit: k for k, unit in enumerate([*self.units, module])}, module
        self._regather = regather
        self._stacked = {id(weight) for experts in self.experts for weight in weights_of(experts).values()}

    def place_of(self, entry: Entry) -> Place:
        tensor, key = entry.tensor, id(entry.tensor)
        if entry.kind is Kind.EXTRA:
            return Place()
        if entry.kind is Kind.BUFFER:
            return self.axes.place_of_buffer(tensor, self._holders.get(key, ()))
        dim = self.plan.dims.get(key) if self.plan else None
        return self.axes.place_of_weight(tensor, self._holders.get(key, ()), dim, key in self._stacked)

    def residence_of(self, entry: Entry, place: Place) -> Residence:
        if not place.is_sharded:
            return Residence()
        unit = self._owners[id(entry.tensor)]
        is_kept = unit is self._root or not self._regather
        is_last = self._numbers[unit] == len(self.units) - 1  # its backward follows its forward
        return Residence(self.axes.shard, self._numbers[unit], is_kept, 1 if is_kept or is_last else 2)


def _member(entry: Entry, place: Place, is_sized_only: bool) -> Variable:
    """Lazy if its tensor is or if it is to be cut, and else in the tensor's own memory."""
    name, tensor, recipe, layout = entry.names[0], entry.tensor, recipe_of(entry.tensor), place.layout
    shape, dtype = tuple(tensor.shape), numpy_dtype(tensor.dtype, repr(name))
    if entry.kind is Kind.EXTRA:
        return Variable(as_array(tensor, repr(name)), name, persistable=True)
    value = MetaTensor(recipe or _Borrowed(tensor, name), shape, dtype) if recipe or layout else None
    declared = value or initializer(0, shape, dtype)
    member: Variable
    if entry.kind is Kind.WEIGHT:
        member = Parameter(declared, name, layout=layout, partial_grad=place.partial_grad, routed=place.routed)
    else:
        member = Variable(declared, name, persistable=True, layout=layout)
    if value is None and not is_sized_only:
        if not tensor.is_contiguous():
            tensor.data = tensor.data.contiguous()
        member.slice.borrow(as_array(tensor, repr(name)))
    return member


def _link(module: Any, members: dict[Variable, Tie], axes: Axes) -> ModuleLink:
    link = ModuleLink(module, world(), axes.replicas, {member.slice: tie for member, tie in members.items()})
    for member, tie in members.items():
        slice, tensor = member.slice, tie.tensor
        slice.tie(link, "it belongs to a PyTorch module; choose its layout in sp.from_torch")
        if isinstance(member, Parameter):
            if member.layout:
                set_own_grad(tensor, None)
            split_by = link if member.layout else None
            member.use_gradient(
                _gradient_so_far(slice, tie) or link.gradients.add(slice, tensor, not tie.is_its_slice, split_by)
            )
            if member.layout:
                fetch_on_use(slice, tensor, [owner for owner, _ in tie.entry.places])
        if tie.is_elsewhere:
            _let_go(member, tensor)
        if member.is_init and tie.entry.kind is not Kind.EXTRA:
            tie.note_memory(is_borrowed=True)
    if axes.mesh.is_part:
        link.gradients.join_stages_cut_by_hand()
    return link


def _let_go(member: Variable, tensor: Any) -> None:
    """A tensor of another stage keeps its shape, and has no memory."""
    where = member.layout.where if member.layout else ""
    reason = f"on this rank, since it lies at {where}; use it in its own unit, or inside sp.torch.gathered"
    with ignoring_subclasses():
        tensor.data = tensor_without_memory(tuple(tensor.shape), tensor.dtype, f"cannot use {member.name!r} {reason}")
    guard = Guard.of(tensor)
    guard.name_as(repr(member.name))
    guard.block(tensor, "stage", reason)


def _gradient_so_far(slice: Slice, tie: Tie) -> Any:
    """A weight that an earlier `from_torch` has taken as it is has one gradient for both tuples."""
    gradient = gradient_of(tie.tensor)
    if gradient is None or gradient.slice.world is not slice.world or slice.placement.layout or slice.array is None:
        return None
    before = gradient.slice.array
    is_same = before is not None and (before.shape, before.dtype) == (slice.shape, slice.dtype)
    return gradient if is_same and address(before) == address(slice.array) else None


def _shard(link: ModuleLink, members: dict[Variable, Tie], splits: _Splits, turns: Turns, regather: bool) -> None:
    owners, weights = owners_of_weights(link.module, splits.units), defaultdict[Any, dict[Parameter, Any]](dict)
    for member, tie in members.items():
        if isinstance(member, Parameter) and tie.is_sharded:
            weights[owners[id(tie.tensor)]][member] = tie.tensor
    names = {module: repr(name) if name else "the root module" for name, module in link.module.named_modules()}
    pool, axis = MemoryPool(), str(splits.axes.shard)
    units = {module: Unit(names[module], axis, its, pool, turns) for module, its in weights.items()}
    by_slice = {p.slice: units[module] for module, its in weights.items() for p in its}
    for slice in by_slice:
        link.ties[slice].note_address()
    link.use_sharding(Sharding(link, units, by_slice, turns, regather))


def _split(link: ModuleLink, members: dict[Variable, Tie], splits: _Splits, regather: bool) -> None:
    """Changes the module, from the inside out."""
    module, (mesh, shard, tensor_parallel, pipeline, experts) = link.module, splits.axes
    digest = Details.of(slice.name for slice in link.slices).digest
    turns = {name: Turns(mesh[name], digest) for name in (shard, experts) if name and name != tensor_parallel}
    link.use_turns(list(turns.values()))
    if shard:
        _shard(link, members, splits, turns[shard], regather)
    if experts:
        names = {inner: name for name, inner in module.named_modules()}
        link.use_experts([SplitExperts(m, names[m], link, mesh[experts], turns.get(experts)) for m in splits.experts])
    if tensor_parallel and splits.plan:
        axis = Axis(tensor_parallel, mesh[tensor_parallel], link)
        link.use_tensor_parallelism(SplitModule(module, splits.plan, axis))
    if pipeline and splits.partition:
        link.use_stage(Stage(link, splits.partition, pipeline, mesh[pipeline]))
    if turns:
        generation.wrap_generate(module, link.scope)
    for inner in module.modules():
        if isinstance(inner, torch.nn.SyncBatchNorm):
            inner.forward = SyncForward(inner, link.replicas, link)


def _refuse_second_call(entries: list[Entry]) -> None:
    for entry in entries:
        if (guard := find_guard(entry.tensor)) and (guard.link or (guard.reasons and not guard.copy)):
            raise ValueError(
                f"{entry.names[0]!r} has been through sp.from_torch already; use the tuple that it returned"
            )


def from_torch(
    module: Any, mesh: Any, *, units: Any, regather: bool, plan: Any, stages: Any, sync_buffers: bool, **named: Any
) -> ParameterTuple:
    """`sp.from_torch`, whose axes are `named`. Whatever it refuses, it refuses before it changes the module."""
    if not isinstance(module, torch.nn.Module):
        raise WrongTypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    check_flag(sync_buffers, "sync_buffers")
    refuse_ddp(module)
    axes = Axes.checked(mesh, **named)
    for option, is_given, needs in (
        ("units", units is not None, ("shard", "pipeline")),
        ("regather", not check_flag(regather, "regather"), ("shard",)),
        ("plan", plan is not None, ("tensor_parallel",)),
        ("stages", stages is not None, ("pipeline",)),
    ):
        if is_given and not any(named[need] for need in needs):
            raise ValueError(f"{option} needs {' or '.join(f'{need}=' for need in needs)}")
    entries = take_inventory(module)
    _refuse_second_call(entries)
    refuse_overlaps(entries)
    splits, members = _Splits(module, axes, units, plan, stages, regather), dict[Variable, Tie]()
    for entry in entries:
        member = _member(entry, place := splits.place_of(entry), is_sized_only=axes.mesh.is_abstract)
        if isinstance(member, Parameter):
            member.residence = splits.residence_of(entry, place)
        is_local = axes.mesh.is_abstract or member.is_local
        members[member] = Tie(entry, is_sharded=place.is_sharded and is_local, is_elsewhere=not is_local)
    if axes.mesh.is_abstract:  # they serve only to be sized
        return ParameterTuple(list(members))
    borrowed = {member for member in members if isinstance(member.init_mode, _Borrowed)}
    is_pretrained = any((guard := find_guard(entry.tensor)) and guard.is_made_on_use for entry in entries)
    link = _link(module, members, axes)
    if is_pretrained:
        link.initialize_on_use()
    if axes.mesh.is_local:
        _split(link, members, splits, regather)
    if sync_buffers and world().size > 1:
        link.sync_at_each_reduction(ParameterTuple(m for m in members if not isinstance(m, Parameter)))
    # What had values has them again: rank 0's.
    ParameterTuple(member for member in members if member.is_init or member in borrowed).init_data()
    link.use_params(ParameterTuple(list(members)))
    return link.params
