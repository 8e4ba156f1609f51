"""`Plan`: which layers of a module are split and how, and which modules hold columns together with their rows."""

import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shardparam.base.errors import WrongTypeError
from shardparam.hf import parallelism as hf
from shardparam.slices.stored_names import without_wrappers
from shardparam.torch.tensor_parallel.derivation import derive
from shardparam.torch.tensor_parallel.recognition import Matrix, can_run, is_table, matrix_of
from shardparam.torch.tensor_parallel.styles import Cut, Style

_OUR_STYLES = ("column", "row", "vocabulary", "partial")
_PARTIAL = ("partial", "replicated_with_grad_allreduce")
_PAIRED = ("column", "row", "colwise", "rowwise")


def _linear_style(style: str) -> Style | None:
    """What a style of ours or of transformers' means for a Linear. The others leave it whole."""
    if style in ("column", "vocabulary") or "colwise" in style:
        return Style.COLUMN
    return Style.ROW if style == "row" or "rowwise" in style else None


def _linears(module: Any) -> Iterator[tuple[Any, Matrix]]:
    """The outermost modules that act as a Linear. A LoRA layer counts as one."""
    lora = hf.lora_parts(module)
    if matrix := matrix_of(lora.base if lora else module):
        yield module, matrix
    elif not lora:
        for child in module.children():
            yield from _linears(child)


def _table_cut(table: Any) -> Cut:
    tokens, width = table.weight.shape
    return Cut(Style.VOCABULARY, Matrix(width, tokens, 0))


class Plan:
    """The user's plan as it is. Without one, the model's own plan, and a derived one for the layers that it omits."""

    def __init__(self, root: Any, given: Any, ranks: int) -> None:
        is_dict = isinstance(given, Mapping) and all(type(text) is str for text in (*given, *given.values()))
        if given is not None and not is_dict:
            raise WrongTypeError(
                f'plan is a dict such as {{"*.up_proj": "column", "*.down_proj": "row"}}, not {given!r}'
            )
        self.cuts: dict[Any, Cut] = {}  # by layer
        self.dims: dict[int, int] = {}  # by a split weight's `id`
        self.written: set[Any] = set()  # the layers that a plan names, and those inside the LoRA layers that it names
        self.partial: list[Any] = []  # the modules that it calls so
        self.loras: list[tuple[hf.Lora, Cut]] = []
        self._root, self._ranks, self._linears = root, ranks, dict(_linears(root))
        named = self._read(hf.own_plan(root) if given is None else given, is_given=given is not None)
        if given is not None and not named:
            raise ValueError("the plan splits nothing")
        cuts = named if given is not None else self._completed(named)
        for module, cut in sorted(cuts.items(), key=lambda item: item[1].style is not Style.VOCABULARY):
            for layer, its_cut in self._layers_of(module, cut):
                self._add(layer, its_cut)
                if module in named:
                    self.written.add(layer)
        if not cuts:
            raise ValueError(f"this {type(root).__name__} has no Linear and no embedding for tensor_parallel to split")

    def _read(self, plan: Mapping[str, str], is_given: bool) -> dict[Any, Cut]:
        """A model's own plan also covers layers that its config leaves out, so only the user's is checked."""
        # A wrapper such as activation checkpointing is in no `state_dict`'s names, and in no plan's.
        modules = {without_wrappers(name): m for name, m in self._root.named_modules(remove_duplicate=False)}
        cuts: dict[Any, Cut] = {}
        for pattern, style in plan.items():
            names = [name for name in modules if fnmatch.fnmatchcase(name, pattern)]
            if is_given:
                self._check_entry(pattern, style, {name: modules[name] for name in names})
            for name in names:
                cut = self._cut_for(modules[name], style)
                if cut and cuts.setdefault(modules[name], cut).style is not cut.style and is_given:
                    raise ValueError(f"the plan gives {name!r} two styles")
                if style in _PARTIAL:
                    self.partial.append(modules[name])
        return cuts

    def _check_entry(self, pattern: str, style: str, matched: dict[str, Any]) -> None:
        weights = (without_wrappers(name) for name, _ in self._root.named_parameters())
        is_ours = style in _OUR_STYLES
        if not matched and (is_ours or not any(fnmatch.fnmatchcase(name, pattern) for name in weights)):
            raise ValueError(f"the plan's pattern {pattern!r} matches no module's name")
        if not (is_ours or style in _PAIRED + _PARTIAL or hf.is_style(style)):
            raise ValueError(
                f"{next(iter(matched), pattern)!r} has the style {style!r} in the plan; use "
                '"column", "row", "vocabulary", "partial" or a style of transformers'
            )
        for name, module in matched.items():
            if is_ours and style != "partial" and not self._cut_for(module, style):
                raise ValueError(
                    f"cannot split {name!r} by {style}: it is a {type(module).__name__}, and only what computes as a "
                    "plain nn.Linear or nn.Embedding can be split"
                )

    def _cut_for(self, module: Any, style: str) -> Cut | None:
        linear_style = _linear_style(style)
        if linear_style and is_table(module):
            return _table_cut(module)
        matrix = self._linears.get(module) or matrix_of(module)
        return Cut(linear_style, matrix, is_paired=style in _PAIRED) if linear_style and matrix else None

    def _completed(self, named: dict[Any, Cut]) -> dict[Any, Cut]:
        """Adds the longest embeddings, the heads of that length, and every other Linear."""
        embeddings = [module for module in self._root.modules() if isinstance(module, torch.nn.Embedding)]
        tokens = max((module.num_embeddings for module in embeddings), default=0)
        heads = {id(module.weight) for module in self._linears}
        wanted = [module for module in embeddings if module.num_embeddings == tokens or id(module.weight) in heads]
        cuts = {module: _table_cut(module) for module in wanted if is_table(module)} | named
        whole = {id(module.weight) for module in embeddings if module not in cuts}
        rest = {m: matrix for m, matrix in self._linears.items() if m not in cuts and id(m.weight) not in whole}
        tables, children = {id(module.weight) for module in wanted}, set(self._root.children())
        for module, matrix in rest.items():  # deeper down, a width that equals the vocabulary's may be an accident
            if id(module.weight) in tables or (module in children and matrix.outputs == tokens):
                cuts[module] = Cut(Style.COLUMN, matrix)
        return cuts | derive(self._root, {module: matrix for module, matrix in rest.items() if module not in cuts})

    def _layers_of(self, module: Any, cut: Cut) -> Iterator[tuple[Any, Cut]]:
        """The module itself, or in a LoRA layer, its base and the adapters' matrices on the split side."""
        if cut.length < self._ranks:
            return  # some rank would have nothing
        lora = hf.lora_parts(module)
        if lora is None:
            yield module, cut
            return
        self.loras.append((lora, cut))
        for layer in [lora.base, *(lora.b if cut.style is Style.COLUMN else lora.a)]:
            if matrix := matrix_of(layer):
                yield layer, cut._replace(matrix=matrix)

    def _add(self, layer: Any, cut: Cut) -> None:
        """A tied weight is split as its first layer says, and its other layers take the style that fits."""
        if self.dims.get(id(layer.weight), cut.dim) != cut.dim:
            cut = Cut(Style.ROW if cut.style is Style.COLUMN else Style.COLUMN, cut.matrix)
        self.cuts[layer] = cut
        self.dims |= {id(weight): dim for weight, dim in cut.split_weights(layer)}

    def _has_columns_and_rows(self, layers: list[Any]) -> bool:
        return {self.cuts[layer].style for layer in layers} >= {Style.COLUMN, Style.ROW}

    def blocks(self) -> dict[Any, list[Any]]:
        """The smallest modules that run both columns and rows, each with those of its layers that no other has."""
        found: dict[Any, list[Any]] = {}
        seen = set()

        def visit(module: Any) -> list[Any]:
            if module in seen:
                return []
            seen.add(module)
            if module in self.cuts:
                return [module] if self.cuts[module].is_paired else []
            layers = [layer for child in module.children() for layer in visit(child)]
            unpaired = [child for child in module.children() if child in self.written and child not in layers]
            if can_run(module) and self._has_columns_and_rows(layers):
                found[module] = layers
                return []
            if can_run(module) and not layers and self._has_columns_and_rows(unpaired):
                found[module] = [layer for layer in unpaired if self.cuts[layer].style is not Style.VOCABULARY]
            return layers

        visit(self._root)
        return found
