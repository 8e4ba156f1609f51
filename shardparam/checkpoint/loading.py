"""`load`: each rank checks what it needs, all agree, and only then do parameters change."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from shardparam.base import allocation
from shardparam.base.casts import is_float
from shardparam.base.dtypes import FLOATS
from shardparam.base.errors import CheckpointError, WrongTypeError, check_flag
from shardparam.checkpoint import listing, manifest, pinning
from shardparam.checkpoint.catalog import Catalog, Files, Tensor, catalog_of
from shardparam.checkpoint.checks import blocks_to_check
from shardparam.checkpoint.contents import Contents, finish_saving, layout_record, without_collections
from shardparam.checkpoint.naming import Names, split_state_name
from shardparam.checkpoint.pinned_file import Replaced
from shardparam.checkpoint.quantized import Quantization
from shardparam.checkpoint.reading import Read, check_blocks, run_reads
from shardparam.comm.group import Details
from shardparam.layout.boxes import Box, whole
from shardparam.parameters.members import Members
from shardparam.parameters.parameter_tuple import ParameterTuple, as_tuple
from shardparam.parameters.variable import Variable
from shardparam.slices.interim import Use, torn_by
from shardparam.slices.link import note_written

_FRESH_STARTS = 6  # after a save has replaced the files


def _source(catalog: Catalog, names: Names, key: str, v: Variable, owner: Variable | None) -> tuple[Tensor | None, Box]:
    """The tensor that is stored as `key`, if there is one, and where this rank's slice lies in it."""
    record = catalog.manifest
    if not (record and key in record.layerwise):
        return names.find(key, (owner or v).slice, is_state=owner is not None), v.slices
    if not v.slice.placement.layerwise or (record.ranks, record.layerwise[key]) != (
        v.slice.world.size,
        layout_record(v),
    ):
        raise CheckpointError(
            f"{key!r} was saved layerwise_parallel, as {record.ranks} ranks' own copies with the layout "
            f"{record.layerwise[key]}; load it with that flag, rank count and layout, or take "
            f"{manifest.copy_name(key, 0)!r} from open_checkpoint"
        )
    return catalog.tensors.get(manifest.copy_name(key, v.slice.world.rank)), whole(v.slice_shape)


def _check_fits(catalog: Catalog, key: str, v: Variable, tensor: Tensor) -> None:
    is_copy = catalog.manifest and key in catalog.manifest.layerwise
    shape, dtype = v.slice_shape if is_copy else v.shape, tensor.entry.dtype
    if tensor.shape != shape:
        hint = "; for a transposed weight use open_checkpoint(path)[name].T" if tensor.shape[::-1] == shape else ""
        raise CheckpointError(f"{key!r} has the shape {shape}, but {catalog.path} holds {tensor.shape}{hint}")
    if dtype != v.dtype and (dtype.kind == "c" or (is_float(dtype) and v.dtype not in FLOATS)):
        advice = "a parameter cannot be complex" if dtype.kind == "c" else "declare it with a float dtype"
        raise CheckpointError(f"{key!r} is {v.dtype}, but {catalog.path} holds {dtype}; {advice}")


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


def _pin_one_save(contents: Contents, is_lazy: bool) -> pinning.Pinned:
    """Collective over the world: the same save on every rank, though a writer may be replacing it."""
    before = None
    for _ in range(pinning.ATTEMPTS):
        pinned = contents.together("opening", lambda: pinning.pin(contents.path, is_lazy))
        found = contents.world.collect("load: which save", pinned.fingerprint)
        if len(set(found)) == 1:
            return pinned
        if found == before:  # then no writer is to blame
            break
        before = found
    other = next(rank for rank, fingerprint in enumerate(found) if fingerprint != found[0])
    raise CheckpointError(
        f"ranks 0 and {other} find different saves at {contents.path}; it must be on a file system that they share"
    )


class _Load:
    """One save on its way into the variables."""

    def __init__(self, contents: Contents, catalog: Catalog, strict: bool, mapping: dict[str, str] | None) -> None:
        self.contents, self.catalog = contents, catalog
        self.missing: list[str] = []
        self.fresh: dict[Variable, np.ndarray] = {}  # for lazy variables, which stay lazy if anything fails
        self._to_fresh: list[Read] = []
        self._in_place: list[Read] = []
        self._masters: dict[Variable, tuple[np.ndarray, np.dtype]] = {}  # with the dtype of the weights beside them
        self._quantization, self._names = Quantization(catalog), (names := Names(catalog, mapping))
        self._asked = {names.stored(key, False) for key in contents.members.by_key}
        self._weights: dict[str, Tensor] = {}  # the stored float tensors, by the parameters' keys
        for key, v in contents.variables.items():
            self._plan(key, v)
        self.lacking = [names.stored(k, k in contents.state) for k in self.missing if k not in contents.optional]
        if strict and self.lacking:
            raise _lacking(self.catalog, self.lacking)
        if strict:
            names.check_architecture(contents.members)
        self.fingerprint = self.catalog.fingerprint()

    def _plan(self, key: str, v: Variable) -> None:
        contents, catalog, names = self.contents, self.catalog, self._names
        head, owners_key = split_state_name(key) if key in contents.state else ("", "")
        stored, owner = names.stored(key, bool(head)), contents.members.by_key.get(owners_key)
        (tensor, box), weight = _source(catalog, names, stored, v, owner), self._weights.get(owners_key)
        if weight and owner and key not in contents.optional:
            if head.endswith("/master.") and not tensor and weight.entry.bits > 16:  # that run needed no masters
                tensor = weight if weight.shape else weight.as_vector()
            elif head.endswith("/step.") and weight.entry.bits == 16 and owner.dtype.itemsize > 2:
                self._plan_master(owner, names.stored(f"{head.removesuffix('step.')}master.{owners_key}", True), weight)
        if tensor is None:
            self._quantization.refuse_packed(stored)
            self.missing.append(key)
            return
        if not head and is_float(tensor.entry.dtype):
            self._weights[key] = tensor
        scale = self._quantization.scale(tensor, v.dtype, self._asked)
        names.used.update(self._quantization.companions(tensor) if scale else ())
        _check_fits(catalog, stored, v, tensor)
        if v.is_init:
            self._in_place += tensor.reads(box, v.data, scale)
        else:
            self.fresh[v] = allocation.zeros(v.slice_shape, v.dtype)
            self._to_fresh += tensor.reads(box, self.fresh[v], scale)

    def _plan_master(self, v: Variable, stored: str, weight: Tensor) -> None:
        """A 16-bit run that goes on in wider floats takes its masters for the weights."""
        if v.is_local and (master := self._names.find(stored, v.slice, is_state=True)):
            out = allocation.zeros(v.slice_shape or (1,), v.dtype)
            self._to_fresh += master.reads(v.slices or whole((1,)), out)
            self._masters[v] = out.reshape(v.slice_shape), weight.entry.dtype

    def read(self) -> None:
        """Collective over the world. Nothing is overwritten before every rank has read all that it will write."""
        contents, world = self.contents, self.contents.world
        world.agree(f"load of the files {self.fingerprint}")  # a path on local disks may hold different models
        doubtful = [read for read in self._in_place if read.conversion.can_fail]
        plain = [read for read in self._in_place if not read.conversion.can_fail]
        begin = world.rank / world.size
        with contextlib.ExitStack() as guards:
            for file in (files := {read.file for read in self._in_place}):
                guards.enter_context(file.pinned.guarded())
            blocks = blocks_to_check(world.among(world.transport.neighbours), plain)

            def check() -> None:
                check_blocks(blocks)
                run_reads(doubtful, begin, trial=True)
                run_reads(self._to_fresh, begin)

            guarded = [file for file in files if file.pinned.is_guarded()]
            contents.together("checking", check)
            for file in guarded:
                file.was_checked = True
            try:
                contents.together("reading", lambda: run_reads(self._in_place, begin))
            except BaseException as error:
                for key, v in contents.variables.items():
                    if v.is_init and key not in self.missing:
                        v.slice.set_interim(torn_by("a load", error))
                raise

    def finish(self) -> None:
        """Collective over the world: mark what was loaded, and initialize the rest."""
        contents = self.contents
        missing = {contents.variables[key] for key in self.missing}
        for v, data in self.fresh.items():
            v.slice.adopt(data)
        for v, (master, narrow) in self._masters.items():  # one that does not round to its weight is stale
            np.copyto(v.data, master, where=master.astype(narrow) == v.data)
        for v in contents.variables.values():
            if v not in missing:
                v.slice.synced, v.slice.recipe = True, None
                v.slice.set_interim(None)
        note_written(slice for slice, v in zip(contents.members.slices, contents.members.variables) if v not in missing)
        if unset := [contents.variables[key] for key in self.missing if key not in contents.state]:
            ParameterTuple(unset).init_data()
        for stored in contents.stored:
            stored.after_load(missing)


def _read_one_save(contents: Contents, strict: bool, mapping: dict[str, str] | None, is_lazy: bool) -> _Load:
    """The ranks divide a checkpoint's headers among them, and each opens only those files and the ones it reads."""
    world, pinned = contents.world, _pin_one_save(contents, is_lazy)
    files, step = Files(pinned), world.size if pinned.manifest else 1  # other files may differ from host to host
    found = contents.together("listing", lambda: files.listing(range(world.rank % step, len(files.names), step)))
    found = world.agree("load: the listing", found, listing.combine) if pinned.manifest else found
    loading = contents.together("planning", lambda: _Load(contents, catalog_of(pinned, files, found), strict, mapping))
    loading.read()
    return loading


def _mapping(members: Members, stored_name: Any) -> dict[str, str]:
    if not callable(stored_name):
        raise WrongTypeError(
            f"stored_name is a function from a parameter's name to the stored one, not {stored_name!r}"
        )
    tied = (name for slice in members.slices if slice.link for name in slice.link.names.other_names(slice))
    mapping = {name: stored_name(name) for name in (*members.by_key, *tied)}
    for name, stored in mapping.items():
        if not isinstance(stored, str):
            raise WrongTypeError(f"stored_name gives {stored!r} for {name!r}; return a name, or the same one")
    return mapping


def load(
    path: Any, params: Any, optimizer: Any = None, strict: bool = True, stored_name: Callable[[str], str] | None = None
) -> Any:
    """Collective over the world: fill the parameters and optimizer state in place, and return the saved `extra`.

    Args:
        path: a checkpoint of any layout and rank count, a safetensors file, an index, or a folder of such files.
        params: a `ParameterTuple`, or a list of parameters.
        optimizer: an optimizer or average, or a list of them, whose state is loaded too.
        strict: if false, what the files lack is initialized, with a warning.
        stored_name: a function from a parameter's name to the one under which it and its state are stored.
    """
    members = as_tuple(params).members
    with members.world.operation, without_collections():
        finish_saving(members.world)
        contents = Contents("load", Use.REPLACE, path, members, optimizer)
        mapping = None if stored_name is None else _mapping(members, stored_name)
        details = contents.details + Details.of(f"{key!r} stored as {name!r}" for key, name in (mapping or {}).items())
        members.world.agree(f"load({contents.path!r}, strict={check_flag(strict, 'strict')})", details=details)
        for attempt in range(_FRESH_STARTS):
            with contextlib.suppress(Replaced):  # beside a busy writer, only holding all files at once is sure to work
                loading = _read_one_save(contents, strict, mapping, is_lazy=not attempt)
                break
        else:
            loading = _read_one_save(contents, strict, mapping, is_lazy=False)
        loading.finish()
        place, record, lacking = loading.catalog.path, loading.catalog.manifest, loading.lacking
        del loading
    if lacking:
        warnings.warn(f"{place} lacks {_list(lacking)}, which are initialized instead", stacklevel=2)
    return record.extra if record else None
