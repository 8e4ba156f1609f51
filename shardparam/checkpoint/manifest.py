"""The JSON files of a folder: our manifest, and Hugging Face's index."""

import json
import os
import re
import stat
from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.safetensors_file import BLOCK_BYTES, Checksums

NAME = "shardparam.json"
VERSION = 1
STEP_NAME = r"step-(\d{8}|[1-9]\d{8,})"  # of a checkpoint in a run's folder
_LARGEST_JSON = 256 << 20
_SHARD = re.compile(r"shardparam-\d{5,}\.(safetensors|report|failure)")


def shard_name(rank: int) -> str:
    return f"shardparam-{rank:05}.safetensors"


def report_name(rank: int, has_failed: bool = False) -> str:
    """Of the file by which a rank tells rank 0 how its part of a background save went. No checkpoint has one."""
    return f"shardparam-{rank:05}.{'failure' if has_failed else 'report'}"


def refuse_series(path: str, names: Iterable[str]) -> None:
    """For a folder with these names that is no checkpoint: raise if it is a run's folder of them."""
    if steps := [match for name in names if (match := re.fullmatch(STEP_NAME, name, re.ASCII))]:
        newest = os.path.join(path, max(steps, key=lambda match: int(match[1]))[0])
        raise CheckpointError(f"{path} holds a run's checkpoints; give one, such as {newest}, or use sp.Checkpoints")


def is_ours(name: str) -> bool:
    """Whether a save writes files of this name."""
    return name == NAME or _SHARD.fullmatch(name) is not None


def copy_name(key: str, rank: int) -> str:
    """The stored name of one rank's copy of a layerwise parameter."""
    return f"{key}@rank{rank}"


class TooNew(CheckpointError):
    """A later shardparam has written it."""


class Manifest(NamedTuple):
    ranks: int
    files: dict[str, Checksums]
    state: list[str]  # the stored names that belong to optimizers
    layerwise: dict[str, Any]  # by name: None, or [dev_mat, tensor_map]
    extra: Any


def _digest(record: dict[str, Any]) -> str:
    """Of the content and not its spelling, so that reformatting the file does no harm."""
    return xxhash.xxh3_64_hexdigest(json.dumps(record, sort_keys=True, separators=(",", ":")).encode())


def write_json(path: str, record: Any) -> None:
    with open(path, "x", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")
        file.flush()
        os.fsync(file.fileno())


def write(folder: str, manifest: Manifest) -> None:
    files = {name: sums._asdict() for name, sums in manifest.files.items()}
    record = {"format": "shardparam", "version": VERSION, **manifest._asdict(), "files": files}
    write_json(os.path.join(folder, NAME), record | {"checksum": _digest(record)})


def read_json(path: str) -> dict[str, Any]:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_JSON:
        raise CheckpointError(f"{path} is not a regular file of at most {_LARGEST_JSON >> 20} MiB")
    with open(path, "rb") as file:
        try:
            record = json.load(file)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is damaged: it is not JSON ({error})") from None
    if not isinstance(record, dict):
        raise CheckpointError(f"{path} is damaged: it is not a JSON object")
    return record


def _check_file_name(path: str, name: Any) -> None:
    if not isinstance(name, str) or not name.isprintable() or os.path.isabs(name) or ".." in name.split("/"):
        raise CheckpointError(f"{path} names the file {name!r}, which is not inside its folder")


def _is_list(value: Any, kind: type) -> bool:
    return type(value) is list and all(type(item) is kind for item in value)


def read(path: str) -> Manifest:
    record = read_json(path)
    version, files = record.get("version"), record.get("files")
    if type(version) is int and version > VERSION:
        raise TooNew(f"{path} has format version {version}, newer than this shardparam's {VERSION}; upgrade it")
    sound = {
        "format": record.get("format") == "shardparam",
        "version": type(version) is int and version == VERSION,
        "ranks": type(record.get("ranks")) is int,
        "files": type(files) is dict and len(files) == record.get("ranks"),
        "state": _is_list(record.get("state"), str),
        "layerwise": type(record.get("layerwise")) is dict,
        "extra": "extra" in record,
    }
    for field, is_sound in sound.items():
        if not is_sound:
            raise CheckpointError(f"{path} is damaged: its {field!r} is missing or wrong")
    for name, sums in record["files"].items():
        _check_file_name(path, name)
        if not (
            type(sums) is dict
            and sums.keys() == set(Checksums._fields)
            and (type(sums["size"]), type(sums["header"])) == (int, str)
            and _is_list(sums["blocks"], str)
            and len(sums["blocks"]) <= sums["size"] // BLOCK_BYTES + 1
        ):
            raise CheckpointError(f"{path} is damaged: its record of {name!r} is wrong")
    if record.pop("checksum", None) != _digest(record):
        raise CheckpointError(f"{path} is damaged or was edited: its checksum does not match")
    record["files"] = {name: Checksums(**sums) for name, sums in record["files"].items()}
    return Manifest(*(record[field] for field in Manifest._fields))


def read_index(path: str) -> dict[str, str]:
    """The file of each tensor, from a Hugging Face index."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{path} is damaged: it has no 'weight_map' from tensor names to files")
    for name in weight_map.values():
        _check_file_name(path, name)
    return weight_map
