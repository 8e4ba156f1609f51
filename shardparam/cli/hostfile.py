"""A hostfile in either MPI's format, rewritten for the one that is installed."""

import os
import re
import tempfile
from pathlib import Path

_HOST = re.compile(r"([^:=]+):(\d+)|([^:=]+|[\da-f]*:[\da-f]*:[\da-f:]*)", re.ASCII)  # the last is IPv6
_SLOTS = ("slots", "cpu", "count")
_OPEN_MPIS_OWN = ("max_slots", "max-slots")


def _translated(words: list[str], is_open_mpi: bool) -> str:
    if not (match := _HOST.fullmatch(words[0])):
        raise ValueError
    host, slots, options = match[1] or match[3], match[2], []
    for word in words[1:]:
        key, equals, value = word.partition("=")
        if not equals or (key in _SLOTS and slots is not None):
            raise ValueError
        if key in _SLOTS:
            slots = value
        elif is_open_mpi or key not in _OPEN_MPIS_OWN:
            options.append(word)
    if slots is not None and int(slots) < 1:
        raise ValueError
    return " ".join([host if slots is None else f"{host}{' slots=' if is_open_mpi else ':'}{slots}", *options])


def rewritten(path: str, is_open_mpi: bool) -> str:
    """The path of a copy, which lasts as long as this process and what it becomes. Raises `ValueError` or `OSError`."""
    lines = []
    for number, line in enumerate(Path(path).read_text(encoding="utf-8-sig").splitlines(), 1):
        if words := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split():
            try:
                lines.append(_translated(words, is_open_mpi) + "\n")
            except ValueError:
                raise ValueError(f"line {number} is {line!r}; write `host`, `host:4` or `host slots=4`") from None
    if not lines:
        raise ValueError("it names no host")
    with tempfile.TemporaryFile() as file:
        file.write("".join(lines).encode())
        file.seek(0)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    return f"/dev/fd/{descriptor}"
