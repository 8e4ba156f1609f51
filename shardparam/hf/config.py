"""A model's `config.json`, as plain data."""

import copy
import os
from typing import Any

from shardparam.base.json_file import read_json
from shardparam.hf.folder import CONFIG

Config = dict[str, Any]


def read_config(folder: str) -> Config:
    """A folder's configuration, which is empty if it has none."""
    path = os.path.join(folder, CONFIG)
    return read_json(path) if os.path.exists(path) else {}


def _sections(config: Config) -> list[Config]:
    """The configuration, and those of its parts, such as `text_config`."""
    return [config, *(value for value in config.values() if isinstance(value, dict))]


def quantization_of(config: Config) -> dict[str, Any]:
    """The `quantization_config`, which is empty if the model is not quantized."""
    for section in _sections(config):
        if isinstance(found := section.get("quantization_config"), dict):
            return found
    return {key: config[key] for key in config.keys() & {"weight_block_size"}}


def block_sizes(quantization: dict[str, Any]) -> list[tuple[int, ...]]:
    """The shapes of the blocks of weights that share a scale, as transformers and compressed-tensors give them."""
    found = [quantization.get("weight_block_size")]
    if isinstance(groups := quantization.get("config_groups"), dict):
        for group in groups.values():
            if isinstance(group, dict) and isinstance(weights := group.get("weights"), dict):
                found += [weights.get("block_structure"), [weights.get("group_size")]]
    return [tuple(sizes) for sizes in found if isinstance(sizes, list) and sizes and all(map(_is_size, sizes))]


def vocabulary_size(config: Config) -> int | None:
    """The number of tokens, if the configuration gives one."""
    return next((section["vocab_size"] for section in _sections(config) if _is_size(section.get("vocab_size"))), None)


def unquantized(config: Config, dtype: str | None) -> Config:
    """A copy for plain weights of this dtype. `from_pretrained` would else convert them, or take them for codes."""
    config = copy.deepcopy(config)
    if dtype:
        config["dtype"] = dtype
    for section in _sections(config):
        section.pop("quantization_config", None)
        if dtype:
            section.update(dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, dtype))
    return config


def untied(config: Config) -> Config:
    """A copy whose head has a weight of its own."""
    config = copy.deepcopy(config) | {"tie_word_embeddings": False}
    for section in _sections(config):
        if "tie_word_embeddings" in section:
            section["tie_word_embeddings"] = False
    return config


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0
