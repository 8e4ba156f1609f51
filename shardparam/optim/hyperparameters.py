"""An optimizer's settings, as attributes that are checked when they are assigned."""

from collections.abc import Callable
from typing import Any

Check = Callable[[Any, str], Any]  # given a value and what it is for, returns it as it is to be kept


class Setting:
    """One that the optimizer keeps itself."""

    def __init__(self, check: Check) -> None:
        self._check = check

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: Any, _: type | None = None) -> Any:
        return self if owner is None else self._read(owner)

    def __set__(self, owner: Any, value: Any) -> None:
        self._write(owner, self._check(value, f"{type(owner).__name__}'s {self._name}"))

    def _read(self, owner: Any) -> Any:
        return vars(owner)[self._name]

    def _write(self, owner: Any, value: Any) -> None:
        vars(owner)[self._name] = value


class RuleSetting(Setting):
    """One that is a hyperparameter of the optimizer's rule."""

    def _read(self, owner: Any) -> Any:
        return getattr(owner.rule, self._name)

    def _write(self, owner: Any, value: Any) -> None:
        setattr(owner.rule, self._name, value)


class GroupSetting(Setting):
    """One of the options of the optimizer's parameter group."""

    def _read(self, owner: Any) -> Any:
        return getattr(owner.group.options, self._name)

    def _write(self, owner: Any, value: Any) -> None:
        owner.group.configure(**{self._name: value})
