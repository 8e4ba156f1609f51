"""A model's folder: which of its files are the weights, and which the configuration and the tokenizer."""

import os
import re
from typing import Any

from shardparam.base.errors import CheckpointError
from shardparam.base.json_file import check_file_name, read_json

CONFIG = "config.json"
_INDEX_ENDING = ".safetensors.index.json"
INDEX = "model" + _INDEX_ENDING
_NUMBERED = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")
# The same weights again: a variant such as `model.fp16.safetensors`, or Mistral's own format.
_OTHER_FORM = re.compile(
    r"consolidated\b.*|(model|diffusion_pytorch_model|adapter_model)"
    r"\.(?:(?:bf|fp|int)\d+|(?:non_)?ema)\b.*"
)
# The configurations, and what tokenizers and processors keep. Code is never among them, and nor is an adapter's
# configuration, which would make `from_pretrained` open the base model that it names.
_CONFIG_FILE = re.compile(
    r"(?!\.|.*\.index\.json$|(shardparam|adapter_config)\.json$).*\.(json|txt|model|jinja|tiktoken|spm|bpe)"
)

Index = dict[str, str]  # the file of each tensor


def is_weight_file(name: str) -> bool:
    """Whether a file holds weights or lists them, and is not hidden."""
    return name.endswith((".safetensors", _INDEX_ENDING)) and not name.startswith(".")


def weight_files(folder: str) -> tuple[list[str], Index]:
    """The names of the files that hold a folder's model, if any do, and its index, if it has one."""
    names = sorted(filter(is_weight_file, os.listdir(folder)))
    names = [name for name in names if not _is_repeat(name, names)]
    indexes = [name for name in names if name.endswith(_INDEX_ENDING)]
    files = [name for name in names if name.endswith(".safetensors")]
    if not indexes:
        _check_complete(folder, files)
        return files, {}
    listed, index = indexed_files(os.path.join(folder, indexes[0]))
    rivals = indexes[1:] + [name for name in files if f"{name}.index.json" == indexes[0] and name not in listed]
    if rivals:
        raise CheckpointError(f"{folder} holds two models, {indexes[0]} and {rivals[0]}; give the path of one")
    return listed, index


def indexed_files(path: str) -> tuple[list[str], Index]:
    """The names of the files that an index lists, and the index."""
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not index:
        raise CheckpointError(f"{path} is damaged: it has no 'weight_map' from tensor names to files")
    for name in index.values():
        check_file_name(path, name)
    return sorted(set(index.values())), index


def numbered_file(number: int, count: int) -> str:
    """The name of one of a model's files, counted from 1."""
    return f"model-{number:05}-of-{count:05}.safetensors"


def index_record(index: Index, total_bytes: int) -> dict[str, Any]:
    """What an index's file holds."""
    return {"metadata": {"total_size": total_bytes}, "weight_map": index}


def config_files(folder: str) -> list[str]:
    """The names of the files besides its weights that make a folder a model."""
    names = sorted(filter(_CONFIG_FILE.fullmatch, os.listdir(folder)))
    return [name for name in names if os.path.isfile(os.path.join(folder, name))]


def _is_repeat(name: str, names: list[str]) -> bool:
    """Whether a file is another form of weights that the folder also has plainly, which Hugging Face passes over."""
    if not (form := _OTHER_FORM.fullmatch(name)):
        return False
    stem = form[1] or "model"
    return any(other.startswith((f"{stem}.safetensors", f"{stem}-0")) for other in names)


def _check_complete(folder: str, files: list[str]) -> None:
    """Raise if one of some numbered files is missing."""
    present = set(files)
    for prefix, suffix, count in {match.group(1, 3, 4) for match in map(_NUMBERED.fullmatch, files) if match}:
        if prefix.startswith("shard-"):  # in PyTorch's shards a rank writes only the numbers that it has tensors for
            continue
        for number in range(1, 1 + int(count)):
            if f"{prefix}{number:05}{suffix}" not in present:
                raise CheckpointError(f"{folder} lacks {prefix}{number:05}{suffix}; fetch it")
