"""Averages of the parameters over steps: `ModelAverage` over a sliding window, and `EMA` with a decay."""

import contextlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NoReturn

import numpy as np

from shardparam.base.dtypes import float64, widened
from shardparam.base.errors import check_flag, check_integer, check_number
from shardparam.comm.exchange import Exchange
from shardparam.comm.group import Details
from shardparam.comm.plan import Plan
from shardparam.init.meta import initializer
from shardparam.layout.placement import Placement
from shardparam.optim.hyperparameters import Setting
from shardparam.optim.state import Need, State, bytes_on_fullest_rank, count_in, float_parameters, refuse_copy
from shardparam.parameters.parameter_tuple import ParameterTuple, as_tuple
from shardparam.parameters.stored_state import StoredState
from shardparam.parameters.variable import Variable
from shardparam.slices.comparison import hash_of
from shardparam.slices.interim import Use, averaged, torn_by
from shardparam.slices.link import note_written
lazy from shardparam.optim.updaters.kernels import add_to_window, move_towards
lazy from shardparam.optim.updaters.segments import Locations, Segments


class Average(ABC):
    """Of the float parameters that have `do_model_average` when it is made, which is collective.

    Each replica keeps its share. Replicas of a frozen parameter may differ, as running statistics do, so there each
    averages all of its own.
    """

    _KIND: ClassVar[str]
    _COUNTERS: ClassVar[tuple[str, ...]]

    def __init__(self, params: Iterable[Any]) -> None:
        self.params = as_tuple(params).init_data()
        self._members = self.params.members
        parameters = float_parameters(self._members)
        self._averaged = [i for i, p in enumerate(parameters) if p.do_model_average]
        self._frozen = {i for i, p in enumerate(parameters) if not p.requires_grad}
        needs = self._needs({p: p.slice.placement for p in parameters})
        self._state = State(self._members, needs, counted=False, uncut=self._frozen)
        self._counters = [self._state.counter(name) for name in self._COUNTERS]
        self._planned_at = -1
        self._is_applied = False

    def __reduce__(self) -> NoReturn:
        refuse_copy()

    @staticmethod
    @abstractmethod
    def _slots(dtype: np.dtype) -> dict[str, np.dtype]:
        """The arrays of state for a parameter of this dtype."""

    @abstractmethod
    def _add(self, tables: list[Segments]) -> None:
        """Take in the parameters' present values."""

    @abstractmethod
    def _share_of_average(self, i: int) -> np.ndarray: ...

    def _settings(self) -> str:
        """What ranks must agree on besides."""
        return ""

    @classmethod
    def _needs(cls, placements: dict[Variable, Placement]) -> list[Need]:
        return [
            Need(placement, {slot: initializer(0, v.shape, dtype) for slot, dtype in cls._slots(v.dtype).items()})
            for v, placement in placements.items()
        ]

    @classmethod
    def state_bytes(cls, placements: dict[Variable, Placement]) -> dict[Variable, int]:
        """For `summary`."""
        return dict(zip(placements, bytes_on_fullest_rank(cls._needs(placements), whole=False)))

    most_state_bytes = state_bytes

    @property
    def state(self) -> ParameterTuple:
        """This rank's shares of what is kept for each parameter, and the counters."""
        return ParameterTuple([*self._state.clones(self._averaged), *self._counters])

    def stored_state(self) -> list[StoredState]:
        return [StoredState(self._KIND, list(self.state), [], self._after_load)]

    def _after_load(self, missing: set[Variable]) -> None:
        self._state.restart(missing)

    def _begin(self, use: Use) -> list[Segments]:
        if self._is_applied:
            raise RuntimeError("cannot step the average inside apply(), where the parameters are already the average")
        self._members.begin("average", use)
        self._counters[0].slice.check_use(Use.UPDATE, "go on from the average's")
        if self._planned_at != self._members.changes.places:
            self._state.check_placements()
            self._locations, self._tables, groups = Locations(self._state), [], defaultdict(list)
            for i in self._averaged:
                groups[self._locations.edges(i)[0], self._state.slices[i].dtype].append(i)
            for (ranks, dtype), indices in groups.items():
                plan = Plan(self._members.world.among(ranks), dtype, [self._locations.edges(i)[1] for i in indices])
                self._tables.append(self._locations.segments(plan, np.array(indices)))
            self._planned_at = self._members.changes.places
        return self._tables

    def step(self) -> None:
        """Take in the parameters' present values. Every rank calls it, but nothing is sent."""
        with self._members.world.operation:
            tables, steps = self._begin(Use.UPDATE), self._counters[0].slice.materialize()
            try:
                steps[()] += 1
                self._add(tables)
            except BaseException as error:
                self._state.tear(torn_by("a step of the average", error))
                raise

    @contextlib.contextmanager
    def apply(self, need_restore: bool = True) -> Iterator[None]:
        """Collective over the world: inside the block, the parameters hold their averages.

        Unless `need_restore` is false, the exit gives them their own values again.
        """
        operation = self._members.world.operation
        slices = [self._state.slices[i] for i in self._averaged] if check_flag(need_restore, "need_restore") else []
        if self._is_applied:
            raise RuntimeError("cannot apply the average inside apply(), where the parameters are already the average")
        before, in_apply = [], averaged()
        try:
            with operation:
                tables = self._agree_to_apply(Use.READ if need_restore else Use.UPDATE)
                before = [(slice, slice.values("average").copy(), slice.interim) for slice in slices]
                self._write_averages(tables)
                for slice in slices:
                    slice.set_interim(in_apply)
                digests, self._is_applied = [hash_of(slice.values("average")) for slice in slices], True
            yield
            for slice, digest in zip(slices, digests):
                if hash_of(slice.values("restore")) != digest:
                    raise RuntimeError(
                        f"{slice.name!r} was changed inside apply(), whose exit has now undone that; change it outside "
                        "the block, or pass need_restore=False"
                    )
        finally:
            with operation:
                self._is_applied = False
                for slice, values, interim in before:
                    np.copyto(slice.values("restore"), values)
                    slice.set_interim(interim)
                note_written(slice for slice, _, _ in before)

    def _agree_to_apply(self, use: Use) -> list[Segments]:
        tables, keys, steps = self._begin(use), self._state.keys, count_in(self._counters[0])
        lines = (f"{keys[i]!r} averaged{', frozen' if i in self._frozen else ''}" for i in self._averaged)
        call = f"{type(self).__name__}.apply() after {steps} steps{self._settings()}"
        self._members.world.agree(call, details=self._members.details + Details.of(lines))
        return tables

    def _write_averages(self, tables: list[Segments]) -> None:
        for i in self._averaged:
            average, (first, last) = self._share_of_average(i), self._locations.share_of(i)
            np.copyto(self._state.slices[i].values("average").reshape(-1)[first:last], average.reshape(-1), "unsafe")
        for segments in tables:
            Exchange(segments.plan, distribute=segments.data).finish()
        note_written(self._state.slices[i] for i in self._averaged)


class ModelAverage(Average):
    """Paddle's mean of each parameter over a sliding window of steps. Call its `step()` after the optimizer's.

    After `t` steps a window closes at `max(min_average_window, min(max_average_window, t * average_window_rate))`
    steps, and replaces the one before. The average is over the last closed window and the open one.

    It covers those of `params` that have `do_model_average`. Inside `apply()` they hold their averages.
    """

    _KIND, _COUNTERS = "average", ("steps", "window_steps", "last_window_steps")

    def __init__(
        self,
        params: Iterable[Any],
        average_window_rate: float,
        min_average_window: int = 10000,
        max_average_window: int = 10000,
    ) -> None:
        self._rate = check_number(average_window_rate, "average_window_rate", least=0)
        self._least = check_integer(min_average_window, "min_average_window", 1)
        self._most = check_integer(max_average_window, "max_average_window", self._least)
        super().__init__(params)

    @staticmethod
    def _slots(dtype: np.dtype) -> dict[str, np.dtype]:
        return {"window": float64, "last_window": float64}  # sums over thousands of steps need it

    def _add(self, tables: list[Segments]) -> None:
        for segments in tables:
            segments.apply(add_to_window)
        steps, length, last_length = map(count_in, self._counters)
        length += 1
        if length >= max(self._least, min(self._most, int(steps * self._rate))):
            length, last_length = 0, length
            for slots in map(self._state.of, self._averaged):
                slots["last_window"].data = slots["window"].data
                slots["window"].data.fill(0)
        self._counters[1].data, self._counters[2].data = length, last_length

    def _agree_to_apply(self, use: Use) -> list[Segments]:
        tables = super()._agree_to_apply(use)
        if not count_in(self._counters[0]):
            raise RuntimeError("there is no average yet; call step() before apply()")
        return tables

    def _share_of_average(self, i: int) -> np.ndarray:
        slots = self._state.of(i)
        return (slots["window"].data + slots["last_window"].data) / sum(map(count_in, self._counters[1:]))


def _check_decay(value: Any, what: str) -> float:
    if (decay := check_number(value, what, least=0)) > 1:
        raise ValueError(f"{what} must be between 0 and 1, such as 0.999, not {value!r}")
    return decay


class EMA(Average):
    """`average = decay * average + (1 - decay) * p` at each `step()`, starting at the parameters' present values.

    It covers those of `params` that have `do_model_average`. Inside `apply()` they hold their averages.
    """

    _KIND, _COUNTERS = "ema", ("steps",)
    decay = Setting(_check_decay)

    def __init__(self, params: Iterable[Any], decay: float) -> None:
        self.decay = decay
        super().__init__(params)
        self._start(self._averaged)

    @staticmethod
    def _slots(dtype: np.dtype) -> dict[str, np.dtype]:
        return {"average": widened(dtype)}

    def _settings(self) -> str:
        return f" with decay={self.decay}"

    def _start(self, indices: list[int]) -> None:
        self._begin(Use.UPDATE)
        for i in indices:
            first, last = self._locations.share_of(i)
            values = self._state.slices[i].values("average").reshape(-1)[first:last]
            np.copyto(self._share_of_average(i).reshape(-1), values, "unsafe")

    def _after_load(self, missing: set[Variable]) -> None:
        super()._after_load(missing)
        if lacking := [i for i in self._averaged if self._state.of(i)["average"] in missing]:
            self._start(lacking)

    def _add(self, tables: list[Segments]) -> None:
        for segments in tables:
            segments.apply(move_towards, self.decay)

    def _share_of_average(self, i: int) -> np.ndarray:
        return self._state.of(i)["average"].data
