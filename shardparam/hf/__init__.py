"""All that knows Hugging Face's models. `sp.hf` has `save_pretrained` and `Trainer`.

It imports without transformers, peft or PyTorch. Our checkpoints and `sp.torch` use its knowledge of folders, names,
quantization and adapters; `export/` and `trainer` are built on them in turn, and are imported on first use.
"""

from importlib import import_module as _import_module

_PLACES = {"save_pretrained": "export.save", "Trainer": "trainer"}
__all__ = ["Trainer", "save_pretrained"]


def __getattr__(name: str) -> object:
    if name in _PLACES:
        _import_module("shardparam.hf.internals").require(f"sp.hf.{name}")
        return getattr(_import_module(f"shardparam.hf.{_PLACES[name]}"), name)
    raise AttributeError(f"module 'shardparam.hf' has no attribute {name!r}")
