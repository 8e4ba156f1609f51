"""Which files of a folder that is not our checkpoint make up its model."""

import os
import re

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint import manifest

INDEX_ENDING = ".safetensors.index.json"
_NUMBERED = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")
# The same weights again: a variant such as `model.fp16.safetensors`, or Mistral's own format.
_OTHER_FORM = re.compile(
    r"consolidated\b.*|(model|diffusion_pytorch_model|adapter_model)"
    r"\.(?:(?:bf|fp|int)\d+|(?:non_)?ema)\b.*"
)


def _is_repeat(name: str, names: list[str]) -> bool:
    """Whether a file is another form of weights that the folder also has plainly, which Hugging Face passes over."""
    if not (form := _OTHER_FORM.fullmatch(name)):
        return False
    stem = form[1] or "model"
    return any(other.startswith((f"{stem}.safetensors", f"{stem}-0")) for other in names)


def model_files(path: str, names: list[str]) -> tuple[list[str], dict[str, str]]:
    """Of the `names` in a folder: the model's files, and its index from tensor names to those, if it has one."""
    names = [name for name in names if not name.startswith(".") and name.endswith((".safetensors", INDEX_ENDING))]
    names = [name for name in names if not _is_repeat(name, names)]
    indexes = [name for name in names if name.endswith(INDEX_ENDING)]
    files = [name for name in names if name.endswith(".safetensors")]
    if indexes:
        listed, index = indexed_files(os.path.join(path, indexes[0]))
        rivals = indexes[1:] + sorted({indexes[0].removesuffix(".index.json")}.intersection(files) - set(listed))
        if rivals:
            raise CheckpointError(f"{path} holds two models, {indexes[0]} and {rivals[0]}; give the path of one")
        return listed, index
    if not files:
        manifest.refuse_series(path, os.listdir(path))
        raise CheckpointError(f"{path} holds no .safetensors file (pickled .bin, .pt and .ckpt files are never read)")
    present = set(files)
    for prefix, suffix, count in {m.group(1, 3, 4) for m in map(_NUMBERED.fullmatch, files) if m}:
        # In PyTorch's shards a rank writes only the numbers that it has tensors for.
        for number in range(1, 1 + int(count) * (not prefix.startswith("shard-"))):
            if f"{prefix}{number:05}{suffix}" not in present:
                raise CheckpointError(f"{path} lacks {prefix}{number:05}{suffix}; fetch it")
    return files, {}


def indexed_files(path: str) -> tuple[list[str], dict[str, str]]:
    index = manifest.read_index(path)
    return sorted(set(index.values())), index
