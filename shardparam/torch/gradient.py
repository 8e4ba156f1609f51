"""The gradients of PyTorch's weights. Whether one is frozen is its tensor's `requires_grad`."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from shardparam.comm.lanes import Job
from shardparam.gradients import values
from shardparam.gradients.array_gradient import ArrayGradient
from shardparam.gradients.buffers import Buffer
from shardparam.gradients.gradient import Gradient, Mark, Parts
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.values import Value
from shardparam.slices.slice import Slice
from shardparam.torch.arrays import to_torch
from shardparam.torch.guards import own_grad, set_own_grad
from shardparam.torch.internals import version_of

_FROZEN: Any = property(
    lambda self: not self.tensor.requires_grad, lambda self, flag: self.tensor.requires_grad_(not flag)
)


class TorchGradient(Gradient):
    """The tensor's own `grad`, so that both libraries always see the same.

    PyTorch keeps one tensor and adds to it. That is the reduced part until it changes, and else the local one.
    """

    def __init__(self, slice: Slice, tensor: Any) -> None:
        super().__init__(slice)
        self.tensor = tensor
        self._seen: tuple[weakref.ref[Any], int] | None = None  # the tensor's gradient and its version, when last seen
        self._is_reduced = self._holds_reduced = False
        self._edits = 0

    frozen = _FROZEN

    def _look(self) -> Any:
        """The tensor's gradient, having noted what PyTorch has done to it."""
        grad, seen = own_grad(self.tensor), self._seen
        is_same = seen is not None and seen[0]() is grad
        if grad is None:
            self._seen, self._is_reduced, self._holds_reduced = None, False, False
        elif not (seen and is_same and seen[1] == version_of(grad)):
            self._seen, self._edits = (weakref.ref(grad), version_of(grad)), self._edits + 1
            self._is_reduced, self._holds_reduced = False, self._holds_reduced and is_same
        return grad

    def _publish(self, value: Value | None, is_fresh: bool) -> None:
        """PyTorch writes into gradients, so it gets a copy unless the memory is for it alone."""
        grad = None
        with torch.inference_mode(False):  # a tensor made in that mode has no version
            if isinstance(value, SelectedRows):
                rows, array = torch.tensor(value.rows)[None], to_torch(value.values.copy())
                grad = torch.sparse_coo_tensor(rows, array, self.slice.shape, check_invariants=False)
            elif value is not None:
                grad = to_torch(value if is_fresh else value.copy())
        set_own_grad(self.tensor, grad)
        self._seen = None if grad is None else (weakref.ref(grad), version_of(grad))

    def total(self) -> Value | None:
        grad = self._look()
        if grad is None:
            return None
        if grad.is_sparse and grad.sparse_dim() == 1:
            merged = grad.coalesce()
            value = values.fitted(self.slice, SelectedRows(merged.indices()[0], merged.values()))
        else:
            value = values.fitted(self.slice, grad.to_dense() if grad.is_sparse else grad)
        return values.locked(value) if self._is_reduced else value

    def parts(self) -> Parts:
        value = self.total()
        return Parts(reduced=value) if self._is_reduced else Parts(value)

    def assign(self, value: Any) -> None:
        self._publish(None if value is None else values.fitted(self.slice, value), is_fresh=False)
        self._is_reduced = self._holds_reduced = False
        self._edits += 1

    def add(self, value: Any, is_fresh: bool = False) -> None:
        before = self.total()
        self._publish(
            values.added(self.slice, before, values.fitted(self.slice, value)), is_fresh or before is not None
        )
        self._is_reduced = False
        self._edits += 1

    def scale(self, factor: float) -> None:
        if (value := self.total()) is not None:
            self._publish(values.scaled(value, factor), is_fresh=True)

    def clear(self) -> None:
        set_own_grad(self.tensor, None)
        self._seen = None
        self._is_reduced = self._holds_reduced = False

    def edits(self) -> int:
        self._look()
        return self._edits

    def when_made(self, callback: Callable[[], object]) -> Callable[[], object] | None:
        def hook(_: Any) -> None:
            callback()

        return self.tensor.register_post_accumulate_grad_hook(hook).remove

    def check_summable(self) -> None:
        self._look()
        if self._holds_reduced and not self._is_reduced:
            raise RuntimeError(
                f"the gradient of {self.slice.name!r} was changed after a reduction, and PyTorch keeps no local part "
                "to sum alone; reduce once after the last backward, use the mean, or call zero_grad() first"
            )

    def add_from_block(self, mean: Value, mark: Mark, job: Job | None) -> None:
        if job:
            job.wait()
        is_all_reduced = self.parts().local is None
        self.add(mean, is_fresh=True)  # it is equal on all replicas, so averaging it again changes nothing
        self._is_reduced, self._holds_reduced = is_all_reduced, True

    def take_mean(self, local: Value | Buffer | None, scattered: Value | Buffer | None, mark: Mark | None) -> None:
        self.clear()
        self._publish(local.array if isinstance(local, Buffer) else local, is_fresh=True)

    def take_reduced(self, reduced: Value | Buffer | None) -> None:
        self._publish(reduced.array if isinstance(reduced, Buffer) else reduced, is_fresh=False)
        self._is_reduced = self._holds_reduced = reduced is not None


class ScatteredGradient(ArrayGradient):
    """That of a sharded weight, whose tensor has a `grad` only until its unit's backward ends."""

    frozen = _FROZEN

    def __init__(self, slice: Slice, tensor: Any) -> None:
        self.tensor, is_trained = tensor, tensor.requires_grad
        super().__init__(slice)
        tensor.requires_grad_(is_trained)
