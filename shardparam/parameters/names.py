"""The rules for names and prefixes, which are MindSpore's."""

import re
from typing import Any

from shardparam.base.errors import WrongTypeError

_LONGEST = 1024
_PREFIX = re.compile(r"\w[\w.]*", re.ASCII)


def check_name(name: Any) -> str | None:
    """The name without surrounding space, or `None` if there is none."""
    if name is None:
        return None
    if not isinstance(name, str):
        raise WrongTypeError(f"a name must be a string or None, not {name!r}")
    name = name.strip()
    if len(name) > _LONGEST:
        raise ValueError(f"the name {name[:40]!r}... has {len(name)} characters; use at most {_LONGEST}")
    return name or None


def check_prefix(prefix: Any, owner: str) -> str:
    if not isinstance(prefix, str):
        raise WrongTypeError(f"cannot clone {owner}: the prefix must be a string, not {prefix!r}")
    if not _PREFIX.fullmatch(prefix):
        raise ValueError(
            f"cannot clone {owner} with the prefix {prefix!r}: use ASCII letters, digits and underscores, "
            "and dots after the first character"
        )
    return prefix
