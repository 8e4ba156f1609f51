"""The manifest, `shardparam.json`: a checkpoint's files with their checksums, and what is stored besides tensors."""

import json
import os
from typing import Any, NamedTuple

import xxhash

from shardparam.base.errors import CheckpointError
from shardparam.base.json_file import check_file_name, read_json
from shardparam.checkpoint.disk.system import write_text
from shardparam.checkpoint.format import tagged_json
from shardparam.checkpoint.format.names import MANIFEST
from shardparam.checkpoint.format.safetensors_file import BLOCK_BYTES, Checksums
from shardparam.layout.layout import Layout

VERSION = 1


class TooNew(CheckpointError):
    """A later shardparam has written the checkpoint."""


class Manifest(NamedTuple):
    """The keys of `shardparam.json`. A file may lack those that have a default."""

    ranks: int
    files: dict[str, Checksums]
    state: list[str]  # the stored names that belong to optimizers
    layerwise: dict[str, Any]  # by name, its `layout_record`
    extra: Any
    extra_is_tagged: bool = False  # else it is plain JSON data, whatever it looks like
    adapters: list[dict[str, Any]] | None = None  # a peft model's, as `hf.adapters` describes them
    settings: list[Any] | None = None  # of each PyTorch optimizer's parameter groups, as tagged JSON

    def decoded_settings(self) -> list[Any]:
        return [tagged_json.decode(groups) for groups in self.settings or ()]

    def decoded_extra(self) -> Any:
        """What the save was given as `extra`."""
        try:
            return tagged_json.decode(self.extra) if self.extra_is_tagged else self.extra
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise TooNew(f"its extra needs a later shardparam, NumPy or PyTorch ({error!r}); upgrade them") from None


def layout_record(layout: Layout | None) -> Any:
    """A layerwise variable's layout as JSON data: `None`, or `[dev_mat, tensor_map]`."""
    if layout is None:
        return None
    return [list(layout.dev_mat), [list(axes) if isinstance(axes, tuple) else axes for axes in layout.tensor_map]]


def _digest(record: dict[str, Any]) -> str:
    """The checksum of the content and not of its spelling, so that reformatting the file does no harm."""
    return xxhash.xxh3_64_hexdigest(json.dumps(record, sort_keys=True, separators=(",", ":")).encode())


def write(folder: str, manifest: Manifest) -> None:
    """Durably write the manifest of a folder."""
    fields = {key: value for key, value in manifest._asdict().items() if value or key not in Manifest._field_defaults}
    files = {name: checksums._asdict() for name, checksums in manifest.files.items()}
    record = {"format": "shardparam", "version": VERSION, **fields, "files": files}
    write_text(os.path.join(folder, MANIFEST), json.dumps(record | {"checksum": _digest(record)}))


def read(folder: str) -> Manifest:
    """Read and check the manifest of a folder."""
    path = os.path.join(folder, MANIFEST)
    record = read_json(path)
    version, files = record.get("version"), record.get("files")
    if type(version) is int and version > VERSION:
        raise TooNew(f"{path} has format version {version}, newer than this shardparam's {VERSION}; upgrade it")
    sound = {
        "format": record.get("format") == "shardparam",
        "version": type(version) is int and version == VERSION,
        "ranks": type(record.get("ranks")) is int,
        "files": type(files) is dict and len(files) == record.get("ranks"),
        "state": _is_list_of(str, record.get("state")),
        "layerwise": type(record.get("layerwise")) is dict,
        "extra": "extra" in record,
    }
    for field, is_sound in sound.items():
        if not is_sound:
            raise CheckpointError(f"{path} is damaged: its {field!r} is missing or wrong")
    for name, checksums in record["files"].items():
        check_file_name(path, name)
        if not _are_checksums(checksums):
            raise CheckpointError(f"{path} is damaged: its record of {name!r} is wrong")
    if record.pop("checksum", None) != _digest(record):
        raise CheckpointError(f"{path} is damaged or was edited: its checksum does not match")
    record["files"] = {name: Checksums(**checksums) for name, checksums in record["files"].items()}
    return Manifest(**{field: record[field] for field in Manifest._fields if field in record})


def _is_list_of(kind: type, value: Any) -> bool:
    return type(value) is list and all(type(item) is kind for item in value)


def _are_checksums(record: Any) -> bool:
    return (
        type(record) is dict
        and record.keys() == set(Checksums._fields)
        and (type(record["size"]), type(record["header"])) == (int, str)
        and _is_list_of(str, record["blocks"])
        and len(record["blocks"]) <= record["size"] // BLOCK_BYTES + 1
    )
