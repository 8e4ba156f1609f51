"""`Rule`: how an optimizer turns a gradient into an update, and the checks of what a rule declares."""

import operator
import re
from collections.abc import Mapping
from inspect import ismemberdescriptor
from typing import Any

import numpy as np

from shardparam.base.dtypes import NAMES, widened
from shardparam.base.errors import WrongTypeError
from shardparam.init.meta import MetaTensor
from shardparam.layout.boxes import Shape
from shardparam.optim.state import Recipes, State
lazy from shardparam.optim.updaters.elementwise import Elementwise
lazy from shardparam.optim.updaters.updater import Updater
lazy from shardparam.optim.updaters.whole_tensors import WholeTensors

_NAME = re.compile(r"[A-Za-z_][\w-]{0,99}", re.ASCII)
_TAKEN = ("step", "master")  # the optimizer's own state for each parameter


class Rule:
    """The base of an update rule of your own, for `sp.optim.Optimizer(params, rule, learning_rate)`.

    The optimizer reduces, clips and regularizes the gradients, shards the state, and keeps 16-bit parameters' masters.

    Attributes:
        name: names the rule's state in a checkpoint.
        whole: if true, `update` gets a whole global tensor, on one rank, and the state may have any shapes. If false,
            the rule must treat each element by itself: it gets any run of elements, as 1-D arrays, which is faster.
    """

    name: str
    whole: bool = True

    def state(self, shape: Shape, dtype: np.dtype) -> Mapping[str, MetaTensor]:
        """A parameter's state, by name, each as `sp.initializer(...)`. `dtype` is float32 for a 16-bit parameter."""
        return {}

    def update(self, data: np.ndarray, grad: np.ndarray, state: dict[str, np.ndarray], rate: float, step: int) -> None:
        """Change `data` and the arrays of `state` in place. `step` counts this parameter's updates, from 1.

        `grad` may be overwritten. None of the arrays may be kept after the call.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no update")

    # What follows is for shardparam's own rules.

    def scalar_state(self, dtype: np.dtype) -> Recipes:
        """For an elementwise rule: numbers that it keeps for each parameter, which must not depend on the elements."""
        return {}

    def check_settings(self) -> None:
        """Raises if the rule cannot be applied as it is."""
        if type(self).update is Rule.update:
            raise WrongTypeError(f"{title(self)} must define update(self, data, grad, state, rate, step)")

    def make_updater(self, state: State) -> Updater:
        """What applies the rule to the parameters that have this state."""
        return (WholeTensors if self.whole else Elementwise)(self, title(self), state)


def title(rule: Rule) -> str:
    return f"the rule {type(rule).__name__}" + (f" ({rule.name!r})" if hasattr(rule, "name") else "")


def check_rule(rule: Any) -> Rule:
    if isinstance(rule, type) and issubclass(rule, Rule):
        raise WrongTypeError(f"pass a rule, not its class: write {rule.__name__}()")
    if not isinstance(rule, Rule):
        raise WrongTypeError(f"an optimizer's rule must be an instance of a subclass of sp.optim.Rule, not {rule!r}")
    if not isinstance(name := getattr(rule, "name", None), str) or not _NAME.fullmatch(name):
        raise ValueError(f"{title(rule)} needs a `name` of ASCII letters, digits and underscores, for checkpoints")
    if not isinstance(rule.whole, bool):
        raise WrongTypeError(f"`whole` of {title(rule)} must be True or False, not {rule.whole!r}")
    return rule


def declared_state(rule: Rule, shape: Shape, dtype: np.dtype) -> Recipes:
    """What a rule declares for a tensor, checked. Raises `ValueError` with what is wrong."""
    try:
        declared = rule.state(shape, widened(dtype))
    except Exception as error:
        raise ValueError(str(error) if type(error) is ValueError else f"state() raised {error!r}") from error
    if not isinstance(declared, Mapping):
        raise WrongTypeError(f"state() must return a dict of sp.initializer(...), not {type(declared).__name__}")
    for slot, recipe in declared.items():
        if not isinstance(slot, str) or not _NAME.fullmatch(slot) or slot in _TAKEN:
            raise ValueError(f"{slot!r} cannot name state; use letters, digits and underscores, and none of {_TAKEN}")
        if not isinstance(recipe, MetaTensor) or recipe.dtype not in NAMES:
            raise WrongTypeError(f"its {slot!r} is {type(recipe).__name__}; use sp.initializer(init, shape, dtype)")
        if not rule.whole and recipe.shape != shape:
            raise ValueError(
                f"its {slot!r} has shape {recipe.shape}, but with whole = False state is cut like the parameter, and "
                f"must have its shape {shape}; for other shapes set whole = True"
            )
    return dict(declared)


class Attributes:
    """A rule's public numbers and strings, which ranks must agree on, but for what its own `update` does to them."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._seen, self._agreed, self._text = rule, dict[str, Any](), dict[str, str](), ""
        own = {name: value for cls in reversed(type(rule).__mro__) for name, value in vars(cls).items()}
        self._of_class = [
            name
            for name, value in own.items()
            if name[0] != "_" and name not in ("name", "whole") and (_is_plain(value) or ismemberdescriptor(value))
        ]

    def _present(self) -> dict[str, Any]:
        rule = self._rule
        return {name: getattr(rule, name, None) for name in self._of_class} | vars(rule)

    def text(self) -> str:
        now, seen = self._present(), self._seen
        if (
            not self._text
            or len(now) != len(seen)
            or not all(map(operator.is_, now.values(), seen.values(), strict=False))
        ):
            changed = {key: value for key, value in now.items() if key not in seen or seen[key] is not value}
            self._agreed |= {key: repr(value) for key, value in changed.items() if key[0] != "_" and _is_plain(value)}
            listed = ", ".join(f"{key!r}: {value}" for key, value in self._agreed.items())
            self._text, self._seen = f"{title(self._rule)} with {{{listed}}}", now
        return self._text

    def overlook_changes(self) -> None:
        self._seen = self._present()


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | np.number | None)
