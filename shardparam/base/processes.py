"""What Linux's /proc says about other processes. One that has ended, or any on another system, has nothing."""

import contextlib
import os
from pathlib import Path


def _status(process: int, field: str) -> str:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process}/status").read_text(errors="replace").splitlines():
            name, _, value = line.partition(":")
            if name == field:
                return value.strip()
    return ""


def _has_signal(process: int, field: str, number: int) -> bool:
    return bool(int(_status(process, field) or "0", 16) >> (number - 1) & 1)


def is_alive(process: int) -> bool:
    return _status(process, "State")[:1] not in ("", "Z", "X")


def catches(process: int, number: int) -> bool:
    """Whether it has a handler for a signal."""
    return _has_signal(process, "SigCgt", number)


def has_pending(process: int, number: int) -> bool:
    """Whether it has been sent a signal that it blocks."""
    return _has_signal(process, "ShdPnd", number)


def children(process: int) -> list[int]:
    return [
        int(name) for name in os.listdir("/proc") if name.isdecimal() and _status(int(name), "PPid") == str(process)
    ]


def was_started_with(process: int, variable: str) -> bool:
    """Whether its environment had this variable."""
    with contextlib.suppress(OSError):
        return f"\0{variable}=".encode() in b"\0" + Path(f"/proc/{process}/environ").read_bytes()
    return False
