"""`Deferred`: a tensor that remembers how it is computed from a model's weights, and has no values until asked."""

from collections.abc import Callable
from typing import Any

import torch

from shardparam.torch.arrays import tensors_in
from shardparam.torch.internals import (
    count_as_parameter,
    ignoring_subclasses,
    share_memory,
    tree_leaves,
    tree_map,
    version_of,
)
from shardparam.torch.uses import changes_nothing, is_blind, name_of

_SHOW_MEMORY = {"data_ptr", "untyped_storage", "storage"}  # by which ties are found
Memo = dict["Step", list[Any]]


class Step:
    """A call whose arguments may be deferred. One that has no such argument is a *source*."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._function, self._arguments = function, (args, kwargs)
        inputs = [tensor.step.sources for tensor in tensors_in(self._arguments) if isinstance(tensor, Deferred)]
        self.sources: frozenset[Step] = frozenset().union(*inputs) or frozenset([self])

    def results(self, memo: Memo) -> list[Any]:
        """The memo keeps what several tensors may need: the sources, and the results of a call that has several."""
        if self in memo:
            return memo[self]
        args, kwargs = _with_values(self._arguments, memo)
        results = tree_leaves(self._function(*args, **kwargs))
        if len(results) > 1 or self in self.sources:
            memo[self] = results
        return results


def _with_values(arguments: Any, memo: Memo) -> Any:
    return tree_map(lambda leaf: leaf.computed(memo) if isinstance(leaf, Deferred) else leaf, arguments)


class Deferred(torch.Tensor):
    """One result of a step. Its memory is never touched, and so takes no pages."""

    step: Step
    place: int  # among the step's results

    @staticmethod
    def of(step: Step, like: Any, place: int = 0) -> Any:
        """A result that has the shape and dtype of `like`."""
        return Deferred._over(torch.empty(like.shape, dtype=like.dtype, device="cpu"), step, place)

    @staticmethod
    def _over(memory: Any, step: Step, place: int) -> Any:
        deferred = memory.as_subclass(Deferred)
        deferred.step, deferred.place = step, place
        return deferred

    def as_weight(self) -> Deferred:
        """Makes it count as an `nn.Parameter`."""
        count_as_parameter(self)
        return self

    def computed(self, memo: Memo) -> Any:
        """Its values, as a plain tensor."""
        return self.step.results(memo)[self.place]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed({}).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with ignoring_subclasses(), torch.no_grad():
            if is_blind(function) or name_of(function) in _SHOW_MEMORY:
                return function(*args, **kwargs)
            if args and isinstance(args[0], cls) and changes_nothing(args[0], function, args, kwargs):
                return None if name_of(function) == "data" else args[0]
            return cls._record(function, args, kwargs)

    @classmethod
    def _record(cls, function: Any, args: Any, kwargs: Any) -> Any:
        """Learns the results' shapes on the meta device. A call that needs values is made at once."""
        given = {id(tensor): tensor for tensor in tensors_in((args, kwargs))}
        metas = {key: t.new_empty_strided(t.shape, t.stride(), device="meta") for key, t in given.items()}
        meta_args, meta_kwargs = tree_map(lambda leaf: metas.get(id(leaf), leaf), (args, kwargs))
        try:
            preview = function(*meta_args, **meta_kwargs)
        except RuntimeError, TypeError:
            args, kwargs = _with_values((args, kwargs), {})
            return function(*args, **kwargs)
        if preview is None or any(map(version_of, metas.values())):
            raise RuntimeError(f"cannot export a model whose save_pretrained edits a weight (in {name_of(function)})")
        previews = tree_leaves(preview)
        if not all(isinstance(leaf, torch.Tensor) for leaf in previews):
            args, kwargs = _with_values((args, kwargs), {})
            return function(*args, **kwargs)
        step, places = Step(function, *args, **kwargs), iter(range(len(previews)))
        if all(any(share_memory(leaf, meta) for meta in metas.values()) for leaf in previews):
            return tree_map(lambda view: cls._over(view.detach(), step, next(places)), function(*args, **kwargs))
        return tree_map(lambda like: cls.of(step, like, next(places)), preview)
