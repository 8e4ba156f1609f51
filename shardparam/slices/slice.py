"""`Slice`: one rank's part of a global array, as a recipe or in memory."""

import dataclasses
from typing import Any

import numpy as np

from shardparam.base import allocation, ambient
from shardparam.base.casts import check_cast, check_values
from shardparam.base.dtypes import NAMES, as_array, as_dtype, as_global_array, float64
from shardparam.base.errors import WrongTypeError
from shardparam.comm.communicator import Communicator
from shardparam.init.initializer import FromArray, Initializer, Seeded, Site
from shardparam.init.meta import MetaTensor
from shardparam.init.streams import Stream, mix, stream_key
from shardparam.layout.boxes import Box, Shape, shape_of, view_of
from shardparam.layout.layout import Layout, as_layout
from shardparam.layout.placement import Placement, declared
from shardparam.slices.interim import GATHERED, Interim, Use
from shardparam.slices.link import Link, note_written


class Changes:
    """Counts the changes to the slices of one tuple, so that an edit outdates only the plans that use its slice."""

    __slots__ = ("interims", "is_wanted", "names", "places", "settings")

    def __init__(self) -> None:
        self.places = 0  # in placement, memory or name, on which plans depend
        self.names = self.interims = 0
        self.settings = 0  # in what their parameters ask of an optimizer
        self.is_wanted = True

    def note(self, places: int = 0, names: int = 0, interims: int = 0, settings: int = 0) -> None:
        self.places += places
        self.names += names
        self.interims += interims
        self.settings += settings

    def close(self) -> None:
        """Lets the slices forget it, since its tuple is gone."""
        self.is_wanted = False


class Slice:
    """One rank's values of a global array under a placement. Anyone may read its fields; only its methods set them."""

    # A step visits thousands of these, and slots keep each in a few cache lines.
    __slots__ = (
        "_box",
        "_fixed_by",
        "_watchers",
        "array",
        "compared",
        "dtype",
        "home",
        "interim",
        "is_empty",
        "is_named",
        "link",
        "name",
        "placed",
        "placement",
        "recipe",
        "source",
        "stands_in_for",
        "stream",
        "synced",
        "world",
    )

    def __init__(
        self,
        name: str,
        world: Communicator,
        stream: Stream,
        dtype: np.dtype,
        placement: Placement,
        recipe: MetaTensor | None = None,
        is_named: bool = True,
    ) -> None:
        self.name, self.is_named, self.world, self.home = name, is_named, world, world.transport.home
        self.stream, self.dtype, self.placement = stream, dtype, placement
        self.recipe = recipe  # a light one outlives `materialize`, for `preview`
        self.array: np.ndarray | None = None
        self.interim: Interim | None = None
        self.is_empty = False  # it has been given no value, so its shape is open
        self.placed = False  # `init_data` has fixed the layout
        self.synced = False  # a tuple has made the replicas agree
        self.compared = False  # a reduction has checked that they do
        self.source = ""  # the save that its values came from, if they did
        self.link: Link | None = None
        self.stands_in_for: Slice | None = None  # inside `gathered`
        self._fixed_by = ""  # why it cannot be moved, if it cannot
        self._watchers: tuple[Changes, ...] = ()
        self._box: Box | None = None

    def report_to(self, changes: Changes) -> None:
        watchers = self._watchers
        self._watchers = (*(other for other in watchers if other.is_wanted), changes) if watchers else (changes,)

    def report(self, **counts: int) -> None:
        """Tells the tuples that hold it of a change. The counts are those of `Changes`."""
        for changes in self._watchers:
            changes.note(**counts)

    def declare(self, value: Any, layout: Any) -> None:
        """Take the dtype and shape of a `MetaTensor`, or of a global array or a number, which is copied."""
        if isinstance(value, MetaTensor):
            self.recipe, shape = value, value.shape
            self.dtype = value.dtype if value.dtype in NAMES else as_dtype(value.dtype, repr(self.name))
        else:
            array = self._global_array(value)
            if array.dtype == float64 and isinstance(value, float | list | tuple) and not isinstance(value, np.generic):
                check_values(array, ambient.current().default_dtype, repr(self.name))
                array = array.astype(ambient.current().default_dtype)
            shape, self.dtype = array.shape, array.dtype
            if layout is None:
                self.array = allocation.copied(array, array.dtype)
            else:
                self.recipe = MetaTensor(FromArray(array), shape, array.dtype)
        chosen = None if layout is None else self.checked_layout(layout, shape=shape)
        self.is_empty = False
        self.place(declared(shape, self.world.size, chosen, self.placement.layerwise), self.array)

    def _global_array(self, value: Any) -> np.ndarray:
        if value is None or isinstance(value, bool | str | Initializer):
            raise WrongTypeError(
                f"{self.name!r} takes sp.initializer(init, shape), an array or a number as its value, not {value!r}"
            )
        return as_global_array(value, repr(self.name))

    def declare_empty(self, dtype: np.dtype) -> None:
        """Has no dense value for now, so that its shape is open."""
        self.is_empty, self.dtype = True, dtype

    def twin(self, name: str, array: np.ndarray | None) -> Slice:
        """Another slice with the same placement, recipe and stream."""
        twin = Slice(name, self.world, self.stream, self.dtype, self.placement, self.recipe, self.is_named)
        twin.array, twin.source = array, self.source
        twin.is_empty, twin.placed, twin.synced = self.is_empty, self.placed, self.synced
        return twin

    def stand_in_for(self, outer: Slice, gathered: Placement | None) -> None:
        """Makes a twin the slice that a `gathered` block shows: under a `gathered` placement, or the same one."""
        self.stands_in_for, self.interim = outer, GATHERED
        self.compared = outer.compared or gathered is not None  # gathered copies are made from the same pieces
        if gathered:
            self.place(gathered, None)

    def show(self, array: np.ndarray | None) -> None:
        """Gives a stand-in its gathered values for a while."""
        self.array = array

    def tie(self, link: Link, reason_to_stay: str) -> None:
        """Makes it a tensor of another library's model."""
        self.link = link
        self.fix(reason_to_stay)

    def fix(self, reason: str) -> None:
        """Refuses all moves to another layout from now on."""
        self._fixed_by = reason

    # What is known of its replicas

    def mark_synced(self) -> None:
        self.synced = True

    def mark_compared(self) -> None:
        self.compared = True

    def mark_loaded(self) -> None:
        """Its values are a checkpoint's, which all replicas have read."""
        self.synced, self.recipe = True, None
        self.set_interim(None)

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
    def is_local(self) -> bool:
        layout = self.placement.layout
        return layout is None or layout.holds(self.world.rank)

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
        if placement.layerwise != self.placement.layerwise:
            self.synced = self.compared = False
        self.placement, self.array, self._box = placement, array, None
        if self._watchers:
            self.report(places=1)

    def mark_placed(self) -> None:
        """From now on only `reshard` changes its layout."""
        self.placed = True

    def rename(self, name: str, is_named: bool) -> None:
        self.name, self.is_named = name, is_named
        self.report(places=1, names=1)

    # Whether it may be used

    def check_home(self) -> None:
        if self.home is not ambient.current():
            self.world.transport.check_home(repr(self.name))

    def check_use(self, use: Use, action: str) -> None:
        if self.interim:
            self.interim.check(use, action, self.name)

    def set_interim(self, interim: Interim | None) -> None:
        if interim is not self.interim:
            self.interim = interim
            self.report(interims=1)

    def check_movable(self) -> None:
        if self._fixed_by:
            raise ValueError(f"{self.name!r} cannot be moved: {self._fixed_by}")

    def refuse_empty(self) -> None:
        if self.is_empty:
            raise ValueError(f"{self.name!r} has no dense value; assign its `data` or give it an initializer first")

    def values(self, action: str) -> np.ndarray:
        """The array, which must be in memory."""
        if self.array is None:
            raise RuntimeError(f"cannot {action} {self.name!r}: it has no values yet; call init_data() first")
        self.check_home()
        if self.link:
            self.link.follow(self)
        return self.array

    def lend(self) -> np.ndarray | None:
        """The array for the program, which may keep it and write to it at any time."""
        self.check_home()
        if self.link:
            self.link.lend(self)
        return self.array

    # Its values

    def adopt(self, array: np.ndarray) -> None:
        """Take memory of the right shape and dtype as the values."""
        if array is not self.array:
            self.array = array
            self.report(places=1)
            if self.link:
                self.link.adopted(self)
        self.placed = True
        if self.recipe and not self.recipe.init.light:
            self.source, self.recipe = self.recipe.init.source, None

    def borrow(self, array: np.ndarray) -> None:
        """Takes another library's memory as the values, in place of a recipe."""
        self.recipe = None
        self.adopt(array)

    def materialize(self) -> np.ndarray:
        array = self.make(self.placement, self.world.rank, self.box) if self.array is None else self.array
        self.adopt(array)
        return array

    def write(self, values: np.ndarray) -> None:
        """Overwrite the slice, in place if it is in memory."""
        self.check_home()
        check_values(values, self.dtype, repr(self.name))
        with self.home.owner.assigning():
            self.check_use(Use.REPLACE, "change")
            if self.array is None:
                self.adopt(allocation.copied(values, self.dtype))
            else:
                np.copyto(self.values("change"), values, casting="unsafe")
            self.source = ""
            self.set_interim(None)
            if self.link:
                self.link.written([self])

    def assign(self, value: Any) -> None:
        if value is self.array:  # as in `p.data -= ...`
            note_written([self])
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
            self.write(view_of(given, self.box))
        elif self.placement.layout is None:
            self.recipe = None
            self.place(self.placement, allocation.copied(view_of(given, self.box), self.dtype))
            if self.link:
                self.link.adopted(self)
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
        if placement.layout and not placement.layout.holds(rank):
            return np.empty(shape_of(box), self.dtype)
        try:
            init = self.recipe.init
            return init.values(self.site(placement, rank) if init.keyed else Site(placement.shape, self.dtype), box)
        except Exception as error:
            error.add_note(f"while initializing {self.name!r}")
            raise
