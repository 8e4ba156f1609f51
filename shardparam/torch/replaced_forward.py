"""`ReplacedForward`: the base of the forwards that a split module's layers are given."""

import functools
from typing import Any

from shardparam.torch.internals import outside_graphs
from shardparam.torch.module_link import ModuleLink


class ReplacedForward:
    """Takes the place of a module's forward, with its signature. Inside `sp.torch.gathered` the original runs."""

    def __init__(self, module: Any, link: ModuleLink) -> None:
        functools.update_wrapper(self, module.forward, updated=())
        self.module, self.link, self.original = module, link, module.forward
        module.forward = self

    @outside_graphs
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.link.is_whole:
            return self.original(*args, **kwargs)
        return self.run(args, kwargs)

    def run(self, args: Any, kwargs: Any) -> Any:
        """The forward, while the module is split."""
        raise NotImplementedError
