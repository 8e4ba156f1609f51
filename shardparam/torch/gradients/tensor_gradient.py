"""`TensorGradient`: the gradient of a weight that is not sharded, whose own term PyTorch keeps and adds to."""

from typing import Any

import numpy as np

from shardparam.comm.transport import Section
from shardparam.gradients import values
from shardparam.gradients.buffers import Buffer
from shardparam.gradients.terms import Offer, Record
from shardparam.gradients.values import Value
from shardparam.slices.slice import Slice
from shardparam.torch.gradients.mean import as_tensor, as_value
from shardparam.torch.gradients.weight_gradient import Siblings, WeightGradient
from shardparam.torch.guards import own_grad, set_own_grad
from shardparam.torch.internals import has_views, ignoring_subclasses, is_in_backward, never_compiled, version_of


class TensorGradient(WeightGradient):
    """That of a weight whose tensor is its slice. Its own term is the tensor's `grad`, which both libraries see."""

    def __init__(self, slice: Slice, tensor: Any, siblings: Siblings, number: int) -> None:
        before = own_grad(tensor)
        self._is_stamped = False  # its record is that of what the tensor holds
        self._is_exposed = False  # the program may change the tensor's gradient unseen
        self._version = -1  # of that gradient, when it was last made
        super().__init__(slice, tensor, siblings, number)
        set_own_grad(tensor, before)
        self.is_due = before is not None
        self._weight_version = version_of(tensor)  # when its replicas were known to agree
        self._weight_version_when_made = -1
        self._is_given = False  # the program has assigned the tensor's gradient
        self._adds_to_given = False

    @property
    def _own(self) -> Value | None:
        grad = own_grad(self.tensor)
        return None if grad is None else as_value(self.slice, grad)

    @_own.setter
    def _own(self, value: Value | None) -> None:
        set_own_grad(self.tensor, None if value is None else as_tensor(self.slice, value, is_ours=True))
        self._is_stamped, self._is_exposed = value is not None, False
        self._is_given = self._adds_to_given = False

    def has_weight_changed(self) -> bool:
        is_edited = version_of(self.tensor) != self._weight_version and self.tensor.requires_grad
        return is_edited or super().has_weight_changed()

    def note_weight_agrees(self) -> None:
        super().note_weight_agrees()
        self._weight_version = version_of(self.tensor)

    def note_made(self) -> None:
        if (grad := own_grad(self.tensor)) is None:  # an earlier hook has taken it
            return
        record, assumed = self._new_record(), self.siblings.assumed
        record = record._replace(assumed=assumed) if assumed else record
        self._record, self._is_stamped = self._record.plus(record) if self._is_stamped else record, True
        self._version = version_of(grad)
        with ignoring_subclasses():
            self._weight_version_when_made, self._adds_to_given = version_of(self.tensor), self._is_given
        super().note_made()
        self.siblings.note_made(self.number)

    def has_outside_alias(self) -> bool:
        return super().has_outside_alias() or (self._adds_to_given and has_views(own_grad(self.tensor)))

    @never_compiled
    def write(self, grad: Any) -> None:
        if grad is None and is_in_backward() and self._is_stamped and len(self.slice.replicas) > 1:
            with ignoring_subclasses():
                was_stepped = version_of(self.tensor) != self._weight_version_when_made
            if was_stepped:
                raise RuntimeError(
                    f"{self.name} was updated inside backward, where its gradient is still this rank's own, so its "
                    "replicas have come apart; step after backward"
                )
        super().write(grad)

    def _expose(self) -> None:
        self._is_exposed = self._is_exposed or own_grad(self.tensor) is not None
        self.siblings.note_changed(self.number)

    def _own_tensor(self) -> Any:
        self._expose()
        return own_grad(self.tensor)

    def _own_is_split(self) -> bool:
        return False

    def _write_own(self, grad: Any) -> None:
        set_own_grad(self.tensor, grad)
        self._record, self._is_stamped, self._is_exposed = self._new_record(), True, True
        self._is_given = True
        self.mean, self._was_read = None, False
        self._forget_shown()
        self._note_edit()

    def total(self) -> Value | None:
        self._expose()
        return super().total()

    def take_share(self, share: np.ndarray, record: Record, is_borrowed: bool) -> None:
        super().take_share(share, record, is_borrowed or self._is_exposed)

    def take_loop_mean(self, mean: Value | Buffer, record: Record) -> None:
        """PyTorch gets the loop's own memory, which is not written again before the step."""
        super().take_loop_mean(mean.array if isinstance(mean, Buffer) else mean, record)
        self._is_exposed = len(self.slice.replicas) == 1  # so that a `Mean` never lies there
        self._version = version_of(own_grad(self.tensor))

    def note_leaving(self) -> np.ndarray | None:
        """Its own term is about to leave, as it now is."""
        grad = own_grad(self.tensor)
        self._version = -1 if grad is None else version_of(grad)
        return self.dense_own()

    def dense_own(self) -> np.ndarray | None:
        own = self._own
        return own if isinstance(own, np.ndarray) else None

    def offer(self, section: Section | None) -> Offer:
        grad = own_grad(self.tensor)
        early = None if self.mean or self._is_exposed else self.siblings.early_share(self.number)
        if early and (grad is None or (version_of(grad) == self._version and not grad.is_sparse)):
            return self.terms()._replace(early=early)
        record = self._record
        if (
            grad is None
            or grad.is_sparse
            or self.mean
            or self.is_frozen
            or record.made_in is not section
            or record.assumed
        ):
            return self.terms()
        return values.fitted(self.slice, grad)  # type: ignore[return-value]
