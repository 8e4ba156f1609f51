"""`Slice`: one rank's part of a global array, as a recipe or in memory."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from shardparam.base import allocation, ambient
from shardparam.base.casts import check_cast, check_values
from shardparam.base.dtypes import NAMES, as_array, as_dtype, as_global_array, float64
from shardparam.base.errors import WrongTypeError
from shardparam.comm.communicator import Communicator
from shardparam.init.initializer import FromArray, Initializer, Seeded, Site
from shardparam.init.meta import MetaTensor
from shardparam.init.streams import Stream, mix, stream_key
from shardparam.layout.boxes import Box, Shape, part, shape_of
from shardparam.layout.layout import Layout, as_layout
from shardparam.layout.placement import Placement
from shardparam.slices.interim import Interim, Use


class NameWatcher(Protocol):
    def outdate(self) -> None: ...


class Slice:
    # A plan that holds this slice's address, or depends on its name or placement, keeps its version. Each such change
    # brings a new one, so it outdates only the plans that use the slice.
    version: object = None
    recipe: MetaTensor | None = None  # a light one outlives `materialize`, for `preview`
    array: np.ndarray | None = None
    interim: Interim | None = None
    is_empty = False  # it has been given no value, so its shape is open
    is_named = True
    placed = False  # `init_data` has fixed the layout
    synced = False  # a tuple has made the replicas agree
    compared = False  # a reduction has checked that they do
    source = ""  # the save that its values came from, if they did
    fixed_by = ""  # why it cannot be moved, if it cannot
    follow: Callable[[], None] | None = None  # catches up with another library that uses the same memory
    _box: Box | None = None
    _watchers: "weakref.WeakSet[NameWatcher] | None" = None

    def __init__(self, name: str, world: Communicator, stream: Stream, dtype: np.dtype, placement: Placement) -> None:
        self.name, self.world, self.home = name, world, world.transport.home
        self.stream, self.dtype, self.placement = stream, dtype, placement

    def declare(self, value: Any, layout: Any) -> None:
        """Take the dtype and shape of a `MetaTensor`, or of a global array or a number, which is copied."""
        if isinstance(value, MetaTensor):
            self.recipe, shape = value, value.shape
            self.dtype = value.dtype if value.dtype in NAMES else as_dtype(value.dtype, repr(self.name))
        else:
            array = self._global_array(value)
            if array.dtype == float64 and isinstance(value, float | list | tuple) and not isinstance(value, np.generic):
                array = array.astype(ambient.current().default_dtype)
            shape, self.dtype = array.shape, array.dtype
            if layout is None:
                self.array = allocation.copied(array, array.dtype)
            else:
                self.recipe = MetaTensor(FromArray(array), shape, array.dtype)
        chosen = None if layout is None else self.checked_layout(layout, shape=shape)
        self.is_empty = False
        self.place(Placement(shape, self.world.size, chosen, self.placement.layerwise), self.array)

    def _global_array(self, value: Any) -> np.ndarray:
        if value is None or isinstance(value, bool | str | Initializer):
            raise WrongTypeError(
                f"{self.name!r} takes sp.initializer(init, shape), an array or a number as its value, not {value!r}"
            )
        return as_global_array(value, repr(self.name))

    def twin(self, name: str, array: np.ndarray | None) -> "Slice":
        """Another slice with the same placement, recipe and stream."""
        twin = Slice(name, self.world, self.stream, self.dtype, self.placement)
        twin.recipe, twin.array, twin.source, twin.version = self.recipe, array, self.source, object()
        twin.is_empty, twin.is_named, twin.placed, twin.synced = self.is_empty, self.is_named, self.placed, self.synced
        return twin

    # Where it lies

    @property
    def box(self) -> Box:
        if self._box is None:
            self._box = self.box_under(self.placement)
        return self._box

    @property
    def shape(self) -> Shape:
        return shape_of(self.box) if self.array is None else self.array.shape

    @property
    def replicas(self) -> tuple[int, ...]:
        return self.placement.replicas(self.world.rank)

    @property
    def declaration(self) -> str:
        """What all ranks must agree on."""
        return f"{NAMES[self.dtype]} {self.placement}"

    def checked_layout(self, layout: Any, rank: int | None = None, shape: Shape | None = None) -> Layout:
        shape = self.placement.shape if shape is None else shape
        try:
            return as_layout(layout, shape, self.world.rank if rank is None else rank)
        except ValueError as error:
            raise self._cannot_split(shape, error) from None

    def box_under(self, placement: Placement, rank: int | None = None) -> Box:
        """This rank's box, or that of a `rank` in a world of any size."""
        try:
            if rank is None and placement.layout:
                placement.layout.check_fills(self.world.size)
            return placement.box(self.world.rank if rank is None else rank)
        except ValueError as error:
            raise self._cannot_split(placement.shape, error) from None

    def _cannot_split(self, shape: Shape, error: ValueError) -> ValueError:
        return type(error)(f"cannot split {self.name!r} {shape}: {error}")

    def place(self, placement: Placement, array: np.ndarray | None) -> None:
        self.placement, self.array, self._box, self.version = placement, array, None, object()

    def rename(self, name: str, is_named: bool) -> None:
        self.name, self.is_named, self.version = name, is_named, object()
        for watcher in self._watchers or ():
            watcher.outdate()

    def watch_name(self, watcher: NameWatcher) -> None:
        self._watchers = self._watchers or weakref.WeakSet()
        self._watchers.add(watcher)

    # Whether it may be used

    def check_home(self) -> None:
        if self.home is not ambient.current():
            self.world.transport.check_home(repr(self.name))

    def check_use(self, use: Use, action: str) -> None:
        if self.interim:
            self.interim.check(use, action, self.name)

    def check_movable(self) -> None:
        if self.fixed_by:
            raise ValueError(f"{self.name!r} cannot be moved: {self.fixed_by}")

    def refuse_empty(self) -> None:
        if self.is_empty:
            raise ValueError(f"{self.name!r} has no dense value; assign its `data` or give it an initializer first")

    def values(self, action: str) -> np.ndarray:
        """The array, which must be in memory."""
        if self.array is None:
            raise RuntimeError(f"cannot {action} {self.name!r}: it has no values yet; call init_data() first")
        self.check_home()
        if self.follow:
            self.follow()
        return self.array

    # Its values

    def adopt(self, array: np.ndarray) -> None:
        """Take memory of the right shape and dtype as the values."""
        if array is not self.array:
            self.array, self.version = array, object()
        self.placed = True
        if self.recipe and not self.recipe.init.light:
            self.source, self.recipe = self.recipe.init.source, None

    def materialize(self) -> np.ndarray:
        array = self.make(self.placement, self.world.rank, self.box) if self.array is None else self.array
        self.adopt(array)
        return array

    def write(self, values: np.ndarray) -> None:
        """Overwrite the slice, in place if it is in memory."""
        self.check_home()
        check_values(values, self.dtype, repr(self.name))
        with self.home.owner.lock:
            self.check_use(Use.REPLACE, "change")
            if self.array is None:
                self.adopt(allocation.copied(values, self.dtype))
            else:
                np.copyto(self.values("change"), values, casting="unsafe")
            self.interim, self.source = None, ""

    def assign(self, value: Any) -> None:
        if value is self.array:
            return
        array = as_array(value, repr(self.name))
        if array.shape != self.shape:
            hint = "; use set_parameter_data for a global value" if array.shape == self.placement.shape else ""
            raise ValueError(f"{self.name!r} has the slice shape {self.shape}, not {array.shape}{hint}")
        self.write(array)

    def assign_global(self, value: Any) -> None:
        """Take this rank's part of a global array or `MetaTensor`."""
        given, shape = value if isinstance(value, MetaTensor) else self._global_array(value), self.placement.shape
        if given.shape != shape:
            hint = "; assign a slice to `data`" if given.shape == self.shape else ""
            raise ValueError(f"{self.name!r} has the global shape {shape}, not {given.shape}{hint}")
        self.check_use(Use.REPLACE, "change")
        if isinstance(given, MetaTensor):
            check_cast(given.dtype, self.dtype, repr(self.name))
            given.init.check(shape, self.dtype)
            self.recipe = MetaTensor(given.init, shape, self.dtype)
            if self.array is not None:
                self.write(self.make(self.placement, self.world.rank, self.box))
                self.adopt(self.array)
            return
        check_values(given, self.dtype, repr(self.name))  # all of it, so that every rank raises
        if self.array is not None:
            self.write(part(given, self.box))
        elif self.placement.layout is None:
            self.recipe = None
            self.place(self.placement, allocation.copied(part(given, self.box), self.dtype))
        else:
            self.recipe = MetaTensor(FromArray(given), shape, self.dtype)

    # Its random stream

    @property
    def origin(self) -> tuple[Stream, int | None]:
        """What decides the random values besides the initializer's law: the stream, and the initializer's own seed."""
        return self.stream, self.recipe.init.seed if self.recipe else None

    def take_origin(self, stream: Stream, seed: int | None) -> None:
        self.stream = stream
        if self.recipe and isinstance(init := self.recipe.init, Seeded) and init.seed != seed:
            self.recipe = MetaTensor(dataclasses.replace(init, seed=seed), self.placement.shape, self.dtype)

    def site(self, placement: Placement, rank: int) -> Site:
        key = stream_key(*self.origin)
        if placement.layout is not None:
            return Site(placement.shape, self.dtype, key, placement.layout.slice_index(rank))
        return Site(placement.shape, self.dtype, mix(key, "rank", rank) if placement.layerwise else key)

    def make(self, placement: Placement, rank: int, box: Box) -> np.ndarray:
        """A box of the recipe's values, as `rank` gets it under a placement."""
        assert self.recipe
        try:
            init = self.recipe.init
            return init.values(self.site(placement, rank) if init.keyed else Site(placement.shape, self.dtype), box)
        except Exception as error:
            error.add_note(f"while initializing {self.name!r}")
            raise
