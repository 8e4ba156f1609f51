"""Writing a model's folder so that a failure leaves what was there, and success leaves nothing that would shadow it."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.disk import system
from shardparam.checkpoint.disk.lock import locked
from shardparam.checkpoint.format.names import is_checkpoint_file
from shardparam.hf.folder import CONFIG, is_weight_file

_CARD, _ADAPTER_CONFIG = "README.md", "adapter_config.json"
_NUMBER_OR_INDEX = re.compile(r"-\d{5}-of-\d{5}|\.index|\.json")


@contextlib.contextmanager
def staged(folder: str) -> Iterator[str]:
    """Gives a hidden folder to write to. Its files then replace those of `folder`."""
    last = os.path.join(folder, CONFIG)
    with system.file_errors(f"write {folder}"), locked(last):
        if any(map(is_checkpoint_file, os.listdir(folder))):
            raise CheckpointError(f"{folder} is a checkpoint's folder; export the model to another")
        staging = system.beside(last, "exporting")
        shutil.rmtree(staging, ignore_errors=True)  # a killed export's
        os.mkdir(staging)
        try:
            if os.path.exists(card := os.path.join(folder, _CARD)):  # peft adds to it
                shutil.copy(card, staging)
            yield staging
            _publish(Path(staging), Path(folder))
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _publish(staging: Path, folder: Path) -> None:
    new = {path.name for path in staging.iterdir()}
    if CONFIG in new and _ADAPTER_CONFIG not in new and (folder / _ADAPTER_CONFIG).exists():
        raise CheckpointError(f"{folder} holds an adapter, which from_pretrained would apply; export to another folder")
    families = {_NUMBER_OR_INDEX.sub("", name) for name in new if is_weight_file(name)}
    for name in sorted(new, key=lambda name: not name.endswith(".safetensors")):
        if (staging / name).is_dir():
            (folder / name).mkdir(exist_ok=True)
            _publish(staging / name, folder / name)
        else:
            (staging / name).replace(folder / name)
    for old in folder.iterdir():
        if old.name not in new and is_weight_file(old.name) and _NUMBER_OR_INDEX.sub("", old.name) in families:
            old.unlink()
    system.sync_folder(str(folder))
