"""`from_torch`: a module's `state_dict` as parameters, and the layouts that `shard` and `tensor_parallel` give them."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from shardparam.base.addresses import address
from shardparam.base.dtypes import as_array
from shardparam.base.errors import WrongTypeError, check_flag
from shardparam.comm.communicator import Communicator
from shardparam.comm.group import Details
from shardparam.hf import generation
from shardparam.init.initializer import FromArray
from shardparam.init.meta import MetaTensor, initializer
from shardparam.layout.layout import Layout
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.variable import Variable
from shardparam.runtime.mesh import Mesh
from shardparam.runtime.world import world
from shardparam.slices.slice import Slice
from shardparam.torch.arrays import numpy_dtype
from shardparam.torch.batch_norm import SyncForward
from shardparam.torch.construction.storage import recipe_of
from shardparam.torch.ddp import refuse_ddp
from shardparam.torch.guards import find_guard, gradient_of, set_own_grad
from shardparam.torch.inventory import Entry, Kind, refuse_overlaps, take_inventory
from shardparam.torch.module_link import ModuleLink, Tie
from shardparam.torch.sharding.division import choose_units, owners_of_weights
from shardparam.torch.sharding.hooks import Sharding
from shardparam.torch.sharding.memory import MemoryPool
from shardparam.torch.sharding.turns import Turns
from shardparam.torch.sharding.unit import Unit
from shardparam.torch.split_weight import fetch_on_use
from shardparam.torch.tensor_parallel.axis import Axis
from shardparam.torch.tensor_parallel.plan import Plan
from shardparam.torch.tensor_parallel.split_module import SplitModule


class _Borrowed(FromArray):
    """A tensor's values until they are cut, without a copy."""

    def __init__(self, tensor: Any, name: str) -> None:
        self.array = as_array(tensor, repr(name))


class _Axes(NamedTuple):
    """The axes along which a module is split."""

    mesh: Mesh | None
    shard: str | None
    tensor_parallel: str | None

    @classmethod
    def checked(cls, mesh: Any, shard: Any, tensor_parallel: Any) -> "_Axes":
        named = [axis for axis in (shard, tensor_parallel) if axis is not None]
        if not all(isinstance(axis, str) for axis in named):
            raise WrongTypeError(f'shard and tensor_parallel each name an axis of the mesh, such as "dp", not {named}')
        if mesh is None and named:
            if len(named) > 1:
                raise ValueError("shard with tensor_parallel needs a mesh, such as sp.Mesh(dp=-1, tp=2)")
            mesh = Mesh(**{named[0]: -1})
        if mesh is not None and not isinstance(mesh, Mesh):
            raise WrongTypeError(f"mesh must be an sp.Mesh, not {mesh!r}")
        if mesh is not None and mesh.is_part:
            raise ValueError(f"from_torch takes a whole mesh, not {mesh}; give stages sp.Parameters of their own")
        if mesh is not None and named:
            mesh[tuple(named)]  # refuses an axis that it lacks, or that is named twice
        return cls(mesh, shard, tensor_parallel)

    @property
    def replicas(self) -> Communicator:
        """This rank, and one for each other batch. Along a tensor-parallel axis the samples are the same."""
        if self.mesh is None or self.tensor_parallel is None:
            return world()
        return self.mesh[tuple(axis for axis in self.mesh.axis_names if axis != self.tensor_parallel)]

    def layout(self, tensor: Any, split_dim: int | None) -> Layout | None:
        """A weight is sharded along its first dim that has something for every rank, or else its longest."""
        is_sharded = self.shard is not None and tensor.is_floating_point() and tensor.dim() > 0
        if self.mesh is None or not (is_sharded or split_dim is not None):
            return None
        entries: list[tuple[str, ...]] = [()] * tensor.dim()
        if split_dim is not None and self.tensor_parallel:
            entries[split_dim] = (self.tensor_parallel,)
        if is_sharded and self.shard:
            sizes, ranks = self.mesh.layout(*entries).slice_shape(tensor.shape, 0), self.mesh[self.shard].size
            entries[next((d for d, size in enumerate(sizes) if size >= ranks), sizes.index(max(sizes)))] += (
                self.shard,
            )
        return self.mesh.layout(*entries)


def _member(entry: Entry, layout: Layout | None) -> Variable:
    """Lazy if its tensor is or if it is to be cut, and else in the tensor's own memory."""
    name, tensor, recipe = entry.names[0], entry.tensor, recipe_of(entry.tensor)
    shape, dtype = tuple(tensor.shape), numpy_dtype(tensor.dtype, repr(name))
    if entry.kind is Kind.EXTRA:
        return Variable(as_array(tensor, repr(name)), name, persistable=True)
    value = MetaTensor(recipe or _Borrowed(tensor, name), shape, dtype) if recipe or layout else None
    declared = value or initializer(0, shape, dtype)
    is_weight = entry.kind is Kind.WEIGHT
    member = Parameter(declared, name, layout=layout) if is_weight else Variable(declared, name, persistable=True)
    if value is None:
        if not tensor.is_contiguous():
            tensor.data = tensor.data.contiguous()
        member.slice.borrow(as_array(tensor, repr(name)))
    return member


def _link(module: Any, entries: list[Entry], members: list[Variable], axes: _Axes) -> ModuleLink:
    ties = {
        member.slice: Tie(entry, is_sharded=axes.shard is not None and member.layout is not None and member.ndim > 0)
        for member, entry in zip(members, entries)
    }
    link = ModuleLink(module, world(), axes.replicas, ties)
    for member, (slice, tie) in zip(members, ties.items()):
        slice.tie(link, "it belongs to a PyTorch module; choose its layout in sp.from_torch")
        if isinstance(member, Parameter):
            if member.layout:
                set_own_grad(tie.tensor, None)
            split_by = link if member.layout else None
            member.use_gradient(
                _gradient_so_far(slice, tie) or link.gradients.add(slice, tie.tensor, tie.is_sharded, split_by)
            )
            if member.layout:
                fetch_on_use(slice, tie.tensor, [owner for owner, _ in tie.entry.places])
        if member.is_init and tie.entry.kind is not Kind.EXTRA:
            tie.note_memory(is_borrowed=True)
    return link


def _gradient_so_far(slice: Slice, tie: Tie) -> Any:
    """A weight that an earlier `from_torch` has taken as it is has one gradient for both tuples."""
    gradient = gradient_of(tie.tensor)
    if gradient is None or gradient.slice.world is not slice.world or slice.placement.layout or slice.array is None:
        return None
    before = gradient.slice.array
    is_same = before is not None and (before.shape, before.dtype) == (slice.shape, slice.dtype)
    return gradient if is_same and address(before) == address(slice.array) else None


def _shard(link: ModuleLink, members: list[Variable], mesh: Mesh, axis: str, chosen: list[Any], regather: bool) -> None:
    owners, weights = owners_of_weights(link.module, chosen), defaultdict[Any, dict[Parameter, Any]](dict)
    for member in members:
        if isinstance(member, Parameter) and (tie := link.ties[member.slice]).is_sharded:
            weights[owners[id(tie.tensor)]][member] = tie.tensor
    names = {module: repr(name) if name else "the root module" for name, module in link.module.named_modules()}
    pool, turns = MemoryPool(), Turns(mesh[axis], Details.of(slice.name for slice in link.slices).digest)
    units = {module: Unit(names[module], axis, its, pool, turns) for module, its in weights.items()}
    by_slice = {p.slice: units[module] for module, its in weights.items() for p in its}
    for slice in by_slice:
        link.ties[slice].note_address()
    link.use_sharding(Sharding(link, units, by_slice, turns, regather))
    generation.wrap_generate(link.module, functools.partial(link.sharding.scope, "generate"))


def from_torch(
    module: Any, mesh: Any, shard: Any, units: Any, regather: bool, tensor_parallel: Any, plan: Any, sync_buffers: bool
) -> ParameterTuple:
    """`sp.from_torch`. Whatever it refuses, it refuses before it changes the module."""
    if not isinstance(module, torch.nn.Module):
        raise WrongTypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    check_flag(regather, "regather")
    check_flag(sync_buffers, "sync_buffers")
    refuse_ddp(module)
    if (shard is None and (units is not None or not regather)) or (tensor_parallel is None and plan is not None):
        raise ValueError("units and regather need shard=, and plan needs tensor_parallel=")
    axes, entries = _Axes.checked(mesh, shard, tensor_parallel), take_inventory(module)
    for entry in entries:
        if (guard := find_guard(entry.tensor)) and (guard.link or (guard.reasons and not guard.copy)):
            raise ValueError(
                f"{entry.names[0]!r} has been through sp.from_torch already; use the tuple that it returned"
            )
    refuse_overlaps(entries)
    chosen = choose_units(module, units) if shard else []
    comm = axes.mesh[tensor_parallel] if axes.mesh and tensor_parallel else None
    planned = Plan(module, plan, comm.size) if comm else None
    dims = planned.dims if planned else {}
    members = []
    for entry in entries:
        layout = axes.layout(entry.tensor, dims.get(id(entry.tensor))) if entry.kind is Kind.WEIGHT else None
        members.append(_member(entry, layout))
    borrowed = {member for member in members if isinstance(member.init_mode, _Borrowed)}
    is_pretrained = any((guard := find_guard(entry.tensor)) and guard.is_made_on_use for entry in entries)
    link = _link(module, entries, members, axes)
    for guard in filter(None, (find_guard(entry.tensor) for entry in entries)) if is_pretrained else ():
        guard.initialize_on_use(link.initialize)
    if shard and axes.mesh:
        _shard(link, members, axes.mesh, shard, chosen, regather)
    if comm and planned:
        link.use_tensor_parallelism(SplitModule(module, planned, Axis(tensor_parallel, comm, link)))
    _synchronize(link, members, sync_buffers)
    # What had values has them again: rank 0's.
    ParameterTuple(member for member in members if member.is_init or member in borrowed).init_data()
    link.use_params(ParameterTuple(members))
    return link.params


def _synchronize(link: ModuleLink, members: list[Variable], sync_buffers: bool) -> None:
    if sync_buffers and world().size > 1:
        link.sync_at_each_reduction(ParameterTuple(m for m in members if not isinstance(m, Parameter)))
    for module in link.module.modules():
        if isinstance(module, torch.nn.SyncBatchNorm):
            module.forward = SyncForward(module, link.replicas, link)
