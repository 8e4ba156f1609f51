"""Folding a peft model's adapters into its weights, a layer at a time, by peft's own code."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from shardparam.hf.export.deferred import Deferred, Step
from shardparam.torch.copies import Copier
from shardparam.torch.internals import registries


def _adapted_layers(module: Any) -> Iterator[Any]:
    """The outermost of peft's layers."""
    if isinstance(module, getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", ())):
        yield module
    else:
        for child in module.children():
            yield from _adapted_layers(child)


def _with_tensors(layer: Any, tensors: dict[int, Any]) -> Any:
    """A copy of a layer, with other tensors in the place of those that have these ids."""
    return Copier(lambda v: tensors.get(id(v), v) if isinstance(v, torch.Tensor) else NotImplemented)(layer)


def _fold(layer: Any) -> None:
    """Gives the layer inside a wrapper the deferred weights that it would have after merging."""
    before, inputs = _with_tensors(layer, {}), [*layer.parameters(), *layer.buffers()]
    inputs = [tensor for tensor in inputs if isinstance(tensor, Deferred)]

    def merged(*values: Any) -> list[Any]:
        own = {id(old): torch.nn.Parameter(new.clone(), requires_grad=False) for old, new in zip(inputs, values)}
        whole = _with_tensors(before, own)
        if hasattr(whole, "unload_and_optionally_merge_module"):
            whole.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            whole.merge()
        return [whole.get_base_layer().get_parameter(name).detach() for name in names]

    base, step = layer.get_base_layer(), Step(merged, *inputs)
    names = [name for name, _ in base.named_parameters()]
    for place, name in enumerate(names):
        path, _, attribute = name.rpartition(".")
        weights = registries(base.get_submodule(path))[0]
        weights[attribute] = Deferred.of(step, weights[attribute], place).as_weight()


def folded(twin: Any) -> Any:
    """The base model of a peft model whose tensors are deferred. That one is taken apart."""
    layers, peft = list(_adapted_layers(twin)), sys.modules.get("peft")
    is_wrapped = peft is not None and isinstance(twin, peft.PeftModel)
    if not (layers or is_wrapped):
        return twin
    if not (layers and is_wrapped):
        raise ValueError(
            "merge_lora needs a model from peft.get_peft_model or PeftModel.from_pretrained whose adapter changes "
            "weights, as LoRA does and prompt tuning does not; leave it out to save the adapter"
        )
    for layer in layers:
        _fold(layer)
        for merged in layer.modules():
            vars(merged)["merge"] = _do_nothing
    config = twin.get_base_model().config
    was_tied = getattr(config, "tie_word_embeddings", None)
    base = twin.merge_and_unload()  # which also says in the configuration if the head is no longer tied
    if was_tied and getattr(config, "is_encoder_decoder", False):
        config.tie_word_embeddings = True  # it may scale the outputs too, and weights that differ are untied anyway
    return base


def _do_nothing(*_: Any, **__: Any) -> None:
    """In place of the `merge` of a layer that has been folded."""
