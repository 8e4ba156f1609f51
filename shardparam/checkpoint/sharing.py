"""How the ranks of a host, which see the same bytes, share the checks of a load."""

import itertools

import numpy as np

from shardparam.checkpoint.reading import Read
from shardparam.checkpoint.stored_file import StoredFile
from shardparam.comm.group import Group


def blocks_to_check(host: Group, files: list[StoredFile], reads: list[Read]) -> dict[StoredFile, list[int]]:
    """Collective over the host: this rank's blocks. Each of the ranks that need a file's blocks gets a stretch."""
    starts = [0, *itertools.accumulate(len(file.unchecked) for file in files)]
    start_of, needed = dict(zip(files, starts)), np.zeros(starts[-1], bool)
    for read in reads:
        blocks, start = read.file.blocks_of(read.span), start_of[read.file]
        needed[start + blocks.start : start + blocks.stop] = True
    raws = host.collect("load: sharing out the checks", np.packbits(needed).tobytes())
    packed = np.frombuffer(b"".join(raws), np.uint8).reshape(host.size, len(raws[0]))
    anyone, found = np.unpackbits(np.bitwise_or.reduce(packed)), {}
    for file, (start, stop) in zip(files, itertools.pairwise(starts)):
        mine, in_use = np.flatnonzero(needed[start:stop]), np.flatnonzero(anyone[start:stop])
        if len(mine):
            needs = packed[:, (start + mine) // 8] >> (7 - (start + mine) % 8) & 1  # by rank and block
            turn = in_use.searchsorted(mine) * needs.sum(axis=0) // len(in_use)
            found[file] = mine[needs[: host.rank].sum(axis=0) == turn].tolist()
    return found
