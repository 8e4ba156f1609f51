"""`Pipeline`: one part's way through a step, from its gradients to its new values."""

import weakref

import numpy as np

from shardparam.base.addresses import address
from shardparam.base.dtypes import widened
from shardparam.comm.exchange import Visit
from shardparam.comm.group import Details
from shardparam.comm.plan import Plan
from shardparam.gradients.early import EarlySums, Forecast
from shardparam.gradients.gradient import Gradient
from shardparam.gradients.luck import Luck
from shardparam.gradients.reduction import Reducer, Schedule, Sums
from shardparam.gradients.samples import Samples
from shardparam.kernels.table import Expected, Table, Written
from shardparam.optim import columns as c
from shardparam.optim import kernels
from shardparam.optim.fused import FusedRule
from shardparam.optim.rule import Rule
from shardparam.optim.settings import SettingsTable
from shardparam.optim.shares import Sharer, Shares
from shardparam.optim.state import COUNTER, State
from shardparam.optim.updates import ByRuns, ByTensors, Fused
from shardparam.slices.slice import Slice


class Pipeline:
    """It lasts until a parameter is moved or renamed. A step calls its methods in the order given here."""

    def __init__(self, rule: Rule, state: State) -> None:
        self._rule, self._state, self._sharer = rule, state, Sharer(state)
        self.settings, self.data = SettingsTable(state.parameters, state.keys), self._sharer.locations.data
        slots = [tuple((slot, recipe.dtype) for slot, recipe in need.recipes.items()) for need in state.needs]
        self._reducer = Reducer(state.world, state.slices, slots)
        self.updater = (Fused if isinstance(rule, FusedRule) else ByTensors if rule.whole else ByRuns)(
            rule, state, self._sharer
        )
        self._counters: weakref.WeakKeyDictionary[Schedule, tuple[np.ndarray, Table]] = weakref.WeakKeyDictionary()
        self._sums: Sums | None = None
        self._luck = Luck()
        self._numbers = {p.gradient: i for i, p in enumerate(state.parameters)}
        self._shares: list[Shares] = []

    def forecast(self, rate: float) -> Forecast | None:
        """Before a step of a fused rule, unless a norm clipped the last one: that takes all the sums to know."""
        assert isinstance(self._rule, FusedRule)
        settings, arguments = self.settings.rows.copy(), self._rule.kernel_arguments()
        settings[:, c.STEP] += 1

        def visitor(gradients: list[Gradient], plan: Plan, sums: np.ndarray, values: np.ndarray) -> Visit:
            segments = self._sharer.locations.task(plan, np.array([self._numbers[g] for g in gradients])).segments

            def visit(first: int, last: int) -> None:
                room = np.empty(3 * int(plan.counts[first:last].sum()), widened(plan.dtype))
                kernels.divert(plan.dtype, first, last, segments, values, address(room))
                kernels.update(plan.dtype, first, last, segments, sums, settings, rate, *arguments)

            return visit

        return visitor if (settings[:, c.SCALE] == 1).all() and self._luck.is_due() else None

    def begin(self, gradients: list[Gradient], call: str, details: Details, samples: Samples, steps: int) -> bool:
        """Collective over the world: agree on the gradients. Returns false if no rank had any samples."""
        self._sums = self._reducer.begin(gradients, call, details, samples, turn=steps)
        return self._sums.weights is None or bool(self._sums.weights.any())

    def locate(self, written: Written, early: EarlySums | None) -> None:
        """Make the state that the step needs, and copy the gradients that lie in memory which it writes."""
        assert self._sums
        schedule, state = self._sums.schedule, self._state
        self._shares = self._sharer.shares(self._sums, written, self._moves_rows_only, early)
        if (counters := self._counters.get(schedule)) is None:
            arrays = [state.of(i)["step"].slice.materialize() for i in schedule.active]
            table = Table(arrays, Expected([COUNTER.dtype] * len(arrays), [1] * len(arrays)), written=True)
            counters = self._counters[schedule] = np.array(schedule.active, np.int64), table
            for i in schedule.active if state.holders else ():
                for clone in state.of(i).values():
                    clone.slice.materialize()
        self._active = counters

    def _moves_rows_only(self, i: int) -> bool:
        return isinstance(self._rule, FusedRule) and self._rule.moves_rows_only(self.settings.rows[i])

    def squares(self) -> np.ndarray:
        """Collective over the replicas: finish the sums, and return each parameter's squares in this rank's shares."""
        return sum(map(self._sharer.squares, self._shares), np.zeros(len(self._state.slices)))

    def exact_squares(self) -> np.ndarray:
        """Collective over the world: each parameter's sum of squares, whose bits do not depend on how it is split.

        Each square is cut to a fixed point below the largest, so that the sums are of integers.
        """
        world, tops = self._state.world, np.zeros(len(self._state.slices))
        for shares in self._shares:
            self._sharer.measure(shares, kernels.largest, tops)
        tops, digits = world.all_reduce(tops, "max"), np.zeros((len(tops), kernels.DIGITS), np.int64)
        exponents = np.frexp(np.where(np.isfinite(tops), tops, 0))[1].clip(-1000, 1000)
        for shares in self._shares:
            self._sharer.measure(shares, kernels.square_digits, np.ldexp(1.0, -exponents), digits)
        values = world.all_reduce(digits) * 0.5 ** (kernels.DIGIT_BITS * np.arange(1, kernels.DIGITS + 1))
        with np.errstate(over="ignore"):
            return np.where(np.isfinite(tops), np.ldexp(values.sum(axis=1), 2 * exponents), np.inf)

    def scale(self, factors: np.ndarray | float) -> None:
        self.settings.rows[:, c.SCALE] = factors

    def update(self, rate: float) -> None:
        """Collective over the world."""
        self.count(1)
        self.updater.run(self._shares, self.settings.rows, rate)
        for shares in self._shares:
            if shares.was_foreseen is not None:
                self._luck.note(shares.was_foreseen)
                break

    def count(self, steps: int) -> None:
        kernels.advance(COUNTER.dtype, self._active[0], self._active[1].at, self.settings.rows, steps)

    def active_slices(self) -> list[Slice]:
        """Those that the step has updated."""
        return [self._state.slices[i] for i in self._active[0].tolist()]

    def release(self) -> None:
        """Let go of the step's gradients."""
        self._sums, self._shares = None, []
