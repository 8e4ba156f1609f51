"""`load`: each rank checks what it needs, all agree, and only then do parameters change."""

import warnings
from typing import Any

import numpy as np

from shardparam.base import allocation
from shardparam.base.dtypes import FLOATS
from shardparam.base.errors import CheckpointError, check_flag
from shardparam.checkpoint import manifest
from shardparam.checkpoint.catalog import Catalog, Tensor, open_catalog
from shardparam.checkpoint.contents import Contents, layout_record
from shardparam.checkpoint.reading import Read, check_blocks, plan_reads, run_reads
from shardparam.checkpoint.sharing import blocks_to_check
from shardparam.layout.boxes import Box, whole
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.variable import Variable


def _source(catalog: Catalog, key: str, v: Variable) -> tuple[Tensor, Box] | None:
    """Where this rank's slice lies, or `None` if the name is not stored."""
    name, shape, box, record = key, v.shape, v.slices, catalog.manifest
    if record and key in record.layerwise:
        if not v._layerwise or (record.ranks, record.layerwise[key]) != (v._world.size, layout_record(v)):
            raise CheckpointError(
                f"{key!r} was saved layerwise_parallel, as {record.ranks} ranks' own copies with the layout "
                f"{record.layerwise[key]}; load it with that flag, rank count and layout, or take "
                f"{manifest.copy_name(key, 0)!r} from open_checkpoint"
            )
        name, shape, box = manifest.copy_name(key, v._world.rank), v.slice_shape, whole(v.slice_shape)
    if (tensor := catalog.tensors.get(name)) is None:
        return None
    if tensor.shape != shape:
        hint = "; for a transposed weight use open_checkpoint(path)[name].T" if tensor.shape[::-1] == shape else ""
        raise CheckpointError(f"{key!r} has the shape {shape}, but {catalog.path} holds {tensor.shape}{hint}")
    if not (np.can_cast(tensor.dtype, v.dtype) or (v.dtype in FLOATS and tensor.dtype in FLOATS)):
        raise CheckpointError(
            f"{key!r} is {v.dtype}, but {catalog.path} holds {tensor.dtype}; declare it with that dtype"
        )
    return tensor, box


def _list(names: list[str]) -> str:
    return ", ".join(map(repr, names[:20])) + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _lacking(catalog: Catalog, missing: list[str]) -> CheckpointError:
    first = missing[0]
    if first.startswith("optimizer/"):
        kinds = sorted({name.split("/")[1] for name in catalog.tensors if name.startswith("optimizer/")})
        if not kinds:
            return CheckpointError(
                f"{catalog.path} has no optimizer state; leave out the optimizer, or pass strict=False"
            )
        hint = f"it holds {' and '.join(kinds)} state; use the optimizer that was saved, leave it out"
    else:
        similar = [name for name in catalog.tensors if name.endswith("." + first) or first.endswith("." + name)]
        hint = f"it has {similar[0]!r}" if similar else "`shardparam inspect` lists the stored names"
    return CheckpointError(
        f"{catalog.path} lacks {_list(missing)}; {hint}, or pass strict=False to initialize what is missing"
    )


def load(path: Any, params: Any, optimizer: Any = None, strict: bool = True) -> Any:
    """Collective over the world: fill the parameters and optimizer state in place, and return the saved `extra`.

    `path` is a checkpoint of any layout and rank count, a safetensors file, or a folder of them.
    """
    contents = Contents("load", path, params, optimizer)
    contents.world.agree(f"load({contents.path!r}, strict={check_flag(strict, 'strict')})", details=contents.details)
    missing: list[str] = []
    fresh: dict[Variable, np.ndarray] = {}  # for lazy variables, which stay lazy if anything fails
    reads: list[Read] = []

    def required() -> list[str]:
        return [key for key in missing if key not in contents.optional]

    def plan() -> Catalog:
        catalog = open_catalog(contents.path)
        for key, v in contents.variables.items():
            if (source := _source(catalog, key, v)) is None:
                missing.append(key)
            else:
                out = v.data if v.is_init else fresh.setdefault(v, allocation.zeros(v.slice_shape, v.dtype))
                reads.extend(plan_reads(source[0].pieces, source[1], out, cached=v in fresh))
        if strict and required():
            raise _lacking(catalog, required())
        return catalog

    catalog = contents.together("planning", plan)
    # A path on local disks may hold different saves on different hosts.
    contents.world.agree(f"load of the save {catalog.fingerprint}")
    blocks = blocks_to_check(contents.world.among(contents.world.transport.neighbours), catalog.files, reads)
    contents.together("checking", lambda: check_blocks(blocks, keep=True))
    contents.together("reading", lambda: run_reads(reads, False, contents.world.rank / contents.world.size))
    for v, data in fresh.items():
        v._adopt(data)
    for key in contents.variables.keys() - set(missing):
        contents.variables[key]._synced, contents.variables[key]._meta = True, None
    for key in contents.state.keys() & missing:
        if contents.state[key].is_init:
            contents.state[key].data.fill(0)
    if unset := [contents.variables[key] for key in missing if key not in contents.state]:
        ParameterTuple(unset).init_data()
    if required():
        warnings.warn(f"{catalog.path} lacks {_list(required())}, which are initialized instead", stacklevel=2)
    return catalog.manifest.extra if catalog.manifest else None
