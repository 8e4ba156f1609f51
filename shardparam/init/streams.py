"""Random streams: who a parameter is, hashed into the generator's key."""

import hashlib
from typing import NamedTuple

from shardparam.base import ambient


def mix(*parts: int | str) -> int:
    """A 63-bit hash of the parts. Stored models depend on it, so it never changes."""
    text = "\0".join([f"{len(part)}:{part}" if isinstance(part, str) else str(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest(), "little") >> 1


class Stream(NamedTuple):
    seed: int
    name: str
    count: int  # type: ignore[assignment]

    def key(self, own_seed: int | None) -> int:
        return mix(self.seed if own_seed is None else own_seed, self.name, self.count)


def next_stream(name: str) -> Stream:
    here = ambient.current()
    count = here.names[name]
    here.names[name] = count + 1
    return Stream(here.seed, name, count)
