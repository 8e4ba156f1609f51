"""`ExactSum`: means over micro-batches whose bits do not depend on the number of ranks that share them.

Each micro-batch has a number, and the sum follows the tree over those numbers. So every pass ends in a reduction, and
each rank keeps its share of the nodes that are still open. A gradient that leaves several times in a pass, from several
blocks, has a sum for each such *departure*.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from shardparam.base.dtypes import widened
from shardparam.comm import tree
from shardparam.comm.communicator import Communicator
from shardparam.comm.exchange import Exchange
from shardparam.comm.group import Details
from shardparam.comm.plan import Plan
from shardparam.gradients import values
from shardparam.gradients.gradient import Gradient
from shardparam.gradients.reduction import rows
from shardparam.gradients.reduction.buckets import PendingSum
from shardparam.gradients.reduction.reducer import Reducer
from shardparam.gradients.reduction.stages import Stages, either
from shardparam.gradients.reduction.sums import Reduction
from shardparam.gradients.reduction.survey import made_in_another_loop
from shardparam.gradients.reduction.weighing import Samples, Weighing
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.terms import NOTHING, OWN, Offer, Term, Terms
from shardparam.gradients.values import Value
from shardparam.kernels.table import Table
from shardparam.layout.placement import piece_edges
from shardparam.slices.slice import Slice

_END_OF_PASS = 0  # the departure of the gradients that no block has taken
_GOES_ON, _HAS_ROWS = 1, 2  # a rank's signals: it has another micro-batch; it has a sparse gradient
Key = tuple[Gradient, int]  # a gradient and one of its departures


def _add_in_place(total: np.ndarray, term: np.ndarray) -> np.ndarray:
    return np.add(total, term, total)


def _new_folds() -> dict[int, tree.Fold[np.ndarray]]:
    return defaultdict(functools.partial(tree.Fold, _add_in_place))


def _one_of_each_placement(slices: Iterable[Slice]) -> list[Slice]:
    return list({id(slice.placement): slice for slice in reversed(list(slices))}.values())


def _refusal(gradients: list[Gradient]) -> Exception | None:
    """Why a loop over these cannot be exact."""
    links = {gradient.slice.link: None for gradient in gradients if gradient.slice.link}
    trained = [gradient.slice for gradient in gradients if not gradient.is_ignored]
    reasons = [f"{slice.name!r} is layerwise" for slice in trained if not slice.placement.is_averaged]
    reasons += [f"{slice.name!r} is routed" for slice in trained if slice.placement.routed]
    reason = next(filter(None, [*reasons, *(link.depends_on_batches() for link in links)]), None)
    return ValueError(f"accumulate cannot be exact: {reason}, which depends on the number of ranks") if reason else None


class ExactSum:
    """The sums of one exact loop. `overs` gives, for each rank of the world, those that share its micro-batches."""

    def __init__(self, reducer: Reducer, gradients: list[Gradient], overs: list[tuple[int, ...]], details: Details):
        """Collective over the world. The `reducer` sums the gradients among this rank's `over`."""
        self._reducer, self._world, self._gradients, self._details = reducer, reducer.group, gradients, details
        if any(overs[other] != ranks for ranks in set(overs) for other in ranks):
            raise ValueError('the ranks of accumulate\'s over must all pass it, as with over=mesh["dp"]')
        if fault := self._world.agree("the start of an exact loop", _refusal(gradients), lambda a, b: a or b):
            raise fault
        self._over = self._world.among(overs[self._world.rank])
        self._places = [ranks.index(rank) for rank, ranks in enumerate(overs)]
        self._own, self._given = set(gradients), set[Gradient]()  # the second have had a term on this rank
        self._gone: dict[Gradient, int] = {}  # those that have left in this pass's blocks, with their count of rewrites
        self._goes_on = True  # some rank may have another micro-batch
        self._passes, self._departures = 0, Counter[Gradient]()
        self._scale = 0.0  # a power of two that keeps the weighted terms in range, from the first weight
        self._weights: list[float] = []  # of all the micro-batches of `over`
        self._dense: dict[Gradient, dict[int, tree.Fold[np.ndarray]]] = defaultdict(_new_folds)
        self._sparse: dict[Gradient, dict[int, list[tuple[SelectedRows, np.ndarray]]]] = defaultdict(dict)

    def add_block(
        self,
        reducer: Reducer,
        axis: Communicator,
        made: list[Value | None],
        outer: list[Gradient],
        call: str,
        details: Details,
        weight: float,
    ) -> None:
        """Collective over the reducer's group: takes what was `made` for its stand-ins, whole along `axis`."""
        fault: Exception | None = None
        if axis.ranks != self._over.ranks:
            fault = ValueError("with exact=True, pass the ranks along the sharded axis as accumulate's over=")
        for term, gradient in zip(made, outer):
            if weight and term is not None:
                fault = fault or self._meddling([gradient])
                fault = fault or (None if gradient in self._own else made_in_another_loop(gradient.slice))
                self._gone[gradient] = gradient.rewrites
        self._departures.update(outer)
        keys = [(gradient, self._departures[gradient]) for gradient in outer]
        self._add(reducer, made, keys, call, details, Samples(weight, fault=fault))

    def _meddling(self, gradients: Iterable[Gradient]) -> Exception | None:
        for gradient in gradients:
            if self._gone.get(gradient, gradient.rewrites) != gradient.rewrites:
                return RuntimeError(
                    f"the gradient of {gradient.slice.name!r} was scaled, replaced or cleared after its block, but "
                    "with exact=True it has left by then; change it inside the block, or use scale_grads after the loop"
                )
        return None

    def add_pass(self, weight: float, is_last: bool) -> None:
        """Collective over the world: takes and clears the gradients."""
        gradients, call = self._gradients, "the end of a micro-batch, with exact=True"
        with self._world.operation:
            terms = [None if gradient.is_ignored else gradient.terms().own for gradient in gradients]
            made: list = [term and term.values for term in terms]
            given = _one_of_each_placement(g.slice for g, term in zip(gradients, terms) if term and weight)
            fault = (
                _refusal(gradients) or self._meddling(self._gone) or next(filter(None, map(self._misfit, given)), None)
            )
            fault = fault or next(
                (_mixing(term.record.assumed) for term in terms if term and term.record.assumed), None
            )
            keys = [(gradient, _END_OF_PASS) for gradient in gradients]
            signals = 0 if is_last else _GOES_ON
            found = self._add(self._reducer, made, keys, call, self._details, Samples(weight, fault=fault), signals)
            for gradient in gradients:
                gradient.hand_over()
            assert found.weights is not None
            self._weights += found.weights[list(self._over.ranks)].tolist()
            self._passes, self._goes_on = self._passes + 1, bool(found.signals & _GOES_ON)
            self._departures, self._gone = Counter(), {}

    def _misfit(self, slice: Slice) -> Exception | None:
        """The ranks of `over` must be replicas whose gradients are averaged."""
        grid, partial = slice.placement.grid, slice.placement.partial_axes
        averaged = grid.along(tuple(a for a in grid.replica_axes if a not in partial), self._world.rank)
        if set(self._over.ranks) <= set(averaged):
            return None
        return ValueError(
            f"accumulate cannot be exact over {self._over}: {slice.name!r} is split or has partial_grad among them; "
            'pass the data-parallel ranks, as in over=mesh["dp"], and make a sharded gradient inside gathered'
        )

    def _add(
        self,
        reducer: Reducer,
        made: list[Value | None],
        keys: list[Key],
        call: str,
        details: Details,
        samples: Samples,
        signals: int = 0,
    ) -> Reduction:
        """Dense and sparse terms have a survey each, so that a rank's rows never depend on what another has."""
        made = made if samples.weight else [None] * len(made)
        self._given.update(key[0] for key, term in zip(keys, made) if term is not None)
        dense: list[Offer] = [term if isinstance(term, np.ndarray) else NOTHING for term in made]
        if any(isinstance(term, SelectedRows) for term in made):
            signals |= _HAS_ROWS
        reduction = reducer.survey(dense, call, details, samples, signals=signals)
        assert reduction.weights is not None
        weights = reduction.weights[list(self._over.ranks)]
        if not self._scale and weights.any():
            self._scale = math.ldexp(1, -math.frexp(weights[weights > 0][0])[1])
        weights = weights * self._scale
        self._add_dense(reduction, keys, weights)
        if reduction.signals & _HAS_ROWS:
            sparse: list[Offer] = [
                Terms(Term(term, OWN)) if isinstance(term, SelectedRows) else NOTHING for term in made
            ]
            self._add_sparse(reducer, reducer.survey(sparse, call, details, samples), keys, weights)
        return reduction

    @np.errstate(all="ignore")
    def _add_dense(self, reduction: Reduction, keys: list[Key], weights: np.ndarray) -> None:
        first = self._passes * self._over.size
        for bucket in reduction.schedule.buckets:
            pending = PendingSum(bucket, reduction.terms(bucket), bucket.factors(None))
            for node in tree.nodes_within(range(first, first + self._over.size)):
                senders = range(node.start - first, node.stop - first)
                shares = pending.partial_shares(weights, senders, widened(bucket.plan.dtype))
                for i, share in zip(bucket.indices, shares):
                    gradient, departure = keys[i]
                    self._dense[gradient][departure].push(node.start, share)

    def _add_sparse(self, reducer: Reducer, reduction: Reduction, keys: list[Key], weights: np.ndarray) -> None:
        for i, everyone, by_row in reduction.sparse_terms(weights):
            gradient, departure = keys[i]
            side = gradient.slice.box[0]
            kept = by_row[(everyone.rows >= side.start) & (everyone.rows < side.stop)]
            mine = rows.cut_back(everyone, reducer.slices[i], gradient.slice)
            self._sparse[gradient].setdefault(departure, []).append((mine, kept))

    def publish(self) -> None:
        """Collective over the world: takes part in the other ranks' passes, and makes the means the gradients."""
        while self._goes_on:
            self.add_pass(0.0, is_last=True)
        with self._world.operation:
            self._publish()

    def _publish(self) -> None:
        gradients, call = self._gradients, "the end of an exact loop"
        dense = {i: _END_OF_PASS in self._dense[g] for i, g in enumerate(gradients) if g in self._dense}
        sparse = {i for i, gradient in enumerate(gradients) if gradient in self._sparse}
        totals, scales = zip(*self._world.collect(call, (math.fsum(self._weights), self._scale)))
        stages = Stages([gradient.slice for gradient in gradients])
        presence = stages.presence([g in self._given for g in gradients], 1) if any(self._weights) else {}
        dense, sparse, presence = self._world.agree(
            call, (dense, sparse, presence), lambda a, b: (a[0] | b[0], a[1] | b[1], either(a[2], b[2]))
        )
        stages.check(presence)
        finish = _Finish(self._world, self._over, self._places, totals, max(scales), self._scale)
        means = finish.dense_means({gradients[i]: (self._dense.pop(gradients[i], {}), dense[i]) for i in sorted(dense)})
        for i, gradient in enumerate(gradients):
            mean_rows = finish.sparse_mean(gradient.slice, self._sparse.pop(gradient, {})) if i in sparse else None
            gradient.take_reduced(values.added(gradient.slice, means.get(gradient), mean_rows))


def _mixing(assumed: Iterable) -> ValueError:
    return ValueError(f"accumulate cannot be exact: {next(iter(assumed)).cause}, which depends on the number of ranks")


class _Finish:
    """Divides the sums of each `over`, and adds those of the replicas in the others, as along a tensor axis."""

    def __init__(
        self,
        world: Communicator,
        over: Communicator,
        places: list[int],
        totals: tuple[float, ...],
        common_scale: float,
        scale: float,
    ) -> None:
        self._world, self._over, self._places, self._totals = world, over, places, totals
        self._scale, self._to_common = common_scale, common_scale / scale if scale else 1.0

    def _across(self, slice: Slice) -> tuple[Communicator, float]:
        """The replicas that have this rank's place in their `over`, and the divisor."""
        ranks = tuple(rank for rank in slice.replicas if self._places[rank] == self._over.rank)
        samples = math.fsum(self._totals[rank] for rank in ranks) / Weighing.of(slice).terms_per_mean
        return self._world.among(ranks), samples * self._scale or 1.0

    @np.errstate(all="ignore")
    def dense_means(
        self, sums: dict[Gradient, tuple[dict[int, tree.Fold[np.ndarray]], bool]]
    ) -> dict[Gradient, np.ndarray]:
        """Collective over the world. Each gradient has its folds, and whether they hold only a share of its slice."""
        over = self._over
        across = {id(s.placement): self._across(s) for s in _one_of_each_placement(g.slice for g in sums)}
        means, to_distribute = {}, defaultdict(list)
        for gradient in list(sums):
            slice, (folds, is_a_share) = gradient.slice, sums.pop(gradient)
            means[gradient] = mean = np.empty(slice.shape, slice.dtype)
            share = mean.reshape(-1)
            if is_a_share and over.size > 1:
                edges = piece_edges((mean.size,), 0, over.size)
                share = share[edges[over.rank] : edges[over.rank + 1]]
                to_distribute[slice.dtype].append((mean, edges))
            totals = [folds[departure].total() for departure in sorted(folds)]
            total = functools.reduce(_add_in_place, totals or [np.zeros(share.size, widened(slice.dtype))])
            if self._to_common != 1:
                total *= self._to_common
            others, divisor = across[id(slice.placement)]
            total = others.all_reduce(total) if others.size > 1 else total
            total /= total.dtype.type(divisor)
            np.add(total, 0, share, dtype=total.dtype, casting="unsafe")  # adding 0 gives every zero the same sign
        for dtype, members in to_distribute.items():
            table = Table.of([mean for mean, _ in members], written=True)
            Exchange(Plan(over, dtype, [edges for _, edges in members]), distribute=table.at).finish()
        return means

    def sparse_mean(self, slice: Slice, by_departure: dict[int, list[tuple[SelectedRows, np.ndarray]]]) -> SelectedRows:
        """Collective over the replicas in the other `over`s."""
        others, divisor = self._across(slice)
        pairs = [pair for departure in sorted(by_departure) for pair in by_departure[departure]]
        terms, weights = zip(*pairs or [(values.no_rows(slice), np.zeros(0))])
        mine = SelectedRows.joined(*terms).merged(np.concatenate(weights) * self._to_common, divisor)
        return rows.add_up(others, mine, np.ones(others.size), 1.0)
