"""Deriving a plan from the Linears' shapes and their order. A poor guess costs speed, and changes no result."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from shardparam.torch.tensor_parallel.recognition import Matrix, can_run
from shardparam.torch.tensor_parallel.styles import Cut, Style

Linears = dict[Any, Matrix]  # in the order in which they were registered


def _feeds(column: Matrix, row: Matrix) -> bool:
    """Whether a row leads back to the column's width, from its outputs or from one part of a fused projection's."""
    return row.outputs == column.inputs and column.outputs >= row.inputs


def _around(first: Any, linears: Linears) -> tuple[list[Any], list[Any]]:
    """The columns and rows of the attention or MLP of which this Linear is the widest column, if there is one."""
    modules, matrix = list(linears), linears[first]
    later = modules[modules.index(first) + 1 :]
    fed = [module for module in later if _feeds(matrix, linears[module])]
    widest = max((linears[module].inputs for module in fed), default=0)
    rows = [module for module in fed if linears[module].inputs == widest]
    if widest == matrix.inputs:  # all but the last of this shape are a query, a key or a value
        rows = rows[-1:]
    if not rows:
        return [], []
    before = modules[: modules.index(rows[0])]
    columns = [module for module in before if linears[module].inputs == matrix.inputs]
    return columns + [m for m in later if linears[m] == matrix and m not in columns + rows], rows


def _groups(parent: Any, linears: Linears) -> Iterator[tuple[list[Any], list[Any]]]:
    """Columns with their rows, among the Linears that are a module's children or grandchildren."""
    waiting, is_chain = dict(linears), isinstance(parent, torch.nn.Sequential) or len(linears) == 2
    if len(linears) == 3 and len(set(linears.values())) == 1 and not is_chain:
        return  # a query, a key and a value, whose row lies elsewhere
    for first, second in itertools.pairwise(linears):
        if first not in waiting:
            continue
        if is_chain and second in waiting and linears[first].outputs == linears[second].inputs:
            columns, rows = [first], [second]
        else:
            columns, rows = _around(first, waiting)
        yield columns, rows
        for module in columns + rows:
            del waiting[module]


def derive(root: Any, linears: Linears) -> dict[Any, Cut]:
    """Splits each of these Linears. One that has no partner is split along its longer side."""
    cuts: dict[Any, Cut] = {}

    def visit(parent: Any) -> Linears:
        """Pairs what it can, and returns the children that are left."""
        near: Linears = {}
        for child in parent.children():
            near |= {child: linears[child]} if child in linears else visit(child)
        if can_run(parent):
            for columns, rows in _groups(parent, {m: its for m, its in near.items() if m not in cuts}):
                cuts.update({module: Cut(Style.COLUMN, near[module], is_paired=True) for module in columns})
                cuts.update({module: Cut(Style.ROW, near[module], is_paired=True) for module in rows})
        return {child: near[child] for child in parent.children() if child in near and child not in cuts}

    visit(root)
    for module, matrix in linears.items():
        cuts.setdefault(module, Cut(Style.COLUMN if matrix.outputs >= matrix.inputs else Style.ROW, matrix))
    return cuts
