"""`generate` on a sharded model, whose ranks may end at different tokens."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

Scope = Callable[[str], AbstractContextManager[Any]]


def wrap_generate(root: Any, scope: Scope) -> None:
    """Has each of transformers' models inside a module run its `generate` within a scope."""
    if generation := sys.modules.get("transformers.generation.utils"):
        for model in root.modules():
            if isinstance(model, generation.GenerationMixin):
                model.generate = functools.wraps(model.generate)(functools.partial(_run, model.generate, scope))


def _run(generate: Callable[..., Any], scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(getattr(kwargs.get("assistant_model"), "generate", None), "func", None) is _run:
        raise ValueError("the assistant_model is sharded, but each rank calls it as often as it needs; leave it whole")
    kwargs.pop("synced_gpus", None)  # a rank that has ended helps the others at the scope's end, and computes nothing
    with scope("generate"):
        return generate(*args, **kwargs)
