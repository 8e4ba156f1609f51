"""`Effects`: all that a call has done, in a form that another stage can take over without making the call."""

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shardparam.torch.copies import tensors_held_by
from shardparam.torch.internals import never_compiled
from shardparam.torch.pipeline.reach import Reach, deferred, resolve

_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError)


class Effects(NamedTuple):
    """Pickles, in which a new tensor is a key, and an object that was there before is its path."""

    name: str  # of the module
    output: bytes
    changes: list[bytes]
    edits: bytes  # the tensors that were changed in place, by their paths
    generator: bytes | None  # its new state, if the call has drawn from it
    arguments: list[Any] | None = None  # their fingerprints


class _Writer(pickle.Pickler):
    """Pickles a value without the tensors in it, and without what the other stage has already."""

    def __init__(self, file: Any, reach: Reach, keep: Callable[[Any], Any], names: dict[Any, str]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._reach, self._keep, self._names = reach, keep, names

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module) and value in self._names:
            return "module", self._names[value]
        if path := self._reach.path_among_arguments(value):
            return "path", _plain(path)
        return ("tensor", _plain(self._keep(value))) if isinstance(value, torch.Tensor) else None


def _plain(value: Any) -> bytes:
    """So that the writer is not asked about the parts of an id."""
    return pickle.dumps(value)


class _Reader(pickle.Unpickler):
    """Puts this stage's objects in the places of the ids."""

    def __init__(self, data: bytes, find: dict[str, Callable[[Any], Any]]) -> None:
        super().__init__(io.BytesIO(data))
        self._find = find

    def persistent_load(self, identity: Any) -> Any:
        kind, which = identity
        return self._find[kind](which if kind == "module" else pickle.loads(which))


@never_compiled
def record(name: str, output: Any, reach: Reach, keep: Callable[[Any], int], names: dict[Any, str]) -> Effects:
    """The effects of a call that has just ended. `keep` gives a tensor its key."""

    def pickled(value: Any) -> bytes:
        _Writer(file := io.BytesIO(), reach, keep, names).dump(value)
        return file.getvalue()

    try:
        result, changes = pickled(output), []
        for change in reach.changes():
            try:
                changes.append(pickled(change))
            except _UNPICKLABLE:
                if tensors_held_by(change.value):  # else it is no result, but such as a file
                    raise
        edits = pickled([(path, tensor.clone()) for path, tensor in reach.edited()])
    except _UNPICKLABLE as error:
        raise RuntimeError(f"cannot hand the results of {name!r} to another stage: {error}") from error
    state = torch.get_rng_state()
    drawn = None if torch.equal(state, reach.generator) else state.numpy().tobytes()
    return Effects(name, result, changes, edits, drawn)


@never_compiled
def take_over(effects: Effects, roots: dict[Any, Any], tensor_of: Callable[[Any], Any], modules: dict[str, Any]) -> Any:
    """Does to this stage's objects what the call has done to its own, and returns its output."""
    find = {"module": modules.__getitem__, "path": lambda path: resolve(roots, path), "tensor": tensor_of}
    output = _Reader(effects.output, find).load()
    changes = [deferred(_Reader(change, find).load(), roots) for change in effects.changes]
    for path, values in _Reader(effects.edits, find).load():
        try:
            target = resolve(roots, path)
        except KeyError:
            continue
        target.copy_(values)
    for change in filter(None, changes):
        change()
    if effects.generator:
        torch.set_rng_state(torch.frombuffer(bytearray(effects.generator), dtype=torch.uint8))
    return output
