"""Refusing a version of PyTorch, JAX or another library that is too old for a feature."""

import importlib
import re


def _version_of(library: str) -> str:
    return str(importlib.import_module(library).__version__)


def _release(version: str) -> tuple[int, ...]:
    """(2, 13) of "2.13.0+cpu"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def is_at_least(library: str, least: str) -> bool:
    return _release(_version_of(library)) >= _release(least)


def require(library: str, least: str, feature: str) -> None:
    """Raise `ImportError` unless the library has at least this major and minor version."""
    if not is_at_least(library, least):
        raise ImportError(
            f"{feature} needs {library} {least} or newer, but this is {library} {_version_of(library)}; "
            f"upgrade it with `pip install '{library}>={least}'`"
        )
