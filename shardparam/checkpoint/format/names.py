"""The names of a checkpoint's files, of a run's checkpoints, and of stored tensors that are not parameters."""

import re

MANIFEST = "shardparam.json"
STATE_PREFIX = "optimizer/"
_RANK_FILE = re.compile(r"shardparam-\d{5,}\.(safetensors|pending|report|failure)")
_STEP = re.compile(r"step-(\d{8}|[1-9]\d{8,})", re.ASCII)


def rank_file(rank: int, ending: str = "safetensors") -> str:
    """The name of a rank's shard. The other endings are for a background save's reports, which no checkpoint has."""
    return f"shardparam-{rank:05}.{ending}"


def is_checkpoint_file(name: str) -> bool:
    """Whether a save writes files of this name."""
    return name == MANIFEST or _RANK_FILE.fullmatch(name) is not None


def step_folder(step: int) -> str:
    """The name of a checkpoint in a run's folder."""
    return f"step-{step:08}"


def step_of(name: str) -> int | None:
    """The step whose checkpoint has this name, if any has."""
    match = _STEP.fullmatch(name)
    return int(match[1]) if match else None


def layerwise_copy(name: str, rank: int) -> str:
    """The stored name of one rank's copy of a layerwise parameter."""
    return f"{name}@rank{rank}"


def split_state_name(name: str) -> tuple[str, str]:
    """The slot, `optimizer/<kind>/<slot>.`, and the name of its parameter, which is empty if it has none."""
    slot, dot, parameter = name.partition(".")
    return slot + dot, parameter
