"""`ExactSums`: means over micro-batches whose bits do not depend on the number of ranks that share them.

Each micro-batch has a number, and the sum follows the tree over those numbers. So every pass ends in a reduction, and
each rank keeps its share of the nodes that are still open. A gradient that leaves several times in a pass, from several
blocks, has a sum for each such *turn*.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardparam.base.dtypes import widened
from shardparam.comm import tree
from shardparam.comm.communicator import Communicator
from shardparam.comm.exchange import Exchange, Sum
from shardparam.comm.group import Details, Group
from shardparam.comm.plan import Plan
from shardparam.gradients import values
from shardparam.gradients.block_means import by_shares, cut_rows
from shardparam.gradients.buckets import Weighing
from shardparam.gradients.gradient import Gradient, another_optimizers
from shardparam.gradients.rows import add_up, everyones_rows, refuse_strays
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.stages import Stages, either
from shardparam.kernels.table import Expected, Table
from shardparam.layout.placement import piece_edges
from shardparam.slices.slice import Slice

_PASS = 0  # the turn of the gradients that are there at the end of a pass


class _Offers(NamedTuple):
    """What some ranks have for one reduction."""

    dense: frozenset[int]
    sparse: frozenset[int]
    weights: tuple[float, ...]
    goes_on: bool  # one has another micro-batch
    fault: Exception | None

    def combine(self, other: "_Offers") -> "_Offers":
        return _Offers(
            self.dense | other.dense, self.sparse | other.sparse, self.weights + other.weights,
            self.goes_on or other.goes_on, self.fault or other.fault,
        )  # fmt: skip


def _add_in_place(total: np.ndarray, term: np.ndarray) -> np.ndarray:
    return np.add(total, term, total)


def _new_folds() -> dict[int, tree.Fold[np.ndarray]]:
    return defaultdict(functools.partial(tree.Fold, _add_in_place))


def _one_of_each_placement(slices: Iterable[Slice]) -> list[Slice]:
    return list({id(slice.placement): slice for slice in reversed(list(slices))}.values())


def _refusal(gradients: list[Gradient]) -> Exception | None:
    """Why a loop over these cannot be exact."""
    links = {gradient.slice.link: None for gradient in gradients if gradient.slice.link}
    trained = [gradient.slice for gradient in gradients if not gradient.frozen]
    reasons = [f"{slice.name!r} is layerwise" for slice in trained if slice.placement.layerwise]
    reasons += [f"{slice.name!r} is routed" for slice in trained if slice.placement.routed]
    reason = next(filter(None, [*reasons, *(link.depends_on_batches() for link in links)]), None)
    return ValueError(f"accumulate cannot be exact: {reason}, which depends on the number of ranks") if reason else None


class ExactSums:
    """For one loop. `overs` gives, for each rank of the world, those that share its step's micro-batches."""

    def __init__(
        self,
        world: Communicator,
        overs: list[tuple[int, ...]],
        gradients: list[Gradient],
        details: Details,
    ) -> None:
        if any(overs[other] != ranks for ranks in set(overs) for other in ranks):
            raise ValueError('the ranks of accumulate\'s over must all pass it, as with over=mesh["dp"]')
        self._world, self._gradients, self._details = world, gradients, details
        self._over = over = world.among(overs[world.rank])
        self._places = [ranks.index(rank) for rank, ranks in enumerate(overs)]
        self._own, self._gone = set(gradients), set[Gradient]()  # the second have left in this pass's blocks
        self._given: set[Gradient] = set()  # on this rank
        self._goes_on = True  # some rank may have another micro-batch
        if fault := world.agree("the start of an exact loop", _refusal(gradients), lambda a, b: a or b):
            raise fault
        self._passes, self._turns = 0, Counter[Gradient]()
        self._scale = 0.0  # a power of two that keeps the weighted terms in range, from the first weight
        self._weights: list[float] = []  # of all the micro-batches of `over`
        self._dense: dict[Gradient, dict[int, tree.Fold[np.ndarray]]] = defaultdict(_new_folds)
        self._sparse: dict[Gradient, dict[int, list[tuple[SelectedRows, np.ndarray]]]] = defaultdict(dict)
        self._plan = functools.cache(functools.partial(Plan, over))

    def add_block(
        self, call: str, details: Details, group: Group, made: list[Gradient], outer: list[Gradient], weight: float
    ) -> None:
        """Collective over the world: take the gradients that were `made` for stand-ins, whole over `group`."""
        fault: Exception | None = None
        if group.ranks != self._over.ranks:
            fault = ValueError("with exact=True, pass the ranks along the sharded axis as accumulate's over=")
        for inner, gradient in zip(made, outer):
            if weight and not inner.frozen and inner.parts().local is not None:
                fault = fault or self._meddling([gradient])
                fault = fault or (None if gradient in self._own else another_optimizers(gradient.slice))
                self._gone.add(gradient)
                gradient.note_gone()
        self._turns.update(outer)
        self._reduce(call, details, made, [(g, self._turns[g]) for g in outer], weight, False, fault)

    def _meddling(self, gradients: list[Gradient]) -> Exception | None:
        for gradient in gradients:
            if gradient in self._gone and not gradient.is_still_gone():
                return RuntimeError(
                    f"the gradient of {gradient.slice.name!r} was scaled, replaced or cleared after its block, but "
                    "with exact=True it has left by then; change it inside the block, or use scale_grads after the loop"
                )
        return None

    def end_pass(self, weight: float, goes_on: bool) -> None:
        """Collective over the world: take and clear the gradients. This rank `goes_on` if it has more to do."""
        gradients, call = self._gradients, "the end of a micro-batch, with exact=True"
        with self._world.operation:
            keys = [(gradient, _PASS) for gradient in gradients]
            fault = _refusal(gradients) or self._meddling(gradients)
            found = self._reduce(call, self._details, gradients, keys, weight, goes_on, fault)
            for gradient in gradients:
                gradient.clear()
            self._weights += [found.weights[rank] for rank in self._over.ranks]
            self._passes, self._goes_on = self._passes + 1, found.goes_on
            self._turns, self._gone = Counter(), set()

    def _misfit(self, slice: Slice) -> Exception | None:
        """The ranks of `over` must be replicas whose gradients are averaged."""
        if slice.placement.undone:
            return None
        grid, partial = slice.placement.grid, slice.placement.partial_axes
        averaged = grid.along(tuple(a for a in grid.replica_axes if a not in partial), self._world.rank)
        if set(self._over.ranks) <= set(averaged):
            return None
        return ValueError(
            f"accumulate cannot be exact over {self._over}: {slice.name!r} is split or has partial_grad among them; "
            'pass the data-parallel ranks, as in over=mesh["dp"], and make a sharded gradient inside gathered'
        )

    def _reduce(
        self, call: str, details: Details, made: list[Gradient], keys: list[tuple[Gradient, int]], weight: float,
        goes_on: bool, fault: Exception | None,
    ) -> _Offers:  # fmt: skip
        terms = [gradient.parts().local if weight and not gradient.frozen else None for gradient in made]
        slices = [gradient.slice for gradient in made]
        dense = frozenset(i for i, term in enumerate(terms) if isinstance(term, np.ndarray))
        sparse = frozenset(i for i, term in enumerate(terms) if isinstance(term, SelectedRows))
        kinds = _one_of_each_placement(slices[i] for i in sorted(dense | sparse))
        fault = fault or next(filter(None, map(self._misfit, kinds)), None)
        self._given.update(keys[i][0] for i in dense | sparse)
        mine = _Offers(dense, sparse, (weight,), goes_on, fault)
        found: _Offers = self._world.agree(call, mine, _Offers.combine, details)
        if found.fault:
            raise found.fault
        if not self._scale and any(found.weights):
            _, first = min((place, weight) for place, weight in zip(self._places, found.weights) if weight)
            self._scale = math.ldexp(1, -math.frexp(first)[1])
        weights = np.array(found.weights)[list(self._over.ranks)] * self._scale
        by_dtype = defaultdict(list)
        for i in sorted(found.dense):
            array = by_shares(values.as_dense(slices[i], terms[i] if i in dense else None), slices[i])
            by_dtype[slices[i].dtype].append((keys[i], array, self._edges(slices[i])))
        for dtype, members in by_dtype.items():
            self._add_dense(dtype, weights, *zip(*members))
        for i in sorted(found.sparse):
            term = terms[i]
            rows = term if isinstance(term, SelectedRows) else values.no_rows(slices[i])
            refuse_strays(slices[i], rows)
            everyone, by_row = everyones_rows(self._over, rows.within(slices[i].box[0]), weights)
            gradient, turn = keys[i]
            side = gradient.slice.box[0]
            kept = by_row[(everyone.rows >= side.start) & (everyone.rows < side.stop)]
            self._sparse[gradient].setdefault(turn, []).append((cut_rows(everyone, slices[i], gradient.slice), kept))
        return found

    def _edges(self, slice: Slice) -> tuple[int, ...]:
        if slice.placement.undone:
            return slice.placement.share_edges(self._world.rank)
        return piece_edges((math.prod(slice.shape),), 0, self._over.size)

    @np.errstate(all="ignore")
    def _add_dense(
        self, dtype: np.dtype, weights: np.ndarray, keys: tuple[tuple[Gradient, int], ...],
        arrays: tuple[np.ndarray, ...], edges: tuple[tuple[int, ...], ...],
    ) -> None:  # fmt: skip
        plan, first = self._plan(dtype, edges), self._passes * self._over.size
        table = Table(list(arrays), Expected([dtype] * len(arrays), [its[-1] for its in edges]))
        for node in tree.nodes_within(range(first, first + self._over.size)):
            shares, out = plan.new_shares(widened(dtype))
            senders = range(node.start - first, node.stop - first)
            if weights[senders].any():  # else its zeros will do
                Exchange(plan, Sum(table.at, out, plan.nowhere, weights, 1.0, senders)).finish()
            for (gradient, turn), share in zip(keys, shares):
                self._dense[gradient][turn].push(node.start, share)

    def publish(self) -> None:
        """Collective over the world: take part in the other ranks' passes, and make the means the gradients."""
        while self._goes_on:
            self.end_pass(0.0, False)
        with self._world.operation:
            self._publish()

    def _publish(self) -> None:
        totals = self._world.collect("the end of an exact loop", math.fsum(self._weights))
        stages = Stages([gradient.slice for gradient in self._gradients])
        mine = stages.presence([g in self._given for g in self._gradients], 1) if any(self._weights) else {}
        stages.check(self._world.agree("the end of an exact loop", mine, either))
        means = self._dense_means(totals)
        for gradient in self._gradients:
            rows = self._sparse_mean(gradient, totals) if gradient in self._sparse else None
            gradient.take_reduced(values.added(gradient.slice, means.get(gradient), rows))

    @np.errstate(all="ignore")
    def _dense_means(self, totals: list[float]) -> dict[Gradient, np.ndarray]:
        kinds = _one_of_each_placement(gradient.slice for gradient in self._dense)
        across = {id(slice.placement): self._across(slice, totals) for slice in kinds}
        means, to_distribute = {}, defaultdict(list)
        for gradient in filter(self._dense.__contains__, self._gradients):
            slice, folds = gradient.slice, self._dense.pop(gradient)
            others, divisor = across[id(slice.placement)]
            total = functools.reduce(_add_in_place, [folds[turn].total() for turn in sorted(folds)])
            total = others.all_reduce(total) if others.size > 1 else total
            means[gradient] = mean = np.empty(slice.shape, slice.dtype)
            share = mean.reshape(-1)
            if _PASS in folds and self._over.size > 1:
                edges = self._edges(slice)
                share = share[edges[self._over.rank] : edges[self._over.rank + 1]]
                to_distribute[slice.dtype].append((mean, edges))
            total /= total.dtype.type(divisor)
            np.add(total, 0, share, dtype=total.dtype, casting="unsafe")  # adding 0 gives every zero the same sign
        for dtype, members in to_distribute.items():
            table = Table.of([mean for mean, _ in members], written=True)
            Exchange(self._plan(dtype, tuple(edges for _, edges in members)), distribute=table.at).finish()
        return means

    def _across(self, slice: Slice, totals: list[float]) -> tuple[Communicator, float]:
        """The replicas that have this rank's place in another `over`, as along a tensor axis, and the divisor."""
        ranks = tuple(rank for rank in slice.replicas if self._places[rank] == self._over.rank)
        samples = math.fsum(totals[rank] for rank in ranks) / Weighing.of(slice).parts
        return self._world.among(ranks), samples * self._scale or 1.0

    def _sparse_mean(self, gradient: Gradient, totals: list[float]) -> SelectedRows:
        by_turn, (others, divisor) = self._sparse.pop(gradient), self._across(gradient.slice, totals)
        terms, weights = zip(*(pair for turn in sorted(by_turn) for pair in by_turn[turn]))
        mine = SelectedRows.joined(*terms).merged(np.concatenate(weights), divisor)
        return add_up(others, mine, np.ones(others.size), 1.0)
