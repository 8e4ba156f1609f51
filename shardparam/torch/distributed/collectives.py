"""`Collectives`: the calls of `torch.distributed` on tensors, in terms of an `InPlace` communicator."""

import functools
import itertools
from typing import Any

import numpy as np
import torch

from shardparam.comm.in_place import Call, Ends, InPlace
from shardparam.comm.lanes import Job
from shardparam.torch.arrays import to_torch
from shardparam.torch.distributed.tensors import as_memory, check_fit, check_reduction, describe, dtype_name


@functools.lru_cache(maxsize=1024)
def _fingerprint(name: str, dtype: Any, shapes: tuple[Any, ...], **arguments: Any) -> str:
    """`shapes` has one, or one for each rank."""
    distinct = shapes[:1] if len(set(shapes)) == 1 else shapes
    words = [" and ".join(describe(dtype, shape) for shape in distinct)]
    return f"dist.{name}({', '.join(words + [f'{key}={value!r}' for key, value in arguments.items()])})"


class Collectives:
    """Each method is collective over the group, and returns the job that it has left running, if it `may_overlap`.

    Arguments that are wrong by themselves raise `ValueError` or `NotImplementedError`, before anything is sent.
    """

    def __init__(self, ranks: InPlace, where: str) -> None:
        """`where` ends each fingerprint, and tells this group from others of the same ranks."""
        self._ranks, self._where = ranks, where

    def check(self, text: str) -> None:
        self._ranks.check(text + self._where)

    def all_reduce(self, tensor: Any, op: str, may_overlap: bool) -> Job | None:
        if tensor.is_sparse:
            self._all_reduce_sparse(tensor, op)
            return None
        check_reduction(op, tensor.dtype, "all_reduce")
        call = self._call("all_reduce", [tensor], may_overlap, op=op)
        return self._ranks.all_reduce_in(call, as_memory(tensor, "all_reduce"), op)

    def _all_reduce_sparse(self, tensor: Any, op: str) -> None:
        if op != "sum" or tensor.is_complex():
            raise NotImplementedError(f"shardparam's all_reduce sums real sparse tensors, and cannot take this {op!r}")
        self._ranks.check(self._call("all_reduce", [tensor], False, sparse_dims=tensor.sparse_dim()).text)
        mine = tensor.detach().coalesce()
        indices = to_torch(self._ranks.all_gather(as_memory(mine.indices(), "all_reduce"), 1))
        values = to_torch(self._ranks.all_gather(as_memory(mine.values(), "all_reduce"), 0))
        with torch.no_grad():
            tensor.copy_(torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False).coalesce())

    def all_reduce_together(self, tensors: list[Any], op: str) -> None:
        name, dtypes = "all_reduce_coalesced", {tensor.dtype for tensor in tensors}
        if len(dtypes) != 1:
            raise ValueError(f"{name} takes tensors of one dtype, not of {sorted(map(dtype_name, dtypes))}")
        check_reduction(op, tensors[0].dtype, name)
        arrays = [as_memory(tensor, name) for tensor in tensors]
        flat = np.concatenate([array.reshape(-1) for array in arrays])
        self._ranks.all_reduce_in(self._call(name, tensors, False, count=len(tensors), op=op), flat, op)
        for array, total in zip(arrays, np.split(flat, np.cumsum([array.size for array in arrays]))):
            array[...] = total.reshape(array.shape)

    def reduce(self, tensor: Any, op: str, root: int, may_overlap: bool) -> Job | None:
        check_reduction(op, tensor.dtype, "reduce")
        array, ranks = as_memory(tensor, "reduce"), self._ranks
        call = self._call("reduce", [tensor], may_overlap, op=op, dst=self._root(root, "reduce"))
        edges = (0,) * (root + 1) + (array.size,) * (ranks.size - root)
        out = array if ranks.rank == root else np.empty(0, array.dtype)
        return ranks.reduce_into(call, array, op, edges, out)

    def reduce_scatter(self, output: Any, inputs: list[Any], op: str, may_overlap: bool) -> Job | None:
        name = "reduce_scatter"
        check_reduction(op, output.dtype, name)
        check_fit(self._one_for_each(inputs, name)[self._ranks.rank], output, name)
        pieces = [as_memory(tensor, name).reshape(-1) for tensor in inputs]
        edges = (0, *itertools.accumulate(map(len, pieces)))
        call = self._call(name, inputs, may_overlap, op=op)
        return self._ranks.reduce_into(call, np.concatenate(pieces), op, edges, as_memory(output, name))

    def reduce_scatter_single(self, output: Any, input: Any, op: str, may_overlap: bool) -> Job | None:
        name = "reduce_scatter_single"
        check_reduction(op, output.dtype, name)
        self._check_whole(input, output, name)
        out = as_memory(output, name)
        edges = tuple(out.size * rank for rank in range(self._ranks.size + 1))
        call = self._call(name, [input], may_overlap, op=op)
        return self._ranks.reduce_into(call, as_memory(input, name), op, edges, out)

    def broadcast(self, tensor: Any, root: int, may_overlap: bool) -> Job | None:
        call = self._call("broadcast", [tensor], may_overlap, src=self._root(root, "broadcast"))
        return self._ranks.broadcast_in(call, as_memory(tensor, "broadcast"), root)

    def all_gather(self, outputs: list[Any], input: Any, may_overlap: bool) -> Job | None:
        name = "all_gather"
        check_fit(input, self._one_for_each(outputs, name)[self._ranks.rank], name)
        places = [as_memory(output, name) for output in outputs]
        return self._ranks.all_gather_into(self._call(name, outputs, may_overlap), as_memory(input, name), places)

    def all_gather_single(self, output: Any, input: Any, may_overlap: bool) -> Job | None:
        name = "all_gather_single"
        self._check_whole(output, input, name)
        call, array = self._call(name, [input], may_overlap), as_memory(input, name)
        places = list(call.target(as_memory(output, name)).reshape(self._ranks.size, array.size))
        return self._ranks.all_gather_into(call, array, places)

    def gather(self, outputs: list[Any], input: Any, root: int) -> None:
        call = self._call("gather", [input], False, dst=self._root(root, "gather"))
        places = self._at_root(outputs, input, root, "gather")
        self._ranks.move_into(call, {root: as_memory(input, "gather")}, places)

    def gather_single(self, output: Any, input: Any, root: int) -> None:
        name, places = "gather_single", {}
        call, array = self._call(name, [input], False, dst=self._root(root, name)), as_memory(input, name)
        if self._ranks.rank == root:
            self._check_whole(output, input, name)
            places = dict(enumerate(call.target(as_memory(output, name)).reshape(self._ranks.size, array.size)))
        self._ranks.move_into(call, {root: array.reshape(-1)}, places)

    def scatter(self, output: Any, inputs: list[Any], root: int) -> None:
        call = self._call("scatter", [output], False, src=self._root(root, "scatter"))
        pieces = self._at_root(inputs, output, root, "scatter")
        self._ranks.move_into(call, pieces, {root: as_memory(output, "scatter")})

    def all_to_all(self, outputs: list[Any], inputs: list[Any]) -> None:
        name = "all_to_all"
        sends, receives = (
            {rank: as_memory(tensor, name) for rank, tensor in enumerate(self._one_for_each(tensors, name))}
            for tensors in (inputs, outputs)
        )
        self._ranks.move_into(Call(f"dist.{name}({dtype_name(inputs[0].dtype)}){self._where}"), sends, receives)

    def all_to_all_single(self, output: Any, input: Any, output_sizes: list[int], input_sizes: list[int]) -> None:
        name = "all_to_all_single"
        call = Call(f"dist.{name}({dtype_name(input.dtype)}){self._where}")
        source, target = as_memory(input, name), as_memory(output, name)
        target = call.target(target, apart_from=source).reshape(target.shape)
        self._ranks.move_into(call, self._cut(source, input_sizes, name), self._cut(target, output_sizes, name))

    def _call(self, name: str, tensors: list[Any], may_overlap: bool, **arguments: Any) -> Call:
        text = _fingerprint(name, tensors[0].dtype, tuple([tensor.shape for tensor in tensors]), **arguments)
        return Call(text + self._where, may_overlap)

    def _root(self, root: int, name: str) -> int:
        """Its number in the world, by which the program knows it."""
        if not 0 <= root < self._ranks.size:
            raise ValueError(f"{name}: {root} is not a rank of this group, which has {self._ranks.size}")
        return self._ranks.ranks[root]

    def _one_for_each(self, tensors: list[Any], name: str) -> list[Any]:
        if len(tensors) != self._ranks.size:
            raise ValueError(f"{name} takes a tensor for each of its {self._ranks.size} ranks, not {len(tensors)}")
        return tensors

    def _at_root(self, tensors: list[Any], like: Any, root: int, name: str) -> Ends:
        """The root's list of a tensor for each rank."""
        if self._ranks.rank != root:
            return {}
        for tensor in self._one_for_each(tensors, name):
            check_fit(like, tensor, name)
        return {rank: as_memory(tensor, name) for rank, tensor in enumerate(tensors)}

    def _check_whole(self, whole: Any, piece: Any, name: str) -> None:
        if whole.dtype != piece.dtype or whole.numel() != piece.numel() * self._ranks.size:
            raise ValueError(
                f"{name}: {describe(whole.dtype, whole.shape)} does not hold one {describe(piece.dtype, piece.shape)} "
                f"for each of {self._ranks.size} ranks"
            )

    def _cut(self, array: np.ndarray, sizes: list[int], name: str) -> Ends:
        """Pieces along the first dim, which are equal unless there are `sizes`."""
        count, rows = self._ranks.size, len(array) if array.ndim else -1
        sizes = list(map(int, sizes)) or [rows // count] * count
        if len(sizes) != count or sum(sizes) != rows or min(sizes) < 0:
            raise ValueError(f"{name} cannot cut shape {array.shape} into {sizes} rows for {count} ranks")
        return dict(enumerate(np.split(array, np.cumsum(sizes[:-1], dtype=int))))
