"""`Run`: one forward of a copy of a block, in which made-up values stand for the weights and the layers' outputs."""

import enum
import functools
import gc
import itertools
from typing import Any, NamedTuple

import torch

from shardparam.hf.parallelism import is_cache
from shardparam.torch.arrays import tensors_in
from shardparam.torch.collectives import listener
from shardparam.torch.copies import (
    Copier,
    restoring_generators,
    restoring_outer_values,
)
from shardparam.torch.guards import find_guard
from shardparam.torch.tensor_parallel.axis import Forward
from shardparam.torch.tensor_parallel.layers import SplitLayer, drop_out_piece, is_plain_dropout
from shardparam.torch.tensor_parallel.styles import Style
from shardparam.torch.tensor_parallel.trial.caches import CacheCut, Caches
from shardparam.torch.tensor_parallel.trial.circumstances import users_hooks
from shardparam.torch.tensor_parallel.trial.origins import SPLIT, WHOLE, Origins, Unfit


class Features(enum.Enum):
    """What the columns return."""

    ALL = enum.auto()
    POISONED = enum.auto()  # all, with NaN for the other ranks'
    OWN = enum.auto()


class Call(NamedTuple):
    """A call of a block, with the columns and rows whose form is in question."""

    block: Forward
    layers: list[SplitLayer]
    args: Any
    kwargs: Any
    cache_cuts: list[CacheCut]  # which the block's trials have found so far

    @property
    def caches(self) -> list[Any]:
        return [value for value in (*self.args, *self.kwargs.values()) if is_cache(value)]


def _output_dtype(x: Any) -> Any:
    is_cast = torch.is_autocast_enabled("cpu") and x.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if is_cast else x.dtype


class Run:
    """It reads no weight and sends nothing. Runs of one block make up the same values.

    With `Features.OWN` it raises `Unfit` if split features go anywhere but to a row or a cache. It then takes the run
    with all features, if there was one, to learn the whole shapes of what dropouts get.
    """

    def __init__(self, call: Call, features: Features, whole: Run | None = None) -> None:
        self.row_inputs: list[Any] = []  # this rank's piece of each
        self.outputs: list[Any] = []
        self.cached: list[Any] = []
        self.generator_state: Any = None  # afterwards
        self.inner_weights: set[str] = set()
        self.dropouts: dict[str, tuple[int, int] | None] = {}  # the split dim of each one's input, and its length
        self.dropout_shapes: list[Any] = []
        self._block, self._layers, self._features, self._whole = call.block, call.layers, features, whole
        self._origins, self._seeds = Origins(has_cache=bool(call.caches)), itertools.count()
        self._copier = Copier(self._replacement)
        cuts = [] if features is Features.OWN else call.cache_cuts
        self._caches = Caches(call.caches, cuts, torch.nan if features is Features.POISONED else 1.0)
        self._named_weights: dict[str, Any] = {}
        self._stand_ins: list[Any] = []
        self._outer_labels: set[str] = set()  # of what all ranks must have alike, with its whole gradient
        self._prepare_modules()
        self._forward(call.args, call.kwargs)

    def _forward(self, args: Any, kwargs: Any) -> None:
        forward, args, kwargs = self._copier((self._block.original, args, kwargs))
        with restoring_generators(), restoring_outer_values(self._block.module):
            with self._origins, self._caches:
                output = forward(*args, **kwargs)
            self.generator_state = torch.get_rng_state()
            self.outputs, self.cached = list(tensors_in(output)), self._caches.used_tensors()
            if self._features is Features.OWN:
                self._check_what_leaves()

    def _check_what_leaves(self) -> None:
        if SPLIT in self._origins.of(self.outputs):
            raise Unfit("it returns split features")
        ignored = self._stand_ins + self.cached
        if SPLIT in self._origins.of_survivors(ignored):
            gc.collect(1)  # they may be garbage
        leaving = self._origins.of_survivors(ignored) | self._origins.of(self.outputs)
        if SPLIT in leaving:
            raise Unfit("it keeps split features")
        if both := self.inner_weights & (self._outer_labels | leaving):
            raise Unfit(f"{min(both)!r} acts on both split and whole features")
        if written := [name for name in self.inner_weights if self._origins.is_written(self._named_weights[name])]:
            raise Unfit(f"it writes to {min(written)!r}, of which the fast form would use a copy")

    # The copy

    def _made_up(self, shape: Any, dtype: Any) -> Any:
        generator = torch.Generator().manual_seed(next(self._seeds))
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)

    def _replacement(self, value: Any) -> Any:
        if isinstance(value, SplitLayer):
            return functools.partial(self._layer, value)
        if isinstance(value, Forward):
            return functools.partial(self._inner_forward, value)
        if is_cache(value):
            return self._caches.copies.get(id(value), NotImplemented)
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        guard = find_guard(value)
        if guard and "split" in guard.reasons:
            made = torch.ones((), dtype=value.dtype).expand(value.shape)
        elif isinstance(value, torch.nn.Parameter) and value.is_floating_point():
            made = self._made_up(value.shape, value.dtype).abs_()
        else:
            made = value.detach().clone()
        if value.requires_grad or isinstance(value, torch.nn.Parameter):
            self._origins.label(made, [WHOLE])
            self._stand_ins.append(made)
        return made

    def _prepare_modules(self) -> None:
        for name, module in self._block.module.named_modules():
            twin = self._copier(module)
            if not isinstance(module.forward, SplitLayer):
                self._name_weights(name, twin)
            if is_plain_dropout(module) and module.training and module.p > 0:
                vars(twin)["forward"] = functools.partial(self._dropout, name, module.p)
            if module is not self._block.module and self._features is Features.OWN:
                sees_inputs, sees_outputs = users_hooks(module)
                if sees_inputs:
                    twin.register_forward_pre_hook(functools.partial(self._hook, name), with_kwargs=True)
                if sees_outputs:
                    twin.register_forward_hook(functools.partial(self._hook, name), with_kwargs=True)

    def _name_weights(self, path: str, twin: Any) -> None:
        """Only a weight that is reached as an attribute gets its name, since only there can its gradient be summed."""
        for attribute, weight in twin.named_parameters(recurse=False, remove_duplicate=False):
            vars(twin)[attribute] = named = weight.clone()
            name = f"{path}.{attribute}".lstrip(".")
            self._origins.label(named, [name])
            self._named_weights[name] = named
            self._stand_ins.append(named)

    # What runs in it

    def _inner_forward(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """The collectives of an inner block are no sign of how this one must run."""
        is_block = any(getattr(module.forward, "block", None) is forward for module in forward.module.modules())
        token = listener.set(None if is_block else listener.get())
        try:
            return self._copier(forward.original)(*args, **kwargs)
        finally:
            listener.reset(token)

    def _hook(self, name: str, _: Any, *seen: Any) -> None:
        """Stands for the program's hooks, which may do anything with what they see, and replace the last of it."""
        if SPLIT in self._origins.of(seen):
            raise Unfit(f"a hook on {name!r} would see split features")
        self._outer_labels |= self._origins.of(seen)
        self._origins.label(seen[2:] or seen, [WHOLE])

    def _layer(self, layer: SplitLayer, /, *args: Any, **kwargs: Any) -> Any:
        x, matrix, style = (*args, *kwargs.values())[0], layer.cut.matrix, layer.cut.style
        if style is Style.ROW and layer in self._layers:
            self._take_row_input(layer, x)
        else:
            self._take_whole_input(layer, x)
        if style is Style.VOCABULARY:
            output = self._made_up((*x.shape, matrix.inputs), layer.module.weight.dtype)
        else:
            output = self._made_up((*x.shape[:-1], matrix.outputs), _output_dtype(x))
        if style is not Style.COLUMN or layer not in self._layers:
            self._origins.label(output, [WHOLE])
        elif self._features is Features.POISONED:
            output[..., : layer.side.start] = output[..., layer.side.stop :] = torch.nan
        elif self._features is Features.OWN:
            output = output[..., layer.side].clone(memory_format=torch.contiguous_format)
            self._origins.label(output, [SPLIT])
        return output

    def _take_whole_input(self, layer: SplitLayer, x: Any) -> None:
        labels = self._origins.of(x)
        if SPLIT in labels:
            raise Unfit(f"{layer.name!r} needs all features")
        self._outer_labels |= labels

    def _take_row_input(self, layer: SplitLayer, x: Any) -> None:
        if x.shape[-1] == layer.cut.length:
            self._take_whole_input(layer, x)
            x = x[..., layer.side]
        elif self._features is not Features.OWN or x.shape[-1] != layer.side.stop - layer.side.start:
            raise Unfit(f"{layer.name!r} does not get the features that it has the weights for")
        elif WHOLE in self._origins.of(x):
            raise Unfit("a whole tensor that may need a gradient acts on split features")
        else:
            self.inner_weights |= self._origins.of(x) - {SPLIT}
        self.row_inputs.append(x.clone())
        self._stand_ins.append(self.row_inputs[-1])

    def _dropout(self, name: str, p: float, input: Any) -> Any:
        whole = self._whole.dropout_shapes[len(self.dropout_shapes)] if self._whole else input.shape
        self.dropout_shapes.append(input.shape)
        dims = [dim for dim in range(-len(whole), 0) if whole[dim] != input.shape[dim]]
        cut = (dims[0], whole[dims[0]]) if dims else None
        if self.dropouts.setdefault(name, cut) != cut:
            raise Unfit(f"{name!r} drops out both split and whole features")
        if cut is None:
            return torch.nn.functional.dropout(input, p)
        return drop_out_piece(input, p, *cut, self._block.axis.side(cut[1]))
