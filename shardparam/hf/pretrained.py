"""Steering transformers' `from_pretrained`, so that a model's weights stay in its files."""

import contextlib
import dataclasses
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Protocol

from shardparam.hf import internals
from shardparam.hf.conversions import Conversions
from shardparam.layout.boxes import Shape

_FEATURE = "from_pretrained inside sp.torch.lazy()"
_PLACEMENT_OPTIONS = ("device_map", "distributed_config", "tp_plan", "tp_size", "device_mesh")


class Files(Protocol):
    """A model's safetensors files, opened."""

    @property
    def shapes(self) -> Mapping[str, Shape]:
        """By stored name, without the scales of quantized weights."""

    def lazy_tensors(self, conversions: Conversions) -> dict[str, Callable[[Any], Any]]:
        """By name, a function that gives each tensor in a dtype, and reads nothing."""


class Opener(Protocol):
    """What a `lazy()` block does with a model's files."""

    def open(self, paths: list[str], index: dict[str, str]) -> Files: ...

    def note_model(self, model: Any) -> None:
        """`from_pretrained` is about to return this one."""


_opener: ContextVar[Opener | None] = ContextVar("opener", default=None)
_opened: ContextVar[dict[tuple[str, ...], Files] | None] = ContextVar("opened", default=None)  # by the running call


@contextlib.contextmanager
def opening_with(opener: Opener) -> Iterator[None]:
    """Inside it, and in this thread, `from_pretrained` leaves safetensors files to the opener."""
    if _is_imported():
        _watch()
    token = _opener.set(opener)
    try:
        yield
    finally:
        _opener.reset(token)


def _is_imported() -> bool:
    """Whether the program has imported transformers, or a lazy import of any part of it is yet to run."""
    if "transformers" in sys.modules:
        return True
    packages = {name.partition(".")[0] for name in sys.lazy_modules.copy()}
    return "transformers" in packages and importlib.util.find_spec("transformers") is not None


def _watch() -> None:
    internals.intercept_from_pretrained(_from_pretrained)
    if internals.is_recent():
        internals.intercept_finding_files(_find_files)
        internals.intercept_loading_weights(_load_weights)


def _from_pretrained(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if (opener := _opener.get()) is None:
        return original(cls, *args, **kwargs)
    internals.require(_FEATURE)
    for option in _PLACEMENT_OPTIONS:
        if kwargs.get(option) is not None:
            raise ValueError(f"{_FEATURE} takes no {option}; leave it out, since sp.from_torch places the weights")
    if kwargs.get("quantization_config") is not None or kwargs.get("gguf_file"):
        raise _quantization_refusal("quantization_config and gguf_file")
    token = _opened.set({})
    try:
        result = original(cls, *args, **kwargs)
    finally:
        _opened.reset(token)
    opener.note_model(result[0] if isinstance(result, tuple) else result)
    return result


def _quantization_refusal(what: str) -> ValueError:
    return ValueError(f"{_FEATURE} opens unquantized and FP8 weights, and refuses {what}; use the unquantized model")


def _find_files(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Opens the files before transformers reads any, since our errors name the one that is damaged."""
    paths, index = original(*args, **kwargs)
    opener, opened = _opener.get(), _opened.get()
    if opener and opened is not None and paths and all(path.endswith(".safetensors") for path in paths):
        opened[tuple(paths)] = opener.open(paths, index["weight_map"] if index else {})
    return paths, index


class _Unread:
    """Stands for a stored tensor, of which transformers takes `tensor[...].to(device=..., dtype=...)`."""

    def __init__(self, in_dtype: Callable[[Any], Any]) -> None:
        self._in_dtype = in_dtype

    def __getitem__(self, _: Any) -> _Unread:
        return self

    def to(self, device: Any, dtype: Any) -> Any:
        return self._in_dtype(dtype)


def _load_weights(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Has transformers load tensors that are converted already, and lazy."""
    opened = _opened.get()
    if not opened or kwargs or (files := opened.pop(tuple(args[2] or ()), None)) is None:
        return original(*args, **kwargs)  # pickled files, or an adapter's
    model, _, _, settings = args
    transforms = settings.weight_mapping
    if settings.hf_quantizer:
        quantization = settings.hf_quantizer.quantization_config
        if quantization.quant_method != "fp8" or not quantization.dequantize:
            raise _quantization_refusal(f"the quantization {quantization.to_dict()['quant_method']}")
        transforms = internals.transforms_of(model)  # the files apply the scales
    tensors = files.lazy_tensors(Conversions(model, files.shapes, transforms))
    plain = dataclasses.replace(settings, weight_mapping=[], hf_quantizer=None, device_map=None)
    result = original(model, {name: _Unread(in_dtype) for name, in_dtype in tensors.items()}, None, plain)
    internals.note_transforms(model, transforms)
    return result
