"""How the ranks of a host, which see the same bytes, divide the checks of a load."""

import itertools

import numpy as np

from shardparam.checkpoint.reading import Block, Read
from shardparam.checkpoint.stored_file import StoredFile
from shardparam.comm.group import Group

_RUN_BLOCKS = 2  # longer runs divide a load less evenly


def blocks_to_check(host: Group, files: list[StoredFile], reads: list[Read]) -> list[Block]:
    """Collective over the host: this rank's blocks. The ranks that need them take turns, a run at a time."""
    starts = [0, *itertools.accumulate(len(file.blocks) for file in files)]
    start_of, needed = dict(zip(files, starts)), np.zeros(starts[-1], bool)
    for read in reads:
        blocks, start = read.file.blocks_of(read.span), start_of[read.file]
        needed[start + blocks.start : start + blocks.stop] = True
    raws = host.collect("load: dividing the checks", np.packbits(needed).tobytes())
    packed = np.frombuffer(b"".join(raws), np.uint8).reshape(host.size, len(raws[0]))
    found: list[Block] = []
    for number, (file, (start, stop)) in enumerate(zip(files, itertools.pairwise(starts))):
        mine = np.flatnonzero(needed[start:stop])
        if len(mine):
            needs = packed[:, (start + mine) // 8] >> (7 - (start + mine) % 8) & 1  # by rank and block
            turn = (number + mine // _RUN_BLOCKS) % needs.sum(axis=0, dtype=int)
            found += [(file, block) for block in mine[needs[: host.rank].sum(axis=0) == turn].tolist()]
    return found
