"""Checking all of a checkpoint's bytes."""

from collections.abc import Callable

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.catalog import Catalog
from shardparam.checkpoint.pinning import file_errors
from shardparam.checkpoint.reading import check_blocks
from shardparam.checkpoint.safetensors_file import BLOCK_BYTES

_BLOCKS_AT_ONCE = 64


def damage_in(catalog: Catalog, advance: Callable[[int], object] = int) -> list[str]:
    """What is wrong with each file that is damaged."""
    problems = []
    for file in catalog.files:
        try:
            with file_errors(f"read {file.path}"):
                for first in range(0, len(file.blocks), _BLOCKS_AT_ONCE):
                    check_blocks(blocks := [(file, block) for block in file.blocks[first : first + _BLOCKS_AT_ONCE]])
                    advance(len(blocks) * BLOCK_BYTES)
        except CheckpointError as error:
            problems.append(str(error))
    return problems
