"""`load`: each rank checks what it needs, all agree, and only then do parameters change."""

import warnings
from typing import Any

import numpy as np

from shardparam.base.dtypes import FLOATS
from shardparam.base.errors import CheckpointError, check_flag
from shardparam.checkpoint import manifest
from shardparam.checkpoint.catalog import Catalog, open_catalog
from shardparam.checkpoint.contents import Contents, layout_record
from shardparam.checkpoint.reading import Read, plan_reads, run_reads
from shardparam.layout.boxes import whole
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.variable import Variable


def _reads_for(catalog: Catalog, key: str, v: Variable) -> list[Read] | None:
    """What fills this rank's slice, or `None` if the name is not stored."""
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
    return list(plan_reads(tensor.pieces, box))


def _list(names: list[str]) -> str:
    return ", ".join(map(repr, names[:20])) + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _lacking(catalog: Catalog, missing: list[str]) -> CheckpointError:
    first = missing[0]
    similar = [name for name in catalog.tensors if name.endswith("." + first) or first.endswith("." + name)]
    hint = (
        "leave out the optimizer" if first.startswith("optimizer/") else "`shardparam inspect` lists the stored names"
    )
    return CheckpointError(
        f"{catalog.path} lacks {_list(missing)}; {f'it has {similar[0]!r}' if similar else hint}, "
        "or pass strict=False to initialize what is missing"
    )


def load(path: Any, params: Any, optimizer: Any = None, strict: bool = True) -> Any:
    """Collective over the world: fill the parameters and optimizer state in place, and return the saved `extra`.

    `path` is a checkpoint of any layout and rank count, a safetensors file, or a folder of them.
    """
    contents = Contents("load", path, params, optimizer)
    contents.world.agree(f"load({contents.path!r}, strict={check_flag(strict, 'strict')})", details=contents.details)
    missing: list[str] = []
    fresh: dict[Variable, np.ndarray] = {}  # lazy variables are read as they are checked, into arrays not yet theirs
    in_place: list[tuple[Read, np.ndarray | None]] = []

    def check() -> Catalog:
        catalog = open_catalog(contents.path)
        first_pass: list[tuple[Read, np.ndarray | None]] = []
        for key, v in contents.variables.items():
            if (reads := _reads_for(catalog, key, v)) is None:
                missing.append(key)
            elif v.is_init:
                first_pass += [(read, None) for read in reads if catalog.manifest]
                in_place.extend((read, v.data) for read in reads)
            else:
                fresh[v] = np.empty(v.slice_shape, v.dtype)
                first_pass += [(read, fresh[v]) for read in reads]
        if missing and strict:
            raise _lacking(catalog, missing)
        run_reads(first_pass, verify=True)
        return catalog

    catalog = contents.together("checking", check)
    # A path on local disks may hold different saves on different hosts.
    contents.world.agree(f"load of the save {catalog.fingerprint}")
    contents.together("reading", lambda: run_reads(in_place, verify=False))
    for v, data in fresh.items():
        v._adopt(data)
    for key in contents.variables.keys() - set(missing):
        contents.variables[key]._synced = True
    if missing:
        ParameterTuple(contents.variables[key] for key in missing if key not in contents.state).init_data()
        warnings.warn(f"{catalog.path} lacks {_list(missing)}, which keep their initial values", stacklevel=2)
    return catalog.manifest.extra if catalog.manifest else None
