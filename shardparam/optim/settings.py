"""The table of each parameter's rate, penalties and clip. Changing any of them remakes a few columns, and no plan."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardparam.comm.group import Details
from shardparam.optim.updaters import columns as c
from shardparam.parameters.parameter import Parameter, Settings
from shardparam.parameters.policies import Clip, ClipGradByValue, L1Decay, L2Decay, Regularizer


class Defaults(NamedTuple):
    """What the optimizer applies to a parameter that has nothing of its own."""

    regularizer: Regularizer | None
    clip: Clip | None
    decay: float  # AdamW's, which is apart from the regularizer
    decays: Callable[[str], bool] | None  # the names to which it applies


@dataclass(frozen=True, eq=False)
class Choice:
    """A value for each parameter, of which few differ: parameter `i` has `options[codes[i]]`."""

    options: list[Any]
    codes: np.ndarray

    @classmethod
    def of(cls, values: Sequence[Any]) -> Choice:
        numbers: dict[Any, int] = {}
        codes = np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)
        return cls(list(numbers), codes)

    def mapped(self, convert: Callable[[Any], Any]) -> Choice:
        """Options that become equal are merged, so that equal values have equal codes on every rank."""
        merged = Choice.of(list(map(convert, self.options)))
        return Choice(merged.options, merged.codes[self.codes])

    def column(self, convert: Callable[[Any], float]) -> np.ndarray:
        return np.array(list(map(convert, self.options)), np.float64)[self.codes]


class SettingsTable:
    """Keeps a row of settings for each parameter, in step with its own and its group's. It is good until a renaming."""

    clips: Choice  # a new one whenever any may have changed
    details: Details

    def __init__(self, parameters: list[Parameter], keys: list[str]) -> None:
        self._parameters, self._keys = parameters, keys
        self.rows = np.ones((len(parameters), c.SETTINGS))
        self._changes = -1
        self._defaults: Defaults | None = None
        self._policies: list[Any] | None = None  # the parameters' own regularizers and clips

    def refresh(self, defaults: Defaults, changes: int) -> None:
        """`changes` counts those of the parameters' own settings."""
        if changes == self._changes and defaults == self._defaults:
            return
        settings, before = [p.settings for p in self._parameters], self._defaults
        rates, *policies, _ = zip(*settings) if settings else [()] * len(Settings._fields)
        self.rows[:, c.RATE] = rates
        if before is None or defaults.decays is not before.decays:
            self._decays = np.array([not defaults.decays or _decays(defaults.decays, p.name) for p in self._parameters])
        if policies != self._policies:
            regularizers, need_clip, clips = policies
            self._own = Choice.of(regularizers), Choice.of([needed and clip for needed, clip in zip(need_clip, clips)])
        if policies != self._policies or defaults != before:
            self._apply(defaults, *self._own)
        self._changes, self._defaults, self._policies = changes, defaults, policies
        fixed = self.rows[:, : c.SCALE].tobytes() + self.clips.codes.tobytes() + repr(self.clips.options).encode()
        self.details = Details(xxhash.xxh3_64_intdigest(fixed), _describer(self._keys, self.rows, self.clips))

    def scale(self, factors: np.ndarray | float) -> None:
        """Sets the factors on the gradients."""
        self.rows[:, c.SCALE] = factors

    def _apply(self, defaults: Defaults, regularizers: Choice, clips: Choice) -> None:
        """In `clips`, False stands for a parameter that is never clipped."""
        regularizers = regularizers.mapped(lambda own: own or defaults.regularizer)
        self.clips = clips.mapped(lambda own: None if own is False else own or defaults.clip)
        for column, kind in ((c.L1, L1Decay), (c.L2, L2Decay)):
            self.rows[:, column] = regularizers.column(lambda r, kind=kind: r.coeff if isinstance(r, kind) else 0)  # type: ignore[misc]
        self.rows[:, c.LOW] = self.clips.column(lambda k: k.min if isinstance(k, ClipGradByValue) else -np.inf)
        self.rows[:, c.HIGH] = self.clips.column(lambda k: k.max if isinstance(k, ClipGradByValue) else np.inf)
        self.rows[:, c.DECAY] = self._decays * defaults.decay


def _decays(function: Callable[[str], bool], name: str) -> bool:
    try:
        return bool(function(name))
    except Exception as error:
        error.add_note(f"apply_decay_param_fun was given {name!r}: it takes a parameter's name, not the parameter")
        raise


def _describer(keys: list[str], rows: np.ndarray, clips: Choice) -> Callable[[], Iterator[str]]:
    return lambda: (
        f"{key!r} with rate, L1, L2 and decay {row} and clip {clips.options[code]}"
        for key, row, code in zip(keys, rows[:, : c.LOW].tolist(), clips.codes)
    )
