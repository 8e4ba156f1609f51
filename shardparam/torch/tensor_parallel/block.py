"""`Block`: a module that holds columns with their rows, and chooses the form in which they run."""

import collections
import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from shardparam.torch.collectives import listener, unwatched
from shardparam.torch.internals import (
    is_in_backward,
    never_compiled,
    next_node_number,
    outside_graphs,
    running_node_number,
    version_of,
)
from shardparam.torch.tensor_parallel.axis import Axis, Forward
from shardparam.torch.tensor_parallel.layers import SplitDropout, SplitLayer
from shardparam.torch.tensor_parallel.trial.caches import CacheCut
from shardparam.torch.tensor_parallel.trial.circumstances import circumstances
from shardparam.torch.tensor_parallel.trial.run import Call
from shardparam.torch.tensor_parallel.trial.trial import CallsCollectives, Trial, stopping
from shardparam.torch.tensor_parallel.verdict import FAST, OUTSIDE, SAFE, Verdict

_KEPT = 256  # verdicts of each block


class _History:
    """The verdicts that a block's calls had, by the numbers of autograd's nodes, for a checkpoint that repeats one."""

    def __init__(self) -> None:
        self._changes: collections.deque[tuple[int, Verdict]] = collections.deque(maxlen=_KEPT)
        self._last_start = -1

    def note(self, verdict: Verdict, outermost_start: int) -> None:
        """A checkpoint around the block begins before it, so a verdict counts from the outermost call's start."""
        if not self._changes or self._changes[-1][1] != verdict:
            is_first = outermost_start != self._last_start
            self._changes.append((outermost_start if is_first else next_node_number(), verdict))
        self._last_start = outermost_start

    def of_running_backward(self) -> Verdict | None:
        number = running_node_number()
        return next((verdict for start, verdict in reversed(self._changes) if start <= number), None)

    @property
    def last(self) -> Verdict | None:
        return self._changes[-1][1] if self._changes else None


class Block(Forward):
    """The forward of the smallest module around some columns and their rows."""

    def __init__(
        self, module: Any, axis: Axis, name: str, layers: list[SplitLayer], parents: set[Any], plan: Verdict | None
    ) -> None:
        """`plan` is how the block runs if it calls collectives along the axis; `None` if its plan was derived."""
        super().__init__(module, axis)
        self.name, self._layers, self._parents, self._plan = name, layers, parents, plan
        self._verdicts: dict[Hashable, Verdict] = {}  # this rank's own, by their circumstances
        self._cache_cuts: list[CacheCut] = []
        self._history = _History()
        self._current: Verdict | None = None  # while the forward runs
        self._fanned: tuple[Any, int, Any] | None = None  # the last input of a column, its version and its `fan_out`
        self._calls_collectives = False
        for layer in layers:
            layer.block = self

    def describe(self) -> str:
        verdict = self._history.last
        if verdict is None:
            return "decided at its first call"
        return f"{verdict.form}: {verdict.reason}" if verdict.reason else verdict.form

    # What its layers ask

    def verdict(self) -> Verdict:
        """That of the running call, or of the call of which a checkpoint is repeating a part."""
        if self._current:
            return self._current
        if is_in_backward() and self._parents.isdisjoint(self.axis.running):
            return self._history.of_running_backward() or OUTSIDE
        if not (self.axis.running or is_in_backward()):  # a checkpoint may repeat this call too
            self._history.note(OUTSIDE, next_node_number() - (not torch.is_grad_enabled()))
        return OUTSIDE

    def fan_out(self, x: Any) -> Any:
        """Columns with the same input share one sum of its gradient."""
        if self._current is None:
            return unwatched.fan_out(x, self.axis.comm)
        if self._fanned is None or self._fanned[0] is not x or self._fanned[1] != version_of(x):
            self._fanned = x, version_of(x), unwatched.fan_out(x, self.axis.comm)
        return self._fanned[2]

    def dropout_cut(self, module: Any) -> tuple[int, int] | None:
        """The dim along which a dropout's input is split just now, and its whole length."""
        cuts = self.verdict().dropouts
        return next(((dim, length) for name, dim, length in cuts if self.module.get_submodule(name) is module), None)

    # Its own forward

    @outside_graphs
    def run(self, args: Any, kwargs: Any) -> Any:
        return self.axis.run(self.module, self._forward, args, kwargs)

    @outside_graphs
    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._forward_in(self._decide(args, kwargs), args, kwargs)
        except CallsCollectives as error:
            if error.block is not self:
                raise
        self._calls_collectives = True
        return self._forward_in(self._decide(args, kwargs), args, kwargs)

    @never_compiled
    def _decide(self, args: Any, kwargs: Any) -> Verdict:
        """Collective along the axis, at every call: a hook may be new on one rank alone."""
        comm = self.axis.comm
        if comm.size == 1:
            verdict = Verdict(FAST)
        else:
            verdict = self._own_verdict(args, kwargs)
            with comm.operation:
                found = comm.collect(f"the forward of {self.name!r}", tuple(verdict))
            if found.count(verdict) < comm.size:
                safe = (Verdict(*fields) for fields in found if fields[0] == SAFE)
                verdict = next(safe, Verdict(SAFE, "it runs differently on different ranks"))
        self._history.note(verdict, self.axis.first_node)
        return verdict

    def _own_verdict(self, args: Any, kwargs: Any) -> Verdict:
        if self._plan and self._calls_collectives:
            return self._plan
        earlier = self._history.of_running_backward() if is_in_backward() else None
        if earlier and earlier.form == SAFE:  # for a hook, say, that has been removed since
            return earlier
        key = circumstances(self.module, args, kwargs)
        if (verdict := self._verdicts.get(key)) is None:
            if len(self._verdicts) == _KEPT:
                del self._verdicts[next(iter(self._verdicts))]
            call = Call(self, self._layers, args, kwargs, self._cache_cuts)
            verdict = self._verdicts[key] = Trial(call).verdict(self._plan)
        return verdict

    @outside_graphs
    def _forward_in(self, verdict: Verdict, args: Any, kwargs: Any) -> Any:
        for name, _, _ in verdict.dropouts:
            blocks = SplitDropout.of(self.module.get_submodule(name), self.axis).blocks
            if self not in blocks:
                blocks.append(self)
        outer, self._current = self._current, verdict
        # A hook, which no trial runs, may call a collective too. It expects split features, so the block starts again.
        token = listener.set(stopping(self) if self._plan and verdict.form == SAFE else None)
        try:
            if verdict.inner_weights and torch.is_grad_enabled():
                with self._summing_gradients(verdict.inner_weights):
                    return self.original(*args, **kwargs)
            return self.original(*args, **kwargs)
        finally:
            self._current, self._fanned = outer, None
            listener.reset(token)
            self.axis.join_generators()

    @contextlib.contextmanager
    def _summing_gradients(self, names: tuple[str, ...]) -> Iterator[None]:
        """Inside it an attribute hides each of these weights, with the same values and a gradient that is summed."""
        with contextlib.ExitStack() as attributes:
            for name in names:
                path, _, attribute = name.rpartition(".")
                owner = self.module.get_submodule(path)
                weight = getattr(owner, attribute)
                if weight.requires_grad and attribute not in vars(owner):
                    vars(owner)[attribute] = unwatched.fan_out(weight.clone(), self.axis.comm)
                    attributes.callback(vars(owner).pop, attribute)
            yield
