"""A hostfile in either MPI's format, rewritten for the one that is installed."""

import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

_HOST = re.compile(r"([^:=]+):(\d+)|([^:=]+|[\da-f]*:[\da-f]*:[\da-f:]*)", re.ASCII)  # the last is IPv6
_SLOTS = ("slots", "cpu", "count")
_OPEN_MPIS_OWN = ("max_slots", "max-slots")


class Host(NamedTuple):
    """A line of a hostfile: a host, how many ranks it takes, and other options of the form `key=value`."""

    name: str
    slots: int | None
    options: list[str]

    def line(self, is_open_mpi: bool) -> str:
        name = self.name
        if self.slots is not None:
            name += f" slots={self.slots}" if is_open_mpi else f":{self.slots}"
        options = [word for word in self.options if is_open_mpi or word.partition("=")[0] not in _OPEN_MPIS_OWN]
        return " ".join([name, *options]) + "\n"


def _parsed(words: list[str]) -> Host:
    if not (match := _HOST.fullmatch(words[0])):
        raise ValueError
    slots, options = match[2], []
    for word in words[1:]:
        key, equals, value = word.partition("=")
        if not equals or (key in _SLOTS and slots is not None):
            raise ValueError
        if key in _SLOTS:
            slots = value
        else:
            options.append(word)
    if slots is not None and int(slots) < 1:
        raise ValueError
    return Host(match[1] or match[3], None if slots is None else int(slots), options)


def read(path: str) -> list[Host]:
    """Raises `ValueError` or `OSError`."""
    hosts = []
    for number, line in enumerate(Path(path).read_text(encoding="utf-8-sig").splitlines(), 1):
        if words := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split():
            try:
                hosts.append(_parsed(words))
            except ValueError:
                raise ValueError(f"line {number} is {line!r}; write `host`, `host:4` or `host slots=4`") from None
    if not hosts:
        raise ValueError("it names no host")
    return hosts


def write(hosts: list[Host], is_open_mpi: bool) -> str:
    """The path of a hostfile that lasts as long as this process and the program that it becomes."""
    with tempfile.TemporaryFile() as file:
        file.write("".join(host.line(is_open_mpi) for host in hosts).encode())
        file.seek(0)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    return f"/dev/fd/{descriptor}"
