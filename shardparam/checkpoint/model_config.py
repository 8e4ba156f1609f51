"""The files besides its weights that make a folder a Hugging Face model."""

import json
import os
import re
import shutil
from collections import Counter

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint import manifest
from shardparam.checkpoint.selection import Output

_CONFIG = "config.json"
# The configurations, and what tokenizers and processors keep. Code is never copied.
_WANTED = re.compile(r"(?!\.|.*\.index\.json$|shardparam\.json$).*\.(json|txt|model|jinja|tiktoken|spm|bpe)")


def config_files(folder: str) -> list[str]:
    if os.path.isfile(folder):
        raise CheckpointError(f"{folder} is a file; give --config-from the folder that holds {_CONFIG}")
    names = sorted(n for n in os.listdir(folder) if _WANTED.fullmatch(n) and os.path.isfile(os.path.join(folder, n)))
    if _CONFIG not in names:
        raise CheckpointError(f"{folder} has no {_CONFIG}; give --config-from the folder of the original model")
    return names


def copy_config(folder: str, target: str, outputs: list[Output]) -> None:
    """The copy of `config.json` names the dtype of the weights, which `from_pretrained` would else convert."""
    for name in config_files(folder):
        shutil.copyfile(os.path.join(folder, name), os.path.join(target, name))
    config, sizes = manifest.read_json(os.path.join(folder, _CONFIG)), Counter[str]()
    for entry in (output.entry for output in outputs if not output.is_state):
        sizes[entry.dtype_name] += entry.nbytes
    dtype = max(sizes, key=sizes.__getitem__, default="")
    if dtype in ("float16", "bfloat16", "float32", "float64"):
        config["dtype"] = dtype
        for section in (config, *(value for value in config.values() if isinstance(value, dict))):
            section.update(dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, dtype))
            section.pop("quantization_config", None)
    with open(os.path.join(target, _CONFIG), "w", encoding="utf-8") as file:
        print(json.dumps(config, indent=2), file=file)
