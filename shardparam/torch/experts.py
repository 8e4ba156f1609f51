"""Expert parallelism: each expert stays on one rank, and its tokens come to it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from shardparam.comm.communicator import Communicator
from shardparam.hf import parallelism as hf
from shardparam.layout.boxes import cut
from shardparam.torch.collectives import exchange, unwatched
from shardparam.torch.guards import SLICE_ONLY, Guard
from shardparam.torch.internals import is_in_backward, never_compiled, registries, tree_map
from shardparam.torch.module_link import ModuleLink
from shardparam.torch.replaced_forward import ReplacedForward
from shardparam.torch.sharding.turns import Moment, Turns


def weights_of(module: Any) -> dict[str, Any]:
    return {name: weight for name, weight in registries(module)[0].items() if weight is not None}


def find_experts(root: Any) -> list[Any]:
    """The modules whose own weights have one row for each expert."""

    def holds_experts(module: Any) -> bool:
        shapes = [weight.shape for weight in weights_of(module).values()]
        is_stacked = any(len(shape) == 3 for shape in shapes) and len({shape[:1] for shape in shapes}) == 1
        is_named = "Expert" in type(module).__name__
        return is_stacked and (is_named or getattr(module, "num_experts", None) == shapes[0][0])

    if not (found := list(filter(holds_experts, root.modules()))):
        raise ValueError(
            f"this {type(root).__name__} has no experts to split: no module has num_experts, and weights with one row "
            "for each, as transformers' mixtures of experts do"
        )
    return found


class _Tie(torch.autograd.Function):
    """Makes the backward reach some tensors although the result does not depend on them, as every rank's must."""

    @staticmethod
    def forward(context: Any, result: Any, *others: Any) -> Any:
        context.count = len(others)
        return result.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient, *[None] * context.count


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _tied(result: Any, others: list[Any]) -> Any:
    return _Tie.apply(result, *others) if torch.is_grad_enabled() else result


class SplitExperts(ReplacedForward):
    """The forward of a module of experts, of which this rank holds some rows."""

    def __init__(self, module: Any, name: str, link: ModuleLink, comm: Communicator, turns: Turns | None) -> None:
        """Without `turns` the ranks have the same tokens, as along a tensor-parallel axis."""
        super().__init__(module, link)
        self._name, self._comm, self._weights = name, comm, weights_of(module)
        self._count = len(next(iter(self._weights.values())))
        self._starts = torch.tensor([cut(self._count, comm.size, rank).start for rank in range(comm.size)])
        self._own = cut(self._count, comm.size, comm.rank)
        self._in_turn = turns and turns.offer(Moment.FORWARD, self._help)
        self._can_route = hf.computes_each_choice_alone(module)
        self._block()

    def describe(self) -> list[str]:
        how = "each rank runs its own" if self._in_turn is None else "tokens go to their experts"
        return [self._name, how if self._can_route else "the weights are fetched: the module's interface is its own"]

    def _block(self) -> None:
        for weight in self._weights.values():
            Guard.of(weight).block(weight, "split", SLICE_ONLY)

    @never_compiled
    def run(self, args: Any, kwargs: Any) -> Any:
        for weight in self._weights.values():
            Guard.of(weight).check(f"the forward of {self._name!r}")
        choices = hf.expert_arguments(self.original, args, kwargs) if self._can_route else None
        if choices is None or weights_of(self.module).keys() != self._weights.keys():  # or a parametrization has some
            return self._run_whole(args, kwargs)
        return self._run_own(*choices) if self._in_turn is None else self._route(*choices)

    def _run_whole(self, args: Any, kwargs: Any) -> Any:
        """Fetches each weight once, since the ranks would use it unequally often."""
        wholes = {name: weight.view_as(weight) for name, weight in weights_of(self.module).items()}
        with self._with_attributes(wholes):
            output = self.original(*args, **kwargs)
        return tree_map(lambda leaf: _tied(leaf, list(wholes.values())) if _is_float(leaf) else leaf, output)

    @contextlib.contextmanager
    def _with_attributes(self, values: dict[str, Any]) -> Iterator[None]:
        fields = vars(self.module)
        before = {name: fields[name] for name in values.keys() & fields.keys()}
        fields.update(values)
        try:
            yield
        finally:
            for name in values:
                del fields[name]
            fields.update(before)

    def _compute(self, x: Any, experts: Any, factors: Any) -> Any:
        """For each token, the weighed sum of those of its experts that this rank has."""
        is_own = (experts >= self._own.start) & (experts < self._own.stop)
        tokens, slots = is_own.nonzero(as_tuple=True)
        total = torch.zeros_like(x)
        if len(tokens):
            chosen = x[tokens], experts[tokens, slots, None] - self._own.start, factors[tokens, slots, None]
            for weight in self._weights.values():
                Guard.of(weight).lift(weight, "split")
            try:
                with self._with_attributes({"num_experts": self._own.stop - self._own.start}):
                    total = total.index_add(0, tokens, self.original(*chosen).to(x.dtype))
            finally:
                self._block()
        is_trained = any(weight.requires_grad for weight in self._weights.values())
        return _tied(total, [x, factors, torch.empty(0, requires_grad=is_trained)])

    def _run_own(self, x: Any, experts: Any, factors: Any) -> Any:
        x, factors = (unwatched.fan_out(tensor, self._comm) for tensor in (x, factors))
        return unwatched.all_reduce(self._compute(x, experts, factors), self._comm, grad="same")

    def _route(self, x: Any, experts: Any, factors: Any) -> Any:
        """Collective along the axis: a token travels once to each rank that has any of its experts."""
        owners = torch.bucketize(experts, self._starts, right=True) - 1
        going = [(owners == rank).any(1).nonzero()[:, 0] for rank in range(self._comm.size)]
        call = f"the forward of {self._name!r}"

        def work() -> Any:
            returned = self._serve(call, *([tensor[tokens] for tokens in going] for tensor in (x, experts, factors)))
            return torch.zeros_like(x).index_add(0, torch.cat(going), torch.cat(returned).to(x.dtype))

        if torch.is_grad_enabled() or is_in_backward():  # a rank that only helped would miss the backward
            call += " with gradients"
            return work()
        assert self._in_turn
        return self._in_turn(call, work)

    def _serve(self, call: str, x: list[Any], experts: list[Any], factors: list[Any]) -> list[Any]:
        """Sends each rank its tokens, computes for those that arrive, and returns what comes back."""
        choices = self._comm.exchange_for(call, [np.asarray(its) for its in experts])
        arrived = exchange(x, self._comm), list(map(torch.from_numpy, choices)), exchange(factors, self._comm)
        results = self._compute(*map(_joined, arrived))
        return exchange(results.split([len(its) for its in choices]), self._comm)

    def _help(self, call: str) -> None:
        """Computes for the other ranks' tokens, as when this one's `generate` has ended."""
        nothing = [torch.empty(0, 0)] * self._comm.size
        with torch.no_grad():
            self._serve(call, nothing, nothing, nothing)


def _joined(pieces: list[Any]) -> Any:
    """A rank that only helps sends pieces of no particular width or dtype."""
    return torch.cat([piece for piece in pieces if piece.shape[1]])
