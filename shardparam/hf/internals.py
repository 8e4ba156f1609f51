"""What we need of transformers and peft that has no public name. `trainer` also overrides private methods."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any

from shardparam.base import versions

_LEAST_VERSION = "5.27"


def require(feature: str) -> None:
    versions.require("transformers", _LEAST_VERSION, feature)


def is_recent() -> bool:
    return versions.is_at_least("transformers", _LEAST_VERSION)


def modeling() -> Any:
    return import_module("transformers.modeling_utils")


def loading() -> Any:
    """The module that has the conversions between a file's weights and a model's."""
    return import_module("transformers.core_model_loading")


def transforms_of(model: Any) -> list[Any]:
    """The renamings and conversions that `from_pretrained` applies for a model."""
    return import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)


def note_transforms(model: Any, transforms: list[Any]) -> None:
    """`save_pretrained` will undo those that were used."""
    model._weight_conversions = [transform for transform in transforms if transform.was_used()]  # noqa: SLF001


def outermost_models(module: Any) -> Iterator[Any]:
    """Those of transformers' models in a module that lie in no other."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if isinstance(module, base):
        yield module
    else:
        for child in module.children():
            yield from outermost_models(child)


def patterns_of_unexpected(module: Any) -> Iterable[str]:
    """Of the stored names that a model has no use for."""
    return getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()


def patterns_of_missing(module: Any) -> Iterable[str]:
    """Of the names that a model's files may lack."""
    return getattr(module, "_keys_to_ignore_on_load_missing", None) or ()


def patterns_kept_in_float32(model: Any, dtype: Any) -> list[str]:
    """Of the weights that `from_pretrained` does not cast to a narrow dtype."""
    return list(model._get_dtype_plan(dtype))  # noqa: SLF001


def has_interface_of_experts(module: Any) -> bool:
    """Whether its class lets the configuration choose among the implementations of experts."""
    return "_is_expert_parallel" in vars(module)


def drop_excused_keys(model: Any, loading_info: Any) -> None:
    model._adjust_missing_and_unexpected_keys(loading_info)  # noqa: SLF001


def _intercept(owner: Any, name: str, wrapper: Callable[..., Any], kind: Callable[[Any], Any] = lambda f: f) -> None:
    """From now on a library's function calls `wrapper(original, ...)`."""
    found = vars(owner)[name]
    original = getattr(found, "__func__", found)
    if getattr(original, "shardparam_wrapper", None) is not wrapper:

        @functools.wraps(original)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        vars(intercepted)["shardparam_wrapper"] = wrapper
        setattr(owner, name, kind(intercepted))


def intercept_from_pretrained(wrapper: Callable[..., Any]) -> None:
    _intercept(modeling().PreTrainedModel, "from_pretrained", wrapper, classmethod)


def intercept_finding_files(wrapper: Callable[..., Any]) -> None:
    """The function that returns the paths of a model's files, and what its index says."""
    _intercept(modeling(), "_get_resolved_checkpoint_files", wrapper)


def intercept_loading_weights(wrapper: Callable[..., Any]) -> None:
    """The function that takes a model on the meta device, a `state_dict` or else the files' paths, and settings."""
    _intercept(modeling().PreTrainedModel, "_load_pretrained_model", wrapper, staticmethod)


def intercept_writing_files(wrapper: Callable[..., Any]) -> None:
    """safetensors' `save_file`, where `save_pretrained` calls it."""
    for module in filter(None, (modeling(), sys.modules.get("peft.peft_model"))):
        _intercept(module, "safe_save_file", wrapper)
