"""Carrying out a plan: giving a module's layers and blocks the forwards that use their slices."""

from typing import Any

from shardparam.base.text import table
from shardparam.torch.tensor_parallel.axis import Axis, Forward
from shardparam.torch.tensor_parallel.block import Block
from shardparam.torch.tensor_parallel.custom_functions import watch_custom_functions
from shardparam.torch.tensor_parallel.layers import Column, Row, SplitDropout, SplitLayer, Table, is_plain_dropout
from shardparam.torch.tensor_parallel.plan import Plan
from shardparam.torch.tensor_parallel.recognition import can_run
from shardparam.torch.tensor_parallel.styles import Style
from shardparam.torch.tensor_parallel.verdict import PLANNED, Verdict

_FORWARDS = {Style.COLUMN: Column, Style.ROW: Row, Style.VOCABULARY: Table}


def _parents(root: Any) -> dict[Any, set[Any]]:
    """For each module, all those that it lies inside."""
    parents: dict[Any, set[Any]] = {module: set() for module in root.modules()}
    for outer in parents:
        for inner in outer.modules():
            if inner is not outer:
                parents[inner].add(outer)
    return parents


def _as_planned(block: Any, plan: Plan) -> Verdict:
    partial = {id(weight) for module in plan.partial for weight in module.parameters()} - plan.dims.keys()
    names = tuple(name for name, weight in block.named_parameters(remove_duplicate=False) if id(weight) in partial)
    return Verdict(PLANNED, "it calls collectives along the axis", names)


class SplitModule:
    """A module whose layers are split along a tensor-parallel axis."""

    def __init__(self, root: Any, plan: Plan, axis: Axis) -> None:
        names, parents = {module: name for name, module in root.named_modules()}, _parents(root)
        layers: dict[Any, SplitLayer] = {
            module: _FORWARDS[cut.style](module, axis, names[module], cut) for module, cut in plan.cuts.items()
        }
        self._axis, self._blocks = axis, {}
        for module, members in plan.blocks().items():
            is_written = all(member in plan.written and plan.cuts[member].is_paired for member in members)
            as_planned = _as_planned(module, plan) if is_written else None
            name, its_layers = names[module] or type(module).__name__, [layers[member] for member in members]
            self._blocks[module] = Block(module, axis, name, its_layers, parents[module], as_planned)
        for module in set().union(*(parents[layer] for layer in layers)) - self._blocks.keys():
            if can_run(module):
                Forward(module, axis)
        self._prepare_loras(plan)
        watch_custom_functions()

    def _prepare_loras(self, plan: Plan) -> None:
        """LoRA drops out a column's input, which all ranks need alike, and a row's, of which each needs a piece."""
        for lora, cut in plan.loras:
            for dropout in filter(is_plain_dropout, lora.dropouts):
                if cut.style is Style.COLUMN:
                    dropout.register_forward_pre_hook(self._join_generators)
                elif lora.is_plain and all(matrix in plan.cuts for matrix in lora.a):
                    SplitDropout.of(dropout, self._axis).row_length = cut.length

    def _join_generators(self, *_: Any) -> None:
        self._axis.join_generators()

    def describe(self) -> str:
        """A table of how each block ran at its last call."""
        rows = [[block.name, block.describe()] for block in self._blocks.values()]
        return table([["block", f"form along {self._axis.name!r}"], *rows], right=0) if rows else ""
