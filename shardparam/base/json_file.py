"""Reading the JSON files that lie beside weights: manifests, indexes and configurations."""

import json
import os
import stat
from typing import Any

from shardparam.base.errors import CheckpointError

_LARGEST_BYTES = 256 << 20


def read_json(path: str) -> dict[str, Any]:
    """The JSON object in a file."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_BYTES:
        raise CheckpointError(f"{path} is not a regular file of at most {_LARGEST_BYTES >> 20} MiB")
    with open(path, "rb") as file:
        try:
            record = json.load(file)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is damaged: it is not JSON ({error})") from None
    if not isinstance(record, dict):
        raise CheckpointError(f"{path} is damaged: it is not a JSON object")
    return record


def check_file_name(path: str, name: Any) -> None:
    """Raise unless `name`, which the JSON file at `path` lists, is that of a file inside the same folder."""
    if not isinstance(name, str) or not name.isprintable() or os.path.isabs(name) or ".." in name.split("/"):
        raise CheckpointError(f"{path} names the file {name!r}, which is not inside its folder")
