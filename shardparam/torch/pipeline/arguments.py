"""Checking that a stage would have given a unit that it skips the arguments that the unit's own stage has given it.

They differ if the code outside the units depends on state that only some stages keep up, such as a count that the end
of the forward raises.
"""

from typing import Any, NamedTuple

import torch

from shardparam.torch.arrays import digest_of_arguments
from shardparam.torch.internals import tree_leaves
from shardparam.torch.pipeline.remote import Remote, edits_of
from shardparam.torch.uses import Watched

_ROUNDINGS = 4  # by which the stages' CPUs may differ


class _Sums(NamedTuple):
    """What stands for a tensor of floats."""

    total: float
    magnitude: float
    precision: float


class Fingerprints:
    """Makes those of one micro-batch's calls, of which many share their masks and positions."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, int, Any]] = {}  # by a tensor's id: itself, its edits and its fingerprint

    def of(self, args: Any, kwargs: Any) -> list[Any]:
        """One for each tensor and number among the arguments. `None` stands for what cannot be compared."""
        leaves = tree_leaves((args, sorted(kwargs.items())))
        return [self._of_tensor(leaf) if isinstance(leaf, torch.Tensor) else _of_number(leaf) for leaf in leaves]

    def _of_tensor(self, tensor: Any) -> Any:
        if isinstance(tensor, Remote | Watched) or tensor.is_nested or tensor.layout != torch.strided:
            return None
        _, known_edits, fingerprint = self._known.get(id(tensor), (None, -1, None))
        if known_edits != (edits := edits_of(tensor)):
            fingerprint = _sums(tensor.detach()) if tensor.is_floating_point() else digest_of_arguments(tensor, {})
            self._known[id(tensor)] = tensor, edits, fingerprint
        return fingerprint


def _of_number(leaf: Any) -> Any:
    return repr(leaf) if isinstance(leaf, int | float) else None


def _sums(tensor: Any) -> _Sums:
    values = tensor.double().nan_to_num(0.0, 0.0, 0.0)
    return _Sums(values.sum().item(), values.abs().sum().item(), torch.finfo(tensor.dtype).eps)


def _agree(first: Any, second: Any) -> bool:
    if not (isinstance(first, _Sums) and isinstance(second, _Sums)):
        return first is None or second is None or first == second
    tolerance = _ROUNDINGS * first.precision * max(first.magnitude, second.magnitude)
    return abs(first.total - second.total) <= tolerance and abs(first.magnitude - second.magnitude) <= tolerance


def are_alike(first: list[Any], second: list[Any]) -> bool:
    """A list among the arguments may have grown on one stage alone, so only calls of one form are compared."""
    return len(first) != len(second) or all(map(_agree, first, second, strict=False))
