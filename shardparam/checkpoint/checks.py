"""How the ranks of a host, which see the same bytes, divide the checks of a load."""

import os
import zlib

import numpy as np

from shardparam.checkpoint.reading import Block, Read
from shardparam.checkpoint.stored_file import StoredFile
from shardparam.comm.group import Group

_RUN_BLOCKS = 2  # longer runs divide a load less evenly


def blocks_to_check(host: Group, reads: list[Read]) -> list[Block]:
    """Collective over the host: this rank's blocks. The ranks that need them take turns, a run at a time."""
    needed: dict[StoredFile, np.ndarray] = {}
    for read in reads:
        if read.file not in needed:
            needed[read.file] = np.zeros(len(read.file.blocks), bool)
        span = read.file.blocks_of(read.span)
        needed[read.file][span.start : span.stop] = True
    mine = {os.path.basename(file.path): np.packbits(flags).tobytes() for file, flags in needed.items()}
    everyones, found = host.collect("load: dividing the checks", mine), list[Block]()
    for file, flags in (item for item in needed.items() if item[0].blocks):
        name, blocks = os.path.basename(file.path), np.flatnonzero(flags)
        ranks = [rank for rank, theirs in enumerate(everyones) if name in theirs]
        packed = np.frombuffer(b"".join(everyones[rank][name] for rank in ranks), np.uint8).reshape(len(ranks), -1)
        needs = packed[:, blocks // 8] >> (7 - blocks % 8) & 1  # by rank and block
        turn = (zlib.crc32(os.fsencode(name)) + blocks // _RUN_BLOCKS) % needs.sum(axis=0, dtype=int)
        found += [(file, block) for block in blocks[needs[: ranks.index(host.rank)].sum(axis=0) == turn].tolist()]
    return found
