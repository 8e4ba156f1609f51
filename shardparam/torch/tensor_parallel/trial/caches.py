"""`Caches`: stand-ins for the caches of keys and values that a block is given."""

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from shardparam.torch.copies import Copier, tensors_held_by
from shardparam.torch.internals import tree_map
from shardparam.torch.uses import is_blind


class CacheCut(NamedTuple):
    """How the fast form splits a kind of cached tensor."""

    ndim: int
    dim: int
    length: int
    start: int  # of this rank's piece
    stop: int

    def is_piece(self, tensor: Any) -> bool:
        return tensor.dim() == self.ndim and tensor.shape[self.dim] == self.stop - self.start


class Caches(TorchFunctionMode):
    """Inside it a cached tensor is copied when it is first used, since a block uses few of a large cache's.

    One that holds this rank's piece along one of the `cuts` is made whole, with `filling` for the other ranks' pieces.
    """

    def __init__(self, caches: list[Any], cuts: list[CacheCut], filling: float) -> None:
        super().__init__()
        self._cuts, self._filling = cuts, filling
        self._originals = {id(tensor): tensor for tensor in tensors_held_by(caches)}
        self._tensor_copies: dict[int, Any] = {}
        copier = Copier(lambda value: value if isinstance(value, torch.Tensor) else NotImplemented)
        self.copies = {id(cache): copier(cache) for cache in caches}

    def used_tensors(self) -> list[Any]:
        """Those that the caches now hold, and that the block has used or put there."""
        held = (self._tensor_copies.get(id(tensor), tensor) for tensor in tensors_held_by(self.copies))
        return [tensor for tensor in held if id(tensor) not in self._originals]

    def _stand_in(self, value: Any) -> Any:
        if id(value) in self._originals and id(value) not in self._tensor_copies:
            self._tensor_copies[id(value)] = self._copy(value.detach())
        return self._tensor_copies.get(id(value), value)

    def _copy(self, tensor: Any) -> Any:
        cut = next((cut for cut in self._cuts if cut.is_piece(tensor)), None)
        if cut is None:
            return tensor.clone()
        shape = list(tensor.shape)
        shape[cut.dim] = cut.length
        whole = tensor.new_full(shape, self._filling)
        whole.narrow(cut.dim, cut.start, cut.stop - cut.start).copy_(tensor)
        return whole

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._originals and not is_blind(function):
            args, kwargs = tree_map(self._stand_in, (args, kwargs))
        return function(*args, **(kwargs or {}))
