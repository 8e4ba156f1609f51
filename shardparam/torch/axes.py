"""`Axes`: the axes along which `from_torch` splits a module, and the layout that they give each tensor."""

from typing import Any, NamedTuple

from shardparam.base.errors import WrongTypeError
from shardparam.comm.communicator import Communicator
from shardparam.layout.layout import Layout
from shardparam.runtime.mesh import Mesh
from shardparam.runtime.world import world


class Place(NamedTuple):
    """Where one tensor lies."""

    layout: Layout | None = None
    is_sharded: bool = False  # it is made whole with its unit
    partial_grad: tuple[str, ...] = ()
    routed: tuple[str, ...] = ()


class Axes(NamedTuple):
    """A mesh, and the name of the axis for each kind of split."""

    mesh: Mesh
    shard: str | None
    tensor_parallel: str | None
    pipeline: str | None
    experts: str | None

    @classmethod
    def checked(cls, mesh: Any, **options: Any) -> Axes:
        named = {option: axis for option, axis in options.items() if axis is not None}
        for option, axis in named.items():
            if not isinstance(axis, str):
                raise WrongTypeError(f'{option} names an axis of the mesh, such as "dp", not {axis!r}')
        if mesh is None and len(set(named.values())) > 1:
            sizes = ", ".join(f"{axis}={2 if k else -1}" for k, axis in enumerate(dict.fromkeys(named.values())))
            raise ValueError(f"{' with '.join(named)} needs a mesh, such as sp.Mesh({sizes})")
        mesh = Mesh(**{next(iter(named.values()), "dp"): -1}) if mesh is None else mesh
        if not isinstance(mesh, Mesh):
            raise WrongTypeError(f"mesh must be an sp.Mesh, not {mesh!r}")
        for axis in named.values():
            mesh.layout(axis)  # refuses one that it lacks
        apart = [axis for option, axis in named.items() if option != "experts"]
        if len(set(apart)) < len(apart) or named.get("experts", 0) == named.get("pipeline"):
            raise ValueError(f"{named} names an axis twice; only experts can share one, with shard or tensor_parallel")
        if mesh.is_part and "pipeline" in named:
            raise ValueError(f"pipeline needs a whole mesh, not {mesh}, which is for a stage that was cut by hand")
        return cls(mesh, **options)

    def size(self, axis: str) -> int:
        layout = self.mesh.layout(axis)
        return layout.count(layout.split_axes)

    @property
    def replicas(self) -> Communicator:
        """This rank, and one for each other batch. Tensor-parallel ranks and stages have the same samples."""
        if not self.mesh.is_local:
            return world().among((world().rank,))
        return self.mesh[tuple(a for a in self.mesh.axis_names if a not in (self.tensor_parallel, self.pipeline))]

    def _mesh_of(self, stages: tuple[int, ...]) -> Mesh:
        is_everywhere = self.pipeline is None or len(stages) == self.size(self.pipeline)
        return self.mesh if is_everywhere else self.mesh.at(**{str(self.pipeline): stages})

    def place_of_buffer(self, tensor: Any, stages: tuple[int, ...]) -> Place:
        mesh = self._mesh_of(stages)
        return Place(mesh.layout(*[None] * tensor.dim())) if mesh.is_part else Place()

    def place_of_weight(self, tensor: Any, stages: tuple[int, ...], split_dim: int | None, is_experts: bool) -> Place:
        """A weight is sharded along its first dim that has something for every rank, or else its longest."""
        mesh, entries = self._mesh_of(stages), list[tuple[str, ...]]([()] * tensor.dim())
        if is_experts and self.experts:
            entries[0] = (self.experts,)
        elif split_dim is not None and self.tensor_parallel:
            entries[split_dim] = (self.tensor_parallel,)
        shard = self.shard if tensor.is_floating_point() and tensor.dim() and (self.shard,) not in entries else None
        if shard:
            so_far, ranks = mesh.layout(*entries), self.size(shard)
            sizes = so_far.slice_shape(tensor.shape, so_far.nearest(0))
            entries[next((d for d, size in enumerate(sizes) if size >= ranks), sizes.index(max(sizes)))] += (shard,)
        partial = (self.pipeline,) if self.pipeline and len(stages) > 1 and tensor.is_floating_point() else ()
        routed = (self.experts,) if is_experts and self.experts and self.experts != self.tensor_parallel else ()
        if not (any(entries) or mesh.is_part or mesh.is_abstract or partial):
            return Place()
        return Place(mesh.layout(*entries), shard is not None, partial, routed)
