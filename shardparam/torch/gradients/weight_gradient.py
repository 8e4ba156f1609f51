"""The `Gradient` of a PyTorch weight. It also answers for `weight.grad`, and is frozen when the tensor is."""

from typing import Any, Protocol

import numpy as np

from shardparam.comm.transport import Section
from shardparam.gradients import values
from shardparam.gradients.buffers import Buffer
from shardparam.gradients.gradient import Gradient
from shardparam.gradients.terms import OVER_REPLICAS, Alike, EarlyShare, Offer, Record, Share, Term, Terms
from shardparam.gradients.values import Value
from shardparam.slices.slice import Slice
from shardparam.torch.gradients.grad_tensor import GradTensor
from shardparam.torch.gradients.mean import Edit, Mean, as_value
from shardparam.torch.guards import own_grad, set_own_grad
from shardparam.torch.internals import ignoring_subclasses, is_being_traced, is_in_backward, never_compiled


class Siblings(Protocol):
    """The `ModuleGradients` that a gradient belongs to, as number `i`."""

    assumed: frozenset[Alike]

    def note_backward(self) -> None: ...

    def note_made(self, i: int) -> None: ...

    def note_changed(self, i: int) -> None: ...

    def note_cleared(self, was_due: bool) -> None: ...

    def note_traced(self) -> None: ...

    def early_share(self, i: int) -> EarlyShare | None: ...

    def request_means(self) -> None: ...

    def before_edit(self, i: int) -> None: ...

    def request_wholes(self, i: int) -> None: ...

    def request_norms(self, i: int, order: float) -> None: ...


class WeightGradient(Gradient):
    """That of a sharded weight, and the base of all. Its reduced term is a `Mean`.

    It is *due* from a backward pass until it is reduced or cleared. Reading `weight.grad` is then collective.
    """

    def __init__(self, slice: Slice, tensor: Any, siblings: Siblings, number: int) -> None:
        self.tensor, self.siblings, self.number = tensor, siblings, number
        self.name = repr(slice.name)
        self.mean: Mean | None = None
        self.is_due = False
        self.generation = 0  # of the `GradTensor` that stands for it
        self._shown: GradTensor | None = None
        self._was_read = self._has_graph = False
        self._is_weight_written = False
        super().__init__(slice)

    # What PyTorch does

    def note_made(self) -> None:
        """The backward pass has made the tensor's gradient, or added to it."""
        grad = own_grad(self.tensor)
        self._has_graph = self._has_graph or (grad is not None and grad.requires_grad)
        if not self._is_in_a_pass:
            self.siblings.note_backward()
            self.is_due = True

    @property
    def _is_in_a_pass(self) -> bool:
        """Then ranks may differ in their backward passes, and it becomes due only when the loop ends."""
        return self.loop is not None and self.loop.is_running

    def has_outside_alias(self) -> bool:
        """Whether a backward pass has added to it while the program keeps a view of what it was before."""
        return bool(self.mean and self.mean.is_aliased() and not super().is_empty)

    def expect_reduction(self) -> None:
        """A backward pass has run. On another rank it may have reached this weight."""
        self.is_due = self.is_due or not (self._is_in_a_pass or self.is_frozen)

    def note_weight_written(self) -> None:
        """PyTorch has written to a fetched copy of a split weight, and the slice has taken that."""
        self._is_weight_written = True

    def has_weight_changed(self) -> bool:
        """Whether PyTorch has written to a trained weight since its replicas were known to agree."""
        return self._is_weight_written and not self.is_frozen

    def note_weight_agrees(self) -> None:
        """The weight's replicas have been compared, or written alike."""
        self._is_weight_written = False

    # `weight.grad`

    @never_compiled
    def read(self) -> Any:
        if is_being_traced():
            self.siblings.note_traced()  # it looks at the `grad` of every weight that it meets
            return own_grad(self.tensor)
        if is_in_backward():
            return self._own_tensor()
        self._reduce_if_due()
        if self.mean is None and not (self._own_is_split() and not self.is_empty):
            return self._own_tensor()
        if self._shown is None:
            self._shown = GradTensor(self, self.tensor, self._has_graph)
        return self._shown

    def _own_tensor(self) -> Any:
        return own_grad(self.tensor)

    def _own_is_split(self) -> bool:
        """Whether what is not yet reduced has no place in the tensor."""
        return True

    @never_compiled
    def write(self, grad: Any) -> None:
        if grad is None:
            self.clear()
        elif isinstance(grad, GradTensor) and grad.stands_for(self):  # as in `weight.grad *= 2`
            return
        elif self._was_read and not self.is_due and not is_in_backward() and not self._is_cut():
            self._replace_mean(grad)
        else:
            self._write_own(grad.values_for("an assignment") if isinstance(grad, GradTensor) else grad)

    def _is_cut(self) -> bool:
        """Whether the slice is smaller than the tensor."""
        with ignoring_subclasses():
            return tuple(self.tensor.shape) != self.slice.shape

    def _replace_mean(self, grad: Any) -> None:
        whole = grad.values_for("an assignment") if isinstance(grad, GradTensor) else grad
        set_own_grad(self.tensor, whole)  # which checks its type and shape
        set_own_grad(self.tensor, None)
        self._forget_shown()
        record = self.mean.record if self.mean else OVER_REPLICAS._replace(assumed=self.siblings.assumed)
        self.mean = Mean(self.slice, values.copied(as_value(self.slice, whole)), record)
        self.mean.note_assigned()

    def _write_own(self, grad: Any) -> None:
        if self._is_cut():
            raise self._split_error("an assignment")
        self.assign(as_value(self.slice, grad.clone()))

    def _reduce_if_due(self) -> None:
        if self.is_due:
            self.siblings.request_means()

    def _current_mean(self, use: str) -> Mean:
        self._reduce_if_due()
        if self.mean is None:
            raise RuntimeError(
                f"cannot use the gradient of {self.name} (in {use}) inside the loop over accumulate, since it is split "
                "over the ranks; use it after the loop"
            )
        return self.mean

    def _split_error(self, use: str) -> RuntimeError:
        return RuntimeError(
            f"cannot use the gradient of {self.name} (in {use}), which is split over the ranks. Its norm(), and mul_, "
            "div_, clamp_ and zero_ with numbers work, and so do clip_grad_norm_ and clip_grad_value_. Wrap a "
            "torch.optim optimizer in sp.torch.shard_optimizer, and read this rank's slice as params[name].grad"
        )

    def edit(self, edit: Edit) -> None:
        self._reduce_if_due()
        if self.mean is None and edit.method == "zero_":
            self.clear()
        else:
            mean = self._current_mean(edit.method)
            self.siblings.before_edit(self.number)
            mean.edit(edit)

    def norm(self, order: float) -> float:
        mean = self._current_mean("norm")
        if not mean.needs_other_ranks:
            return mean.whole_norm(order)
        if mean.known_norm(order) is None:
            self.siblings.request_norms(self.number, order)
        norm = self._current_mean("norm").known_norm(order)
        assert norm is not None
        return norm

    def whole(self, use: str) -> Any:
        mean = self._current_mean(use)
        if self.slice.placement.is_split:
            raise self._split_error(use)
        if mean.is_share:
            self.siblings.request_wholes(self.number)
        return self._current_mean(use).tensor()

    def is_sparse(self) -> bool:
        return bool(self.mean and self.mean.is_sparse and not self.slice.placement.is_split)

    def _forget_shown(self) -> None:
        self.generation += 1
        self._shown = None

    # `params[name].grad`

    @property
    def is_frozen(self) -> bool:
        return not self.tensor.requires_grad

    def freeze(self, flag: bool) -> None:
        self.tensor.requires_grad_(not flag)

    def total(self) -> Value | None:
        pending = super().total()
        shown = self.mean.shown() if self.mean else None
        return pending if shown is None else values.locked(values.added(self.slice, shown, pending))  # type: ignore[arg-type]

    def assign(self, value: Any) -> None:
        if value is not None:
            super().assign(values.copied(values.fitted(self.slice, value)))
            self.mean, self._was_read = None, False
            self._forget_shown()
            self._note_edit()
        else:
            self.clear()

    def add(self, value: Any) -> None:
        super().add(value)
        self._note_edit()

    def _note_edit(self) -> None:
        self.is_due = self.is_due or not self._is_in_a_pass
        self.siblings.note_changed(self.number)

    def scale(self, factor: float) -> None:
        super().scale(factor)
        self.siblings.note_changed(self.number)
        if self.mean:
            self.mean.edit(Edit("mul_", (factor,)))

    def clear(self) -> None:
        self.siblings.note_cleared(self.is_due)
        self.siblings.note_changed(self.number)
        super().clear()
        self.mean = self._shown = None
        self.generation += 1
        self.is_due = self._was_read = self._has_graph = False

    # Reductions and loops

    @property
    def is_empty(self) -> bool:
        return self.mean is None and super().is_empty

    @property
    def is_ignored(self) -> bool:
        """As in PyTorch, a gradient counts although its weight was frozen after it was made."""
        return self.is_frozen and self.is_empty

    def offer(self, section: Section | None) -> Offer:
        return self.terms()

    def terms(self) -> Terms:
        own, scattered, *_ = super().terms()
        return Terms(own, scattered, self.mean.term() if self.mean else None, self.is_frozen)

    def end_loop(self) -> None:
        self.is_due = not self.is_ignored

    def add_from_block(self, term: Term, job: Any) -> None:
        """One that `ParameterTuple.gathered` has reduced is equal on all replicas, so it may be averaged again."""
        if term.record.axis == OVER_REPLICAS.axis:
            if job:
                job.wait()
            self.add(term.values)
        else:
            super().add_from_block(term, job)

    def take_reduced(self, reduced: Value | Buffer | None) -> None:
        whole = reduced.view if isinstance(reduced, Buffer) else reduced
        self.take_read(None if whole is None else Mean(self.slice, whole, OVER_REPLICAS))

    def take_share(self, share: np.ndarray, record: Record, is_borrowed: bool) -> None:
        """Takes this rank's share of its mean. Without other replicas that is all of it, which the program may keep."""
        if len(self.slice.replicas) == 1:
            whole = share.reshape(self.slice.shape)
            self.take_read(Mean(self.slice, whole.copy() if is_borrowed else whole, record))
            return
        own = self._own if self.mean is None and self._scattered is None else self.total()
        self.take_read(Mean(self.slice, Share(share), record, own))

    def take_read(self, mean: Mean | None) -> None:
        """Becomes what a reduction has left."""
        self.siblings.note_cleared(False)
        self.siblings.note_changed(self.number)
        self._own = self._scattered = self._arriving = self._private = None
        self.mean, self.is_due, self._was_read = mean, False, True
