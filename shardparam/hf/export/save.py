"""`save_pretrained`: rank 0 saves a twin of the model whose tensors are deferred, and the others send what it asks."""

import contextvars
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardparam.base.dtypes import as_array
from shardparam.base.errors import CheckpointError, CollectiveError, WrongTypeError, check_flag
from shardparam.base.progress import progress
from shardparam.checkpoint.disk.system import as_path
from shardparam.checkpoint.format.safetensors_file import Entry, in_file_order, write_file
from shardparam.hf import internals
from shardparam.hf.export.deferred import Deferred, Memo, Step
from shardparam.hf.export.folding import folded
from shardparam.hf.export.staging import staged
from shardparam.runtime.world import world
from shardparam.slices import reshard
from shardparam.slices.interim import Use
from shardparam.slices.slice import Slice
from shardparam.torch.arrays import numpy_dtype, to_torch
from shardparam.torch.copies import Copier
from shardparam.torch.module_link import links_in
from shardparam.torch.stored_names import unwrapped

_NEXT = "save_pretrained: the next weight"
_written: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("written", default=None)  # in an export


def save_pretrained(model: Any, folder: Any, merge_lora: bool = False, **options: Any) -> None:
    """Collective over the world: writes what the model's own `save_pretrained` would, and no rank holds the model.

    Args:
        model: one of transformers' or peft's, split in any way. Of a peft model, the adapter is saved.
        folder: where rank 0 writes. Files of the same names are replaced once all are written.
        merge_lora: save a peft model's base model, with the adapter folded in. The model itself does not change.
        **options: for the model's own method, such as `max_shard_size`.
    """
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "save_pretrained")):
        raise WrongTypeError(f"sp.hf.save_pretrained takes a model of transformers or peft, not {type(model).__name__}")
    if taken := options.keys() & {"state_dict", "is_main_process", "push_to_hub"}:
        raise ValueError(f"sp.hf.save_pretrained takes no {min(taken)}; it writes the model's weights from rank 0")
    check_flag(merge_lora, "merge_lora")

    def write(twin: Any, staging: str) -> None:
        twin = unwrapped(twin)
        (folded(twin) if merge_lora else twin).save_pretrained(staging, **options)

    export(model, folder, write, f"save_pretrained(merge_lora={merge_lora})")


def export(model: Any, folder: Any, write: Callable[[Any, str], object], call: str) -> None:
    """Collective over the world: rank 0 calls `write` with a deferred twin of the model, and a folder to write to."""
    everyone, path = world(), as_path(folder)
    with everyone.operation:
        everyone.agree(f"{call} to {path!r}")
        slices = _prepared_slices(model)
        if everyone.rank:
            _serve(list(slices.values()))
            return
        try:
            _write(_twin(model, slices), path, write)
        except CollectiveError:
            raise
        except Exception as error:
            everyone.agree(_NEXT, f"rank 0 could not export to {path}: {error}")
            raise
        everyone.agree(_NEXT, None)


def _prepared_slices(model: Any) -> dict[int, Slice]:
    """Collective over the world: gives the model its values, and returns the slices by their tensors' ids."""
    slices = {}
    for link in links_in(model):
        if link.is_whole:
            raise RuntimeError("call sp.hf.save_pretrained outside sp.torch.gathered, or the model's own method inside")
        link.prepare_for_reading("save_pretrained")
        for slice, tie in link.ties.items():
            slice.check_use(Use.READ, "export")
            slices[id(tie.tensor)] = slice
    return slices


def _serve(slices: list[Slice]) -> None:
    """Sends rank 0 the slices that it asks for, until it has finished or failed."""
    while isinstance(asked := world().agree(_NEXT), int):
        reshard.gather_on_first(slices[asked])
    if asked:
        raise CheckpointError(asked)


def _twin(model: Any, slices: dict[int, Slice]) -> Any:
    numbers = {key: number for number, key in enumerate(slices)}
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}

    def fetch(key: int) -> Any:
        world().agree(_NEXT, numbers[key])
        return to_torch(reshard.gather_on_first(slices[key]))

    def replace(value: Any) -> Any:
        if id(value) not in own:
            return value if isinstance(value, torch.Tensor) else NotImplemented
        step = Step(fetch, id(value)) if id(value) in slices else Step(lambda: value.detach().clone())
        deferred = Deferred.of(step, value)
        return deferred.as_weight() if isinstance(value, torch.nn.Parameter) else deferred

    return Copier(replace)(model)


def _write(twin: Any, folder: str, write: Callable[[Any, str], object]) -> None:
    internals.intercept_writing_files(_save_file)
    written = set[str]()
    token = _written.set(written)
    try:
        with staged(folder) as staging, torch.no_grad():
            write(twin, staging)
            if others := {str(path) for path in Path(staging).rglob("*.safetensors")} - written:
                raise CheckpointError(
                    f"{type(twin).__name__} writes {os.path.basename(min(others))} in a way of its own; call its "
                    "save_pretrained inside sp.torch.gathered"
                )
    finally:
        _written.reset(token)


def _save_file(original: Callable[..., Any], tensors: dict[str, Any], filename: Any, metadata: Any = None) -> None:
    (original if _written.get() is None else write_tensors)(tensors, filename, metadata)


def write_tensors(tensors: dict[str, Any], path: Any, metadata: dict[str, str] | None) -> None:
    """Inside an export: writes a safetensors file, and holds only the tensors that come from the same weights."""
    by_sources: dict[Any, list[Entry]] = {}
    for name, tensor in tensors.items():
        entry = Entry.of(name, numpy_dtype(tensor.dtype, repr(name)), tuple(tensor.shape))
        by_sources.setdefault(_sources_of(tensor), []).append(entry)
    entries = in_file_order(entry for group in by_sources.values() for entry in group)
    with progress("exporting", sum(entry.nbytes for entry in entries)) as advance:
        write_file(os.fspath(path), entries, metadata or {}, _values([tensors[e.name] for e in entries]), advance)
    if (written := _written.get()) is not None:
        written.add(os.fspath(path))


def _sources_of(tensor: Any) -> Any:
    return tensor.step.sources if isinstance(tensor, Deferred) else None


def _values(tensors: list[Any]) -> Iterator[np.ndarray]:
    memo: Memo = {}
    sources = None
    for tensor in tensors:
        if _sources_of(tensor) != sources:
            memo, sources = {}, _sources_of(tensor)
        yield as_array((tensor.computed(memo) if sources else tensor).contiguous(), "a weight")
