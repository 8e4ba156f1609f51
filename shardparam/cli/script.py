"""Running a script or a module as `python` would, once per rank."""

import importlib.util
import os
import sys
import types
from collections.abc import Callable


def load_script(words: list[str], is_module: bool) -> Callable[[], None]:
    """Set `sys.argv` and `sys.path`, and return a function that runs the script in a new `__main__`."""
    path, spec = words[0], None
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(path)))
    if is_module:
        spec = importlib.util.find_spec(path)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{path}.__main__")
        if spec is None or spec.origin is None:
            sys.exit(f"shardparam: there is no module {path!r} to run")
        path = spec.origin
    sys.argv = [path, *words[1:]]
    with open(path, "rb") as file:
        code = compile(file.read(), os.path.abspath(path), "exec", dont_inherit=True)

    def execute() -> None:
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__, main.__spec__, main.__package__ = code.co_filename, spec, spec.parent if spec else None
        exec(code, main.__dict__)

    return execute
