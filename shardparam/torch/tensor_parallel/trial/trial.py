"""`Trial`: may a block's features stay split between its columns and its rows?

They may if this rank's features reach the rows unchanged in three runs: with all features, with NaN in place of the
other ranks', and with this rank's alone. NaN shows a mixture however small its share is. The runs use made-up weights,
so the verdict holds whatever the real ones become.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardparam.comm.communicator import Communicator
from shardparam.torch.collectives import listener
from shardparam.torch.internals import without_dispatch_modes
from shardparam.torch.tensor_parallel.axis import Forward
from shardparam.torch.tensor_parallel.trial.caches import CacheCut
from shardparam.torch.tensor_parallel.trial.circumstances import has_global_hooks
from shardparam.torch.tensor_parallel.trial.origins import Unfit
from shardparam.torch.tensor_parallel.trial.run import Call, Features, Run
from shardparam.torch.tensor_parallel.verdict import FAST, PLANNED, SAFE, Verdict


class CallsCollectives(Exception):
    """Stops a block that turns out to call `sp.torch`'s collectives along the axis, before the first of them."""

    def __init__(self, block: Forward) -> None:
        super().__init__()
        self.block = block


def stopping(block: Forward) -> Callable[[Communicator], None]:
    """A listener that stops the block at a collective along its axis."""

    def listen(comm: Communicator) -> None:
        if comm.ranks == block.axis.comm.ranks:
            raise CallsCollectives(block)

    return listen


def _is_close(found: Any, expected: Any) -> bool:
    """Equal but for rounding, which depends on where in a tensor an element lies. NaN is close to nothing."""
    if found.shape != expected.shape:
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return found.equal(expected)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(found, expected, rtol=0, atol=max(1e-5, 2 * torch.finfo(expected.dtype).eps) * scale)


def _are_close(found: list[Any], expected: list[Any]) -> bool:
    return len(found) == len(expected) and all(map(_is_close, found, expected, strict=False))


class Trial:
    """One rank's trial of a block, for one call's arguments."""

    def __init__(self, call: Call) -> None:
        self._call, self._block = call, call.block

    def verdict(self, plan: Verdict | None) -> Verdict:
        """`plan` is the verdict for a block that calls collectives along the axis, if it may follow its plan."""
        if has_global_hooks():
            return Verdict(SAFE, "a hook on all modules would see split features")
        try:
            with self._apart(is_listening=plan is not None):
                return self._compare(is_planned=plan is not None)
        except CallsCollectives:
            assert plan is not None
            return plan
        except Unfit as reason:
            return Verdict(SAFE, str(reason))
        except Exception:  # one that the real forward has too will be raised there
            return Verdict(SAFE, "it cannot run on a rank's features alone")

    @contextlib.contextmanager
    def _apart(self, is_listening: bool) -> Iterator[None]:
        """Inside it nothing is sent, and nothing is seen by a checkpoint or counter that lies around the block."""
        operation = self._block.axis.comm.operation
        with contextlib.ExitStack() as stack:
            stack.callback(listener.reset, listener.set(stopping(self._block) if is_listening else None))
            stack.enter_context(operation)
            stack.enter_context(operation.closed("the trial of a block"))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x))
            stack.enter_context(without_dispatch_modes())
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            yield

    def _compare(self, is_planned: bool) -> Verdict:
        try:
            whole = Run(self._call, Features.ALL)
        except CallsCollectives, Unfit:
            raise
        except Exception:
            if not is_planned:
                raise
            # It may have been written for a rank's features, with its number of heads divided by hand.
            inner_weights = Run(self._call, Features.OWN).inner_weights
            return Verdict(PLANNED, "it cannot run on all features", tuple(sorted(inner_weights)))
        own = Run(self._call, Features.OWN, whole)
        if not own.generator_state.equal(whole.generator_state):
            raise Unfit("it draws random numbers for split features, outside an nn.Dropout")
        for run in own, Run(self._call, Features.POISONED):
            if not (_are_close(run.row_inputs, whole.row_inputs) and _are_close(run.outputs, whole.outputs)):
                raise Unfit("its features mix between the columns and the rows")
        for piece, cached in zip(own.cached, whole.cached, strict=True):
            self._check_cached(piece, cached)
        dropouts = tuple((name, *cut) for name, cut in own.dropouts.items() if cut)
        return Verdict(FAST, "", tuple(sorted(own.inner_weights)), dropouts)

    def _check_cached(self, piece: Any, whole: Any) -> None:
        """A rank must cache its piece of what one process would. Later trials learn along which dim."""
        dims = [dim for dim, length in enumerate(whole.shape) if piece.shape[dim] != length]
        if dims:
            dim, length = dims[0], whole.shape[dims[0]]
            side = self._block.axis.side(length)
            if (cut := CacheCut(whole.dim(), dim, length, side.start, side.stop)) not in self._call.cache_cuts:
                self._call.cache_cuts.append(cut)
            whole = whole.narrow(dim, side.start, side.stop - side.start)
        if not _is_close(piece, whole):
            raise Unfit("its cache would mix the ranks' features")
