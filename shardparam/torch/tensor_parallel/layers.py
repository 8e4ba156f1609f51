"""The forwards of split layers, with their collectives."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardparam.torch.collectives import unwatched
from shardparam.torch.guards import SLICE_ONLY, Guard
from shardparam.torch.internals import ignoring_subclasses, is_in_backward, never_compiled, registries
from shardparam.torch.tensor_parallel.axis import Axis, Forward
from shardparam.torch.tensor_parallel.styles import Cut, Style
from shardparam.torch.tensor_parallel.verdict import OUTSIDE, PLANNED, SAFE, Verdict


def only_input(args: Any, kwargs: Any) -> Any:
    """A layer's one argument, by position or by name."""
    if len(args) + len(kwargs) != 1:
        raise TypeError(f"a split layer takes one input, not {len(args) + len(kwargs)}")
    return args[0] if args else next(iter(kwargs.values()))


class Surroundings(Protocol):
    """The `Block` that a layer lies in."""

    def verdict(self) -> Verdict: ...

    def fan_out(self, x: Any) -> Any: ...

    def dropout_cut(self, module: Any) -> tuple[int, int] | None: ...


class SplitLayer(Forward):
    """The forward of a layer whose weights are this rank's slices. Anywhere else they are guarded."""

    def __init__(self, module: Any, axis: Axis, name: str, cut: Cut) -> None:
        super().__init__(module, axis)
        self.name, self.cut, self.side = name, cut, axis.side(cut.length)
        self.block: Surroundings | None = None
        self._guards = [(weight, Guard.of(weight)) for weight, _ in cut.split_weights(module)]
        self._block_weights()

    def _block_weights(self) -> None:
        for weight, guard in self._guards:
            guard.block(weight, "split", SLICE_ONLY)

    def _has_values(self) -> bool:
        return not any(guard.await_values or "lazy" in guard.reasons for _, guard in self._guards)

    def _with_slices(self, compute: Callable[[Any], Any], x: Any) -> Any:
        if type(x) is torch.Tensor and not self.axis.link.sharding and self._has_values():
            with ignoring_subclasses():  # which is quicker than changing the weights' class twice
                return compute(x)
        for weight, guard in self._guards:
            guard.lift(weight, "split")
        try:
            return compute(x)
        finally:
            self._block_weights()

    def _compare_if_outermost(self, x: Any) -> None:
        if not (self.axis.running or is_in_backward()):
            self.axis.agree(self.module, (x,), {})


class _SplitLinear(SplitLayer):
    """What columns and rows share."""

    @never_compiled
    def run(self, args: Any, kwargs: Any) -> Any:
        x = only_input(args, kwargs)
        return self._forward(x, self.block.verdict() if self.block else OUTSIDE)

    def _forward(self, x: Any, verdict: Verdict) -> Any:
        raise NotImplementedError

    def _product(self, x: Any) -> Any:
        weights = registries(self.module)[0]
        weight = weights["weight"].T if self.cut.matrix.output_dim else weights["weight"]
        return functional.linear(x, weight, weights.get("bias") if self.cut.style is Style.COLUMN else None)


class Column(_SplitLinear):
    """Computes this rank's outputs. In the safe form it gathers the others'."""

    def _forward(self, x: Any, verdict: Verdict) -> Any:
        self._compare_if_outermost(x)
        if verdict.form == PLANNED and self.module.training:
            self.axis.part_generators()
        if x.requires_grad and torch.is_grad_enabled():
            x = self.block.fan_out(x) if self.block else unwatched.fan_out(x, self.axis.comm)
        own = self._with_slices(self._product, x)
        return unwatched.all_gather(own, self.axis.comm, -1, grad="same") if verdict.form == SAFE else own


class Row(_SplitLinear):
    """Sums the ranks' products. It takes this rank's features, or picks them from all."""

    def _forward(self, x: Any, verdict: Verdict) -> Any:
        self.axis.join_generators()
        if x.shape[-1] == self.cut.length and self.axis.comm.size > 1:
            self._compare_if_outermost(x)
            x = unwatched.split(x, self.axis.comm, -1)
        elif x.shape[-1] != self.side.stop - self.side.start:
            raise RuntimeError(f"{self.name!r} takes {self.cut.length} features, not {x.shape[-1]}")
        total = unwatched.all_reduce(self._with_slices(self._product, x), self.axis.comm, grad="same")
        bias = registries(self.module)[0].get("bias")
        return total if bias is None else total + bias.to(total.dtype)


class _Lookups(TorchFunctionMode):
    """Inside it, lookups in one weight are left to a function."""

    def __init__(self, weight: Any, look_up: Callable[[Any], Any]) -> None:
        super().__init__()
        self._weight, self._look_up = weight, look_up

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.embedding and args[1] is self._weight:
            return self._look_up(args[0])
        return function(*args, **(kwargs or {}))


class Table(SplitLayer):
    """An embedding of which each rank has some rows. A subclass's own forward runs around the lookup."""

    @never_compiled
    def run(self, args: Any, kwargs: Any) -> Any:
        if type(self.module).forward is torch.nn.Embedding.forward:
            return self._look_up(only_input(args, kwargs))
        with _Lookups(self.module.weight, self._look_up):
            return self.original(*args, **kwargs)

    def _look_up(self, ids: Any) -> Any:
        self._compare_if_outermost(ids)
        if ids.numel():
            lowest, highest = map(int, ids.aminmax())
            if lowest < 0 or highest >= self.cut.length:
                wrong = lowest if lowest < 0 else highest
                raise IndexError(f"index {wrong} is out of range for {self.name!r}, which has {self.cut.length} rows")
        return unwatched.all_reduce(self._with_slices(self._own_rows, ids), self.axis.comm, grad="same")

    def _own_rows(self, ids: Any) -> Any:
        """With zeros for the ids that other ranks have."""
        start, stop, padding = self.side.start, self.side.stop, self.module.padding_idx
        own_padding = padding - start if padding is not None and start <= padding < stop else None
        nearest = ids.clamp(start, stop - 1)
        rows = functional.embedding(nearest - start, self.module.weight, own_padding)
        return rows.masked_fill_((nearest != ids).unsqueeze(-1), 0)


def drop_out_piece(x: Any, p: float, dim: int, length: int, side: slice) -> Any:
    """Applies this rank's piece of the mask that one process would draw for the whole tensor."""
    shape = list(x.shape)
    shape[dim] = length
    mask = functional.dropout(torch.ones(shape, dtype=x.dtype), p)
    return x * mask.narrow(dim, side.start, side.stop - side.start).contiguous()


class SplitDropout(Forward):
    """The forward of an `nn.Dropout` that may get split features."""

    def __init__(self, module: Any, axis: Axis) -> None:
        super().__init__(module, axis)
        self.blocks: list[Surroundings] = []
        self.row_length: int | None = None  # if it feeds nothing but a row, that row's number of features

    @classmethod
    def of(cls, module: Any, axis: Axis) -> SplitDropout:
        return module.forward if isinstance(module.forward, cls) else cls(module, axis)

    @never_compiled
    def run(self, args: Any, kwargs: Any) -> Any:
        x = only_input(args, kwargs)
        if self.module.training:
            cut = next(filter(None, (block.dropout_cut(self.module) for block in self.blocks)), None)
            if self.row_length:
                cut = -1, self.row_length
                x = unwatched.split(x, self.axis.comm, -1) if x.shape[-1] == self.row_length else x
            if cut:
                dim, length = cut
                side = self.axis.side(length)
                if x.shape[dim] == side.stop - side.start:
                    return drop_out_piece(x, self.module.p, dim, length, side)
        return self.original(x)


def is_plain_dropout(module: Any) -> bool:
    return type(module).forward is torch.nn.Dropout.forward and not module.inplace
