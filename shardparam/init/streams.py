"""Random streams: who a parameter is, hashed into the generator's key."""

import hashlib

from shardparam.base import ambient

Stream = tuple[int, str, int]  # the seed, the name, and how many parameters had that name before


def mix(*parts: int | str) -> int:
    """A 63-bit hash of the parts. Stored models depend on it, so it never changes."""
    text = "\0".join([f"{len(part)}:{part}" if isinstance(part, str) else str(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest(), "little") >> 1


def stream_key(stream: Stream, own_seed: int | None) -> int:
    seed, name, count = stream
    return mix(seed if own_seed is None else own_seed, name, count)


def next_stream(name: str) -> Stream:
    here = ambient.current()
    count = here.names.get(name, 0)
    here.names[name] = count + 1
    return here.seed, name, count
