"""`ShardedGroups`: our parameter groups for those of a `torch.optim` optimizer, and their state in PyTorch's format."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.dtypes import as_array, widened
from shardparam.base.errors import CheckpointError
from shardparam.optim.base_optimizer import BaseOptimizer
from shardparam.optim.param_group import ParamGroup
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.stored_state import StoredState
from shardparam.torch.guards import gradient_of
from shardparam.torch.optim.group_rules import GroupRule, options_of, rule_for, switches
from shardparam.torch.optim.trials import Slot

States = dict[Any, dict[str, Any]]  # by weight, as `optimizer.state`


def parameter_of(weight: Any) -> Parameter:
    """The member that `from_torch` has made for a weight."""
    if not (gradient := gradient_of(weight)):
        raise ValueError(
            f"the optimizer has a tensor of shape {tuple(weight.shape)} that is no weight of a module which has been "
            "through sp.from_torch; call that first, and make any other trained tensor a parameter of the module"
        )
    return gradient.slice.link.member(gradient.slice)


class _Group(NamedTuple):
    """Ours for one of PyTorch's."""

    weights: list[int]  # their ids
    switches: frozenset[str]
    rule: GroupRule
    ours: ParamGroup

    def slots(self, p: Parameter) -> list[Slot]:
        return self.rule.slots(p.shape, widened(p.dtype))

    def members(self) -> Iterator[tuple[Any, Parameter, dict[str, Parameter]]]:
        """Each float weight, with its parameter and our state for it."""
        state = self.ours.state
        return ((p.gradient.tensor, p, state.of(i)) for i, p in enumerate(state.parameters))  # type: ignore[attr-defined]


def _export(slots: list[Slot], clones: dict[str, Parameter]) -> dict[str, Any]:
    """Collective over the world: one weight's state, whole. It is empty before the weight's first step."""
    count = clones["step"].slice.array
    if count is None or not count.item():
        return {}
    arrays = (count.astype(s.stored_dtype) if s.is_count else clones[s.name].gather().reshape(s.shape) for s in slots)
    return {slot.key: slot.holding(array) for slot, array in zip(slots, arrays)}


def _checked(p: Parameter, slots: list[Slot], state: dict[str, Any]) -> dict[str, np.ndarray]:
    """A weight's state from PyTorch, by our names."""
    arrays = {key: as_array(value, f"the state of {p.name!r}") for key, value in state.items() if value is not None}
    steps = int(arrays["step"].item()) if "step" in arrays else int(bool(arrays))
    found = {"step": np.array(steps)}
    if not steps:
        return found
    for slot in slots:
        if slot.key not in arrays or arrays[slot.key].shape != slot.shape:
            given = f"one of shape {arrays[slot.key].shape}" if slot.key in arrays else f"only {sorted(arrays)}"
            raise ValueError(
                f"the optimizer needs {slot.key!r} of shape {slot.shape} for {p.name!r}, but its state has {given}; "
                "load the state of the same class, with the same options and order of weights"
            )
        if not slot.is_count:
            found[slot.name] = arrays[slot.key]
    return found


def _import(clones: dict[str, Parameter], arrays: dict[str, np.ndarray]) -> None:
    """What the arrays lack starts from zero. A 16-bit weight's master stays."""
    for name, clone in clones.items():
        if name in arrays and (arrays["step"] or clone.is_init):
            clone.set_parameter_data(arrays[name].astype(clone.dtype, copy=False).reshape(clone.shape))
            clone.slice.materialize()
        elif name != "master" and clone.is_init:
            clone.slice.write(np.zeros(clone.slice_shape, clone.dtype))


class _Stepper(BaseOptimizer):
    """Steps the groups. Ranks know it by the name of PyTorch's class."""


class ShardedGroups:
    """Follows an optimizer's `param_groups`. Methods that take them up are collective over the world."""

    def __init__(self, optimizer: Any, whole: bool | None) -> None:
        self._optimizer, self._cls, self._whole = optimizer, type(optimizer), whole
        self._groups: dict[int, _Group] = {}  # by their numbers there; an empty one has none
        self.load([options_of(group) for group in optimizer.param_groups], optimizer.state)

    def follow(self) -> BaseOptimizer:
        """Takes up the groups' present settings, and returns what steps them."""
        settings = [options_of(group) for group in self._optimizer.param_groups]
        groups = self._groups_for(settings)
        for number, group in groups.items():
            if (old := self._groups.get(number)) and old.ours is not group.ours:
                self._carry_over(old, group)
        self._use(groups)
        for number, (_, _, rule, ours) in groups.items():
            ours.configure(**rule.follow(settings[number]))
            rate = settings[number].get("lr")
            ours.rate.assign(1.0 if rate is None else float(rate))
        return self.stepper

    def _groups_for(self, settings: list[dict[str, Any]]) -> dict[int, _Group]:
        """Ours as they are wherever their state fits these settings, and else new ones. Nothing changes."""
        found = {}
        for number, (theirs, options) in enumerate(zip(self._optimizer.param_groups, settings, strict=True)):
            weights, old = list(map(id, theirs["params"])), self._groups.get(number)
            if old and (old.weights, old.switches) == (weights, switches(options)):
                found[number] = old
            elif weights:
                rule = rule_for(self._optimizer, self._cls, number, options, self._whole)
                is_as_good = old and old.weights == weights and _can_stay(old, rule)
                found[number] = (
                    old._replace(switches=switches(options)) if old and is_as_good else self._new(theirs, options, rule)
                )
        return found

    @staticmethod
    def _new(theirs: dict[str, Any], options: dict[str, Any], rule: GroupRule) -> _Group:
        ours = ParamGroup(rule, 1.0)
        ours.configure(**rule.follow(options))
        params = ParameterTuple.of_several_models(map(parameter_of, theirs["params"]))
        with params.members.world.operation:
            ours.start(params)
        return _Group(list(map(id, theirs["params"])), switches(options), rule, ours)

    @staticmethod
    def _carry_over(old: _Group, new: _Group) -> None:
        """One weight at a time, as when a scheduler gives SGD momentum."""
        targets = {p: clones for _, p, clones in new.members()}
        for _, p, clones in old.members():
            if p in targets and (state := _export(old.slots(p), clones)):
                slots = [slot for slot in new.slots(p) if slot.key in state or slot.is_count]
                _import(targets[p], _checked(p, slots, {"step": clones["step"].data} | state))

    def _use(self, groups: dict[int, _Group]) -> None:
        if not groups:
            raise ValueError("the optimizer has no weights")
        is_same_weights = [g.weights for g in groups.values()] == [g.weights for g in self._groups.values()]
        ours, self._groups = [group.ours for group in groups.values()], groups
        if is_same_weights:
            self.stepper.regroup(ours)
        else:
            members = (p for group in ours for p in group.members.parameters)
            stepper = type(self._cls.__name__, (_Stepper,), {})
            self.stepper: BaseOptimizer = stepper(ParameterTuple.of_several_models(members), ours)

    # PyTorch's format

    def export(self) -> States:
        """Every weight's state, whole, on every rank."""
        self.follow()
        with self.stepper.params.members.world.operation:
            groups = self._groups.values()
            found = {
                weight: _export(group.slots(p), clones) for group in groups for weight, p, clones in group.members()
            }
        return {weight: state for weight, state in found.items() if state}

    def prepare_load(self, settings: list[dict[str, Any]], states: States) -> tuple[dict[int, _Group], list[Any]]:
        """Checks the states against groups with these settings. Nothing changes."""
        groups = self._groups_for(settings)
        members = ((group, *member) for group in groups.values() for member in group.members())
        return groups, [
            (clones, _checked(p, group.slots(p), states.get(weight, {}))) for group, weight, p, clones in members
        ]

    def finish_load(self, prepared: tuple[dict[int, _Group], list[Any]]) -> None:
        groups, states = prepared
        self._use(groups)
        with self.stepper.params.members.world.operation:
            for clones, arrays in states:
                _import(clones, arrays)

    def load(self, settings: list[dict[str, Any]], states: States) -> None:
        self.finish_load(self.prepare_load(settings, states))

    # Our checkpoints

    def stored_state(self) -> list[StoredState]:
        """The groups' state, and their settings."""
        states = self.follow().stored_state()
        groups = self._optimizer.param_groups
        settings = [
            {key: value for key, value in group.items() if key not in ("params", "param_names")} for group in groups
        ]
        return [states[0]._replace(settings=settings, for_settings=self._stored_state_for), *states[1:]]

    def _stored_state_for(self, saved: Any) -> list[StoredState]:
        """What a load fills, if the checkpoint has these settings. They are taken up only once it has."""
        theirs = self._optimizer.param_groups
        if len(saved) != len(theirs):
            raise CheckpointError(
                f"the checkpoint's optimizer has {len(saved)} parameter groups, and this one has {len(theirs)}; make "
                "the same groups, or load without the optimizer"
            )
        groups = self._groups_for([options_of(group | settings) for group, settings in zip(theirs, saved)])
        *states, last = (group.ours.stored_state() for group in groups.values())

        def after_load(missing: Any) -> None:
            last.after_load(missing)
            self._use(groups)
            for group, settings in zip(theirs, saved):
                group.update(copy.deepcopy(settings))

        return [*states, last._replace(after_load=after_load)]


def _can_stay(old: _Group, rule: GroupRule) -> bool:
    """Whether a group's rule and state are right for options that call for this rule."""
    if (type(old.rule), old.rule.whole) != (type(rule), rule.whole):
        return False
    kinds = {(p.shape, widened(p.dtype)) for p in old.ours.state.parameters}
    needs_no_more = all(set(rule.slots(*kind)) <= set(old.rule.slots(*kind)) for kind in kinds)
    return needs_no_more and (rule.name == "sgd" or all(rule.slots(*kind) == old.rule.slots(*kind) for kind in kinds))
