"""`load`: the ranks open one save, each plans and checks its reads, and only when all agree do variables change."""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from shardparam.base import allocation
from shardparam.base.casts import is_float
from shardparam.base.dtypes import FLOATS
from shardparam.base.errors import CheckpointError, WrongTypeError, check_flag
from shardparam.base.progress import Advance, progress
from shardparam.base.text import first_few
from shardparam.checkpoint.contents import Contents, finish_background_save, paused_garbage_collection
from shardparam.checkpoint.disk.held_file import Replaced
from shardparam.checkpoint.format.manifest import layout_record
from shardparam.checkpoint.format.names import STATE_PREFIX, layerwise_copy, split_state_name
from shardparam.checkpoint.format.safetensors_file import BLOCK_BYTES
from shardparam.checkpoint.reading import pieces
from shardparam.checkpoint.reading.catalog import Catalog, Tensor
from shardparam.checkpoint.reading.converted import Converted
from shardparam.checkpoint.reading.matching import Matcher
from shardparam.checkpoint.reading.reads import Block, Read, check_blocks, check_reads, divide_blocks, run_reads
from shardparam.checkpoint.reading.source import ATTEMPTS, Source, open_source
from shardparam.comm.group import Details
from shardparam.layout.boxes import Shape, whole
from shardparam.parameters.members import Members
from shardparam.parameters.parameter_tuple import ParameterTuple, as_tuple
from shardparam.parameters.variable import Variable
from shardparam.slices.interim import Use, torn_by
from shardparam.slices.link import by_link, note_written

_FRESH_STARTS = 6  # after a save has replaced the files
_MOST_NAMES_SHOWN = 20


def load(
    path: Any, params: Any, optimizer: Any = None, strict: bool = True, stored_name: Callable[[str], str] | None = None
) -> Any:
    """Collective over the world: fill the parameters and optimizer state in place, and return the saved `extra`.

    Args:
        path: a checkpoint of any layout and rank count, a safetensors file, an index, or a folder of such files.
        params: a `ParameterTuple`, or a list of parameters.
        optimizer: an optimizer or average, or a list of them, whose state is loaded too.
        strict: if false, what the files lack is initialized, with a warning, and what a module lacks is passed over.
        stored_name: a function from a parameter's name to the one under which it and its state are stored.
    """
    members = as_tuple(params).members
    with members.world.operation, paused_garbage_collection():
        finish_background_save(members.world)
        contents = Contents("load", Use.REPLACE, path, members, optimizer)
        mapping = None if stored_name is None else _mapping(members, stored_name)
        details = contents.details + Details.of(f"{key!r} stored as {name!r}" for key, name in (mapping or {}).items())
        members.world.agree(f"load({contents.path!r}, strict={check_flag(strict, 'strict')})", details=details)
        extra, warning = _load(contents, strict, mapping)  # whose many objects are freed before collections resume
    if warning:
        warnings.warn(warning, stacklevel=2)
    return extra


def _mapping(members: Members, stored_name: Any) -> dict[str, str]:
    """The stored name for each of the parameters' own, those of ties included."""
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


def _load(given: Contents, strict: bool, mapping: dict[str, str] | None) -> tuple[Any, str | None]:
    """Collective over the world: load one save, and return its `extra` and what to warn of."""

    def attempt(is_lazy: bool) -> tuple[Any, str | None]:
        source = _open_one_save(given, is_lazy)
        contents = given.for_settings(source.manifest.decoded_settings if source.manifest else list)
        listing = _list_together(contents, source)
        plan = contents.together("planning", lambda: _Plan(contents, Catalog(source, listing), strict, mapping))
        plan.read()
        plan.finish()
        return plan.extra, plan.warning

    for number in range(_FRESH_STARTS):
        with contextlib.suppress(Replaced):  # beside a busy writer, only holding all files at once is sure to work
            return attempt(is_lazy=number == 0)
    return attempt(is_lazy=False)


def _open_one_save(contents: Contents, is_lazy: bool) -> Source:
    """Collective over the world: the same save on every rank, though a writer may be replacing it."""
    before = None
    for _ in range(ATTEMPTS):
        source = contents.together("opening", lambda: open_source(contents.path, is_lazy))
        digests = contents.world.collect("load: which save", source.manifest_digest())
        if len(set(digests)) == 1:
            return source
        if digests == before:  # then no writer is to blame
            break
        before = digests
    other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
    raise CheckpointError(
        f"ranks 0 and {other} find different saves at {contents.path}; it must be on a file system that they share"
    )


def _list_together(contents: Contents, source: Source) -> pieces.Listing:
    """Collective over the world: list all the pieces. The ranks divide a checkpoint's headers among them."""
    world, numbers = contents.world, range(len(source.names))
    if source.manifest is None:  # other files may differ from host to host
        return contents.together("listing", lambda: pieces.list_pieces(source, numbers))
    mine = contents.together("listing", lambda: pieces.list_pieces(source, numbers[world.rank :: world.size]))
    return world.agree("load: the listing", mine, pieces.combine)


class _Plan:
    """The reads that bring one save into this rank's variables. Making it changes nothing.

    Attributes:
        extra: what the load returns.
        warning: says what the files lack, if anything.
    """

    def __init__(self, contents: Contents, catalog: Catalog, strict: bool, mapping: dict[str, str] | None) -> None:
        self._contents, self._catalog = contents, catalog
        self._matcher = Matcher(catalog, mapping, contents.members.links)
        self._missing: list[str] = []  # keys
        self._fresh: dict[Variable, np.ndarray] = {}  # for lazy variables, which stay lazy if anything fails
        self._to_fresh: list[Read] = []  # into memory that nobody sees yet
        self._in_place: list[Read] = []
        self._converted: dict[Variable, Converted] = {}
        self._masters: dict[Variable, tuple[np.ndarray, np.dtype]] = {}  # with the dtype of the weights beside them
        self._weights: dict[str, Tensor] = {}  # the stored float tensors, by the parameters' keys
        self._asked = {self._matcher.stored_name(key) for key in contents.members.by_key}
        for key, v in contents.members.by_key.items():
            self._add_parameter(key, v)
        for key, v in contents.state.items():
            self._add_state(key, v)
        required = [key for key in self._missing if key not in contents.optional and not self._may_lack(key)]
        lacking = [self._matcher.stored_name(key, key in contents.state) for key in required]
        if strict and lacking:
            raise _lacking_error(catalog, lacking)
        if strict:
            self._matcher.check_architecture(contents.members)
        missing = set(self._missing)
        for link, its in by_link(v.slice for key, v in contents.members.by_key.items() if key not in missing).items():
            link.check_load(its)
        self.warning = f"{catalog.path} lacks {_quoted(lacking)}, which are initialized instead" if lacking else None
        self.extra = catalog.manifest.decoded_extra() if catalog.manifest else None
        self._digest = catalog.source.values_digest()

    def _may_lack(self, key: str) -> bool:
        link = self._contents.variables[key].slice.link
        return bool(link and self._catalog.manifest is None and link.names.may_lack(key))

    def _add_parameter(self, key: str, v: Variable) -> None:
        stored = self._matcher.stored_name(key)
        tensor = self._layerwise_copy(stored, v) or self._matcher.find_parameter(key, v.slice)
        if isinstance(tensor, Converted):
            self._add_converted(stored, v, tensor)
            return
        self._add(key, stored, v, tensor)
        if tensor and is_float(tensor.dtype):
            self._weights[key] = tensor

    def _add_converted(self, stored: str, v: Variable, tensor: Converted) -> None:
        _check_fits(self._catalog, stored, tensor, v.shape, v.dtype)
        for source in tensor.sources:
            self._matcher.note_used(self._catalog.quantization.companions(source.name))
        self._converted[v] = tensor
        if not v.is_init:
            self._fresh[v] = allocation.zeros(v.slice_shape, v.dtype)

    def _add_state(self, key: str, v: Variable) -> None:
        (slot, owners_key), stored = split_state_name(key), self._matcher.stored_name(key, is_state=True)
        owner, weight = self._contents.members.by_key.get(owners_key), self._weights.get(owners_key)
        tensor = self._layerwise_copy(stored, v) or self._matcher.find_state(key, (owner or v).slice)
        if weight and owner and key not in self._contents.optional:
            if slot.endswith("/master.") and not tensor and weight.entry.bits > 16:  # that run needed no masters
                tensor = weight if weight.shape else weight.as_vector()
            elif slot.endswith("/step.") and weight.entry.bits == 16 and owner.dtype.itemsize > 2:
                self._add_master(f"{slot.removesuffix('step.')}master.{owners_key}", owner, weight)
        self._add(key, stored, v, tensor)

    def _layerwise_copy(self, stored: str, v: Variable) -> Tensor | None:
        """This rank's copy, if the name was saved layerwise."""
        record, world = self._catalog.manifest, v.slice.world
        if not record or stored not in record.layerwise:
            return None
        saved_as = (record.ranks, record.layerwise[stored])
        if not v.slice.placement.layerwise or saved_as != (world.size, layout_record(v.layout)):
            raise CheckpointError(
                f"{stored!r} was saved layerwise_parallel, as {record.ranks} ranks' own copies with the layout "
                f"{record.layerwise[stored]}; load it with that flag, rank count and layout, or take "
                f"{layerwise_copy(stored, 0)!r} from open_checkpoint"
            )
        return self._catalog.tensors.get(layerwise_copy(stored, world.rank))

    def _add_master(self, key: str, v: Variable, weight: Tensor) -> None:
        """A 16-bit run that goes on in wider floats takes its masters for the weights."""
        if v.is_local and (master := self._matcher.find_state(key, v.slice)):
            out = allocation.zeros(v.slice_shape or (1,), v.dtype)
            self._to_fresh += master.reads(out, v.slices or whole((1,)))
            self._masters[v] = out.reshape(v.slice_shape), weight.dtype

    def _add(self, key: str, stored: str, v: Variable, tensor: Tensor | None) -> None:
        """Plan the reads of a variable from its tensor, which is the whole, or a layerwise copy of the slice."""
        quantization = self._catalog.quantization
        if tensor is None:
            quantization.refuse_packed(stored)
            self._missing.append(key)
            return
        if scale := quantization.scale(tensor.name, v.dtype, self._asked):
            self._matcher.note_used(quantization.companions(tensor.name))
        is_copy = self._catalog.manifest and stored in self._catalog.manifest.layerwise
        _check_fits(self._catalog, stored, tensor, v.slice_shape if is_copy else v.shape, v.dtype)
        box = whole(v.slice_shape) if is_copy else v.slices
        if v.is_init:
            self._in_place += tensor.reads(v.slice.values("load"), box, scale)
        else:
            self._fresh[v] = allocation.zeros(v.slice_shape, v.dtype)
            self._to_fresh += tensor.reads(self._fresh[v], box, scale)

    def read(self) -> None:
        """Collective over the world: run the reads. Nothing is overwritten before every rank has checked all of its."""
        contents, world = self._contents, self._contents.world
        world.agree(f"load of the files {self._digest}")  # a path on local disks may hold different models
        plain = [read for read in self._in_place if not read.conversion.can_fail]
        files, begin = {read.file for read in self._in_place}, world.rank / world.size
        with contextlib.ExitStack() as held:
            for file in files:
                held.enter_context(file.held.leased())
            blocks = divide_blocks(world.among(world.transport.neighbours), plain)
            advance = held.enter_context(progress("loading", self._nbytes() + len(blocks) * BLOCK_BYTES, world.rank))
            leased = [file for file in files if file.held.is_leased()]
            contents.together("checking", lambda: self._check(blocks, begin, advance))
            for file in leased:
                file.trust()
            try:
                contents.together("reading", lambda: self._overwrite(begin, advance))
            except BaseException as error:
                for key, v in contents.variables.items():
                    if v.is_init and key not in self._missing:
                        v.slice.set_interim(torn_by("a load", error))
                raise

    def _nbytes(self) -> int:
        converted = sum(math.prod(v.slice_shape) * v.dtype.itemsize for v in self._converted)
        return converted + sum(read.target.nbytes for read in (*self._to_fresh, *self._in_place))

    def _check(self, blocks: list[Block], begin: float, advance: Advance) -> None:
        """Raises whatever overwriting would, and fills the memory that nobody sees yet."""
        check_blocks(blocks, advance)
        check_reads([read for read in self._in_place if read.conversion.can_fail], begin)
        run_reads(self._to_fresh, begin, advance)
        for v, tensor in self._converted.items():
            if v in self._fresh:
                tensor.read_into(self._fresh[v], v.slices)
                advance(self._fresh[v].nbytes)
            elif tensor.can_fail(v.dtype):
                tensor.read(v.slices, v.dtype)

    def _overwrite(self, begin: float, advance: Advance) -> None:
        run_reads(self._in_place, begin, advance)
        for v, tensor in self._converted.items():
            if v not in self._fresh:
                tensor.read_into(values := v.slice.values("load"), v.slices)
                advance(values.nbytes)

    def finish(self) -> None:
        """Collective over the world: mark what was loaded, and initialize the rest."""
        contents = self._contents
        missing = {contents.variables[key] for key in self._missing}
        for v, data in self._fresh.items():
            v.slice.adopt(data)
        for v, (master, narrow) in self._masters.items():  # one that does not round to its weight is stale
            data = v.slice.values("load")
            np.copyto(data, master, where=master.astype(narrow) == data)
        for v in contents.variables.values():
            if v not in missing:
                v.slice.mark_loaded()
        note_written(slice for slice, v in zip(contents.members.slices, contents.members.variables) if v not in missing)
        if unset := [contents.variables[key] for key in self._missing if key not in contents.state]:
            ParameterTuple(unset).init_data()
        for stored in contents.stored_states:
            stored.after_load(missing)


def _check_fits(catalog: Catalog, name: str, tensor: Tensor | Converted, shape: Shape, dtype: np.dtype) -> None:
    if tensor.shape != shape:
        hint = "; for a transposed weight use open_checkpoint(path)[name].T" if tensor.shape[::-1] == shape else ""
        raise CheckpointError(f"{name!r} has the shape {shape}, but {catalog.path} holds {tensor.shape}{hint}")
    stored = tensor.dtype
    if stored != dtype and (stored.kind == "c" or (is_float(stored) and dtype not in FLOATS)):
        advice = "a parameter cannot be complex" if stored.kind == "c" else "declare it with a float dtype"
        raise CheckpointError(f"{name!r} is {dtype}, but {catalog.path} holds {stored}; {advice}")


def _quoted(names: list[str]) -> str:
    return first_few([repr(name) for name in names], _MOST_NAMES_SHOWN)


def _lacking_error(catalog: Catalog, lacking: list[str]) -> CheckpointError:
    """The error for stored names that a strict load needs, with a guess at the mistake."""
    first = lacking[0]
    if first.startswith(STATE_PREFIX):
        kinds = sorted({name.split("/")[1] for name in catalog.tensors if name.startswith(STATE_PREFIX)})
        if not kinds:
            return CheckpointError(
                f"{catalog.path} has no optimizer state; leave out the optimizer, or pass strict=False"
            )
        hint = f"it holds {' and '.join(kinds)} state; use the optimizer that was saved, leave it out"
    else:
        similar = [name for name in catalog.tensors if name.endswith("." + first) or first.endswith("." + name)]
        hint = f"it has {similar[0]!r}" if similar else "`shardparam inspect` lists the stored names"
    return CheckpointError(
        f"{catalog.path} lacks {_quoted(lacking)}; {hint}, or pass strict=False to initialize what is missing"
    )
