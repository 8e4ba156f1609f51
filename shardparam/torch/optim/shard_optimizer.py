"""`shard_optimizer`: takes over a `torch.optim` optimizer, which stays the same object."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from shardparam.base.errors import WrongTypeError, check_flag
from shardparam.layout.placement import Placement
from shardparam.optim.state import refuse_copy
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.stored_state import StoredState
from shardparam.parameters.variable import Variable
from shardparam.torch.internals import leave_unscaling_to_the_scaler, mark_step_counted, never_compiled, note_step_made
from shardparam.torch.optim import trials
from shardparam.torch.optim.group_rules import options_of
from shardparam.torch.optim.sharded_groups import ShardedGroups


class _Sharded:
    """The methods that `shard_optimizer` puts ahead of an optimizer's own."""

    sharded: ShardedGroups
    param_groups: list[dict[str, Any]]
    state: Any

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, *, weight: float | None = None) -> Any:
        """Collective over the world: updates the weights by the mean of the gradients, and clears those.

        `weight` is this rank's number of samples, for unequal batches.
        """
        note_step_made(self)
        with torch.enable_grad():
            loss = closure() if closure else None
        self.sharded.follow().step(weight)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Sets each `grad` to `None`, and drops what `accumulate` has gathered. It is not collective."""
        self.sharded.stepper.zero_grad()

    def accumulate(self, *args: Any, **kwargs: Any) -> Any:
        """Collective over the world: as that of shardparam's own optimizers."""
        return self.sharded.follow().accumulate(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective over the world."""
        super().add_param_group(param_group)  # type: ignore[misc]
        try:
            self.sharded.follow()
        except Exception:
            self.param_groups.pop()
            raise

    @property
    def params(self) -> ParameterTuple:
        """What `from_torch` has returned for the weights' modules, with their buffers and frozen weights."""
        links: Any = self.sharded.stepper.params.members.links
        return (
            links[0].params if len(links) == 1 else ParameterTuple.of_several_models(v for k in links for v in k.params)
        )

    def state_dict(self) -> dict[str, Any]:
        """Collective over the world: the whole state on every rank, in PyTorch's own format."""
        self.state = self.sharded.export()
        try:
            return super().state_dict()  # type: ignore[misc]
        finally:
            self.state = defaultdict(dict)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective over the world: takes this rank's shares of a whole state, in PyTorch's own format."""

        def take_state(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            """After the program's own hooks, and before PyTorch would copy it all and cast it to the weights' dtype."""
            saved = given["param_groups"]
            if [len(group["params"]) for group in saved] == [len(group["params"]) for group in self.param_groups]:
                pairs = (
                    pair for ours, its in zip(self.param_groups, saved) for pair in zip(ours["params"], its["params"])
                )
                states = {weight: given["state"][number] for weight, number in pairs if number in given["state"]}
                self.sharded.load([options_of(ours | its) for ours, its in zip(self.param_groups, saved)], states)
            return given | {"state": {}}  # PyTorch refuses groups that do not match

        with self.register_load_state_dict_pre_hook(take_state):  # type: ignore[attr-defined]
            super().load_state_dict(state_dict)  # type: ignore[misc]

    def stored_state(self) -> list[StoredState]:
        """For `sp.save` and `sp.load`."""
        return self.sharded.stored_state()

    def state_bytes(self, placements: dict[Variable, Placement]) -> dict[Variable, int]:
        """For `summary`."""
        return self.sharded.stepper.state_bytes(placements)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse_copy()


@functools.cache
def _sharded_class(cls: type) -> type:
    step = mark_step_counted(torch.optim.Optimizer.profile_hook_step(_Sharded.step))  # which calls the step hooks
    return type(cls.__name__, (_Sharded, cls), {"step": step, "__module__": cls.__module__})


def shard_optimizer(optimizer: Any, *, whole: bool | None = None) -> Any:
    """Collective over the world: takes over a `torch.optim` optimizer in place, shards its state, and returns it.

    It then works under every split. Its `param_groups` are read at each step, so schedulers work as before.

    Args:
        optimizer: one whose weights have been through `sp.from_torch`. Any state that it has is kept.
        whole: for a class that is not PyTorch's own, false says that it treats each element by itself, which is
            faster. By default such a class gets whole tensors.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise WrongTypeError(
            f"sp.torch.shard_optimizer takes an optimizer such as torch.optim.AdamW(weights), not {optimizer!r}"
        )
    if isinstance(optimizer, _Sharded):
        return optimizer
    trials.check_class(type(optimizer))
    sharded = ShardedGroups(optimizer, None if whole is None else check_flag(whole, "whole"))
    fields = vars(optimizer)
    fields.pop("step", None)  # a scheduler's wrapper of the class's own
    leave_unscaling_to_the_scaler(optimizer)
    fields.update(sharded=sharded, state=defaultdict(dict))
    optimizer.__class__ = _sharded_class(type(optimizer))  # type: ignore[arg-type]
    return optimizer
