"""`Mean`: a weight's reduced gradient, with the edits that the program has made to it.

An edit is only noted until the values are needed. So a rank that is ahead can still serve the unedited mean to one that
is behind, and a clip costs no traffic.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from shardparam.gradients import values
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.terms import Record, Share, Term
from shardparam.gradients.values import Value
from shardparam.slices.slice import Slice
from shardparam.torch.arrays import to_torch
from shardparam.torch.internals import has_views


class Edit(NamedTuple):
    """An in-place method of a tensor that treats each element by itself, with its numbers."""

    method: str
    arguments: tuple[float | None, ...] = ()

    @property
    def factor(self) -> float | None:
        """By which it multiplies, if that is all it does."""
        number = self.arguments[0] if self.method in ("mul_", "div_") else None
        if number is None or self.method == "mul_":
            return number
        return 1 / number if number else None

    def __str__(self) -> str:
        return f"{self.method}({', '.join(map(str, self.arguments))})"


Edits = tuple[Edit, ...]
NormKey = tuple[float, str]  # its order, and the edits that come before it


@functools.lru_cache(maxsize=64)
def _digest(edit: Edit) -> int:
    return xxhash.xxh3_64_intdigest(str(edit).encode())


def apply(edits: Edits, array: np.ndarray) -> np.ndarray:
    """In place."""
    if chosen := [edit for edit in edits if edit.factor != 1]:
        with torch.inference_mode(False):
            tensor = to_torch(array)
            for edit in chosen:
                getattr(tensor, edit.method)(*edit.arguments)
    return array


def _edited(edits: Edits, value: Value) -> Value:
    """In new memory."""
    if isinstance(value, SelectedRows):
        merged = value.merged()
        return SelectedRows(merged.rows, apply(edits, merged.values))
    return apply(edits, value.copy())


def as_value(slice: Slice, grad: Any) -> Value:
    """A gradient of PyTorch's, in the same memory if it is dense and contiguous."""
    if grad.is_sparse and grad.sparse_dim() == 1:
        merged = grad.coalesce()
        return values.fitted(slice, SelectedRows(merged.indices()[0], merged.values()))
    return values.fitted(slice, grad.to_dense() if grad.is_sparse else grad)


def as_tensor(slice: Slice, value: Value, is_ours: bool) -> Any:
    """PyTorch writes into gradients, so it gets a copy unless the memory `is_ours` to give."""
    with torch.inference_mode(False):  # a tensor made in that mode has no version
        if not isinstance(value, SelectedRows):
            return to_torch(value if is_ours and value.flags.writeable else value.copy())
        rows, array = torch.tensor(value.rows)[None], to_torch(value.values.copy())
        return torch.sparse_coo_tensor(rows, array, slice.shape, check_invariants=False)


def _power_sum(tensor: Any, order: float) -> float:
    """What the pieces of a tensor each contribute to its norm: added up, or for an infinite order compared."""
    if not tensor.numel():
        return math.inf if order == -math.inf else 0.0
    norm = torch.linalg.vector_norm(tensor, order, dtype=torch.float64)
    return norm.item() if math.isinf(order) or not order else norm.pow(order).item()


def norm_from(total: float, order: float) -> float:
    with np.errstate(all="ignore"):
        return total if math.isinf(order) or not order else float(np.float64(total) ** (1 / order))


class Mean:
    """Holds the mean as this rank's share, or whole. Once the program has been given the tensor, that is the truth."""

    def __init__(self, slice: Slice, reduced: Value | Share, record: Record, own: Value | None = None) -> None:
        """With a share comes this rank's `own` gradient, which `params[name].grad` goes on showing."""
        self.slice, self._values, self.record, self._own = slice, reduced, record, own
        self.edits: Edits = ()  # since the ranks last compared them
        self.digest = 0  # of those
        self._own_edits: Edits = ()  # earlier ones, which the own gradient gets only if someone looks
        self._norms: dict[NormKey, float] = {}
        self._tensor: Any = None
        self.is_touched = False  # the program may have changed it in ways that are not among the edits

    @property
    def is_share(self) -> bool:
        return isinstance(self._values, Share)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self._values, SelectedRows)

    @property
    def needs_other_ranks(self) -> bool:
        """Whether this rank has less than the mean of the whole weight."""
        return self.is_share or self.slice.placement.is_split

    def is_aliased(self) -> bool:
        """Whether the program keeps a view of the tensor that it was given."""
        return self._tensor is not None and has_views(self._tensor)

    def note_assigned(self) -> None:
        self.is_touched = True

    def complete(self, whole: np.ndarray) -> None:
        """Takes the unedited mean, whole."""
        if self.is_share:
            self._values, self._own = whole, None

    def edit(self, edit: Edit) -> None:
        self.edits, self.digest = (*self.edits, edit), hash((self.digest, _digest(edit)))
        if self._tensor is None:
            return
        if self._tensor.is_sparse:
            self._tensor.copy_(as_tensor(self.slice, _edited((edit,), as_value(self.slice, self._tensor)), True))
        elif edit.factor != 1:
            getattr(self._tensor, edit.method)(*edit.arguments)

    def tensor(self) -> Any:
        """The whole mean with its edits, for the program to use as it likes."""
        if self._tensor is None:
            whole: Any = self._edited_in_place()
            self._tensor = as_tensor(self.slice, whole, is_ours=True)
        self.is_touched = True
        return self._tensor

    def _edited_in_place(self) -> Value | Share:
        held = self._values
        array = held.array if isinstance(held, Share) else held
        if not self.edits:
            return held
        if isinstance(array, np.ndarray) and array.flags.writeable:
            apply(self.edits, array)
            return held
        changed: Any = _edited(self.edits, array)
        return Share(changed) if isinstance(held, Share) else changed

    def make_edits(self) -> None:
        """Makes the edits, which the ranks have compared."""
        if self._tensor is None:
            self._values = self._edited_in_place()
        self._own_edits += self.edits
        self.edits, self.digest, self._norms = (), 0, {}

    def term(self) -> Term:
        """Once its edits are made."""
        return Term(self._values if self._tensor is None else as_value(self.slice, self._tensor), self.record)

    def shown(self) -> Value | None:
        """For `params[name].grad`, which is never collective: the mean if it is whole here, else this rank's own."""
        if self._tensor is not None:
            return as_value(self.slice, self._tensor)
        if not isinstance(self._values, Share):
            return _edited(self.edits, self._values) if self.edits else self._values
        edits = self._own_edits + self.edits
        return _edited(edits, self._own) if edits and self._own is not None else self._own

    def unedited_share(self) -> np.ndarray:
        """This rank's share, flat. Of a sparse mean the first replica has all the values, and the others none."""
        held, slice = self._values, self.slice
        place = slice.replicas.index(slice.world.rank)
        if isinstance(held, Share):
            return held.array
        if isinstance(held, SelectedRows):
            return held.values.reshape(-1)[: 0 if place else None]
        start, stop = slice.placement.share_edges(slice.world.rank)[place : place + 2]
        return held.reshape(-1)[start:stop]

    # Its norms

    def split_edits(self) -> tuple[Edits, float]:
        """The edits up to the last that does more than multiply, and the factor of the rest."""
        count, factor = len(self.edits), 1.0
        while count and (last := self.edits[count - 1].factor) is not None:
            count, factor = count - 1, factor * last
        return self.edits[:count], factor

    def power_sum_of_share(self, order: float, edits: Edits) -> float:
        """This rank's contribution to a norm of the mean, after these edits."""
        share = self.unedited_share()
        return _power_sum(to_torch(apply(edits, share.copy()) if edits or not share.flags.writeable else share), order)

    def learn_norm(self, order: float, edits: Edits, norm: float) -> None:
        self._norms[order, str(edits)] = norm

    def known_norm(self, order: float) -> float | None:
        """From what the ranks have computed together, if they have."""
        edits, factor = self.split_edits()
        norm = self._norms.get((order, str(edits)))
        if norm is None:
            return None
        return norm * abs(factor) if order else norm * bool(factor)

    def whole_norm(self, order: float) -> float:
        """Of a weight that is not split, once its mean is whole here.

        A known norm wins unless the values have changed, so that all ranks get the same bits, whichever has looked.
        """
        known = self.known_norm(order)
        if known is not None and self._tensor is None:
            return known
        value: Any = self.shown()
        array = value.values if isinstance(value, SelectedRows) else value
        tensor = to_torch(array if array.flags.writeable else array.copy())
        norm = norm_from(_power_sum(tensor, order), order)
        rounding = (len(self.edits) + 1) * max(torch.finfo(tensor.dtype).eps if self.edits else 0, 1e-13)
        return known if known is not None and abs(norm - known) <= rounding * known else norm

    def bits(self) -> np.ndarray:
        """What replicas compare, once its edits are made and it is whole."""
        value = self.term().values
        assert not isinstance(value, Share)
        return value.to_dense(self.slice.box[0]) if isinstance(value, SelectedRows) else value
