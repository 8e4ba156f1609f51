"""`Partition`: which stage runs each unit, and which stages hold each tensor."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from shardparam.base.errors import WrongTypeError
from shardparam.slices.stored_names import without_wrappers
from shardparam.torch.internals import registries

_SMALL_SHARE = 0.02


def _bytes_of(modules: Iterable[Any]) -> int:
    weights = {id(weight): weight for module in modules for weight in module.parameters()}
    return sum(weight.numel() * weight.element_size() for weight in weights.values())


def without_small_lists(root: Any, units: list[Any]) -> list[Any]:
    """A list that has few of the units' weights may be called at any time, so it is better left to every stage."""
    lists = {module: name.rstrip("0123456789.") for name, module in root.named_modules()}
    sizes = Counter[str]()
    for unit in units:
        sizes[lists[unit]] += _bytes_of([unit])
    return [unit for unit in units if sizes[lists[unit]] > _SMALL_SHARE * sizes.total()]


def balanced_starts(sizes: list[int], stages: int) -> list[int]:
    """The index at which each stage begins, so that the sum of the squares of the stages' sizes is least."""
    edges = np.array([0, *itertools.accumulate(sizes)], float)
    costs = np.subtract.outer(edges, edges).T ** 2  # by a stage's first unit, and the one after its last
    costs[np.tril_indices(len(edges))] = np.inf
    least, choices = costs[0], []
    for _ in range(stages - 1):
        totals = least[:, None] + costs
        choices.append(totals.argmin(0))
        least = totals.min(0)
    starts = [len(sizes)]
    for choice in reversed(choices):
        starts.append(int(choice[starts[-1]]))
    return [0, *starts[:0:-1]]


class Partition:
    """Deals a module's units to the stages in order, with its vocabulary's embeddings and its heads.

    Attributes:
        stages: by each module that only one stage runs, that stage.
    """

    def __init__(self, root: Any, units: list[Any], count: int, first_units: Any) -> None:
        self._root, self._count = root, count
        self.names = {module: without_wrappers(name) for name, module in root.named_modules()}
        inner = {module for unit in units for module in list(unit.modules())[1:]}
        places = Counter(module for _, module in root.named_modules(remove_duplicate=False))
        repeated = {unit for unit in units if places[unit] > 1 and not _bytes_of([unit])}  # such as one `nn.ReLU`
        chosen = set(units) - inner - repeated
        self._units = [module for module in self.names if module in chosen]
        if len(self._units) < count:
            raise ValueError(
                f"{count} stages need as many units, but this {type(root).__name__} has {len(self._units)}; use fewer "
                "stages, or name smaller modules as units="
            )
        self._outside = [module for module in self.names if module not in inner and module not in chosen]
        embeddings, heads = self._vocabulary()
        first_of = {embedding: self._first_unit_near(embedding) for embedding in embeddings}
        if first_units is None:
            extras: dict[Any, list[Any]] = {unit: [unit] for unit in self._units}
            for embedding, unit in first_of.items():
                extras[unit].append(embedding)
            extras[self._units[-1]] += heads
            starts = balanced_starts([_bytes_of(modules) for modules in extras.values()], count)
        else:
            starts = self._named_starts(first_units)
        self.stages = {unit: sum(start <= k for start in starts) - 1 for k, unit in enumerate(self._units)}
        self.stages |= {embedding: self.stages[unit] for embedding, unit in first_of.items()}
        self.stages |= dict.fromkeys(heads, count - 1)
        # Without a head, the forward may well multiply by the embedding's weight itself.
        self._also_on_last = [] if heads else embeddings

    def _vocabulary(self) -> tuple[list[Any], list[Any]]:
        """Outside the units: the longest embeddings, and the other layers that have a row for each of their tokens."""
        tables = [module for module in self._outside if isinstance(module, torch.nn.Embedding)]
        tokens = max((table.num_embeddings for table in tables), default=None)
        order = {module: k for k, module in enumerate(self.names)}
        shared = {id(table.weight) for table in tables if table.num_embeddings == tokens}
        heads = [
            module
            for module in self._outside
            if isinstance(module, torch.nn.Linear)
            and module.out_features == tokens
            and (id(module.weight) in shared or order[module] > order[self._units[-1]])
        ]
        return [table for table in tables if table.num_embeddings == tokens], heads

    def _first_unit_near(self, module: Any) -> Any:
        """The first in the smallest module around this one that has any, such as a decoder."""
        path = self.names[module]
        while path:
            path = path.rpartition(".")[0]
            if found := [unit for unit in self._units if self.names[unit].startswith(f"{path}.")]:
                return found[0]
        return self._units[0]

    def _named_starts(self, names: Any) -> list[int]:
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise WrongTypeError(f"stages takes a list of the names of the units at which stages begin, not {names!r}")
        known = [self.names[unit] for unit in self._units]
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"stages names {unknown[0]!r}, which is no unit; they are {known[0]!r} to {known[-1]!r}")
        starts = [known.index(name) for name in names]
        starts = starts if starts[:1] == [0] else [0, *starts]
        if len(starts) != self._count or starts != sorted(set(starts)):
            raise ValueError(
                f"stages must name {self._count - 1} units after the first, in the module's order, for "
                f"{self._count} stages; it names {list(names)}"
            )
        return starts

    def holders(self) -> dict[int, tuple[int, ...]]:
        """By the `id` of each weight and buffer, the stages that hold it. Those outside the units lie on all."""
        found: dict[int, set[int]] = defaultdict(set)
        normalized_on: dict[Any, set[int]] = {}

        def visit(module: Any, stages: set[int]) -> None:
            stages = {self.stages[module]} if module in self.stages else stages
            weights, buffers, children = registries(module)
            if getattr(module, "track_running_stats", False) and normalized_on.setdefault(module, stages) != stages:
                raise ValueError(f"{self.names[module]!r} keeps batch statistics, but several stages would run it")
            for tensor in (*weights.values(), *buffers.values()):
                found[id(tensor)] |= stages
            for child in filter(lambda child: child is not None, children.values()):
                visit(child, stages)

        visit(self._root, set(range(self._count)))
        for embedding in self._also_on_last:
            found[id(embedding.weight)].add(self._count - 1)
        return {key: tuple(sorted(stages)) for key, stages in found.items()}

    def rows(self) -> list[list[str]]:
        """For a summary: each stage, and its first and last unit."""
        by_stage = itertools.groupby(self._units, self.stages.__getitem__)
        names = [(stage, [self.names[unit] for unit in units]) for stage, units in by_stage]
        return [[str(stage), its[0] if len(its) == 1 else f"{its[0]} to {its[-1]}"] for stage, its in names]
