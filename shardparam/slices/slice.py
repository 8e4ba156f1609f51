"""`Sharded`: one rank's slice of a global array, lazy or in memory."""

import dataclasses
from typing import Any

import numpy as np

from shardparam.base import allocation, ambient
from shardparam.base.casts import check_cast, check_values
from shardparam.base.dtypes import NAMES, as_array, as_dtype, as_global_array, float64
from shardparam.base.errors import WrongTypeError
from shardparam.init.initializer import FromArray, Initializer, Seeded, Site
from shardparam.init.meta import MetaTensor
from shardparam.init.streams import Stream, mix, next_stream, stream_key
from shardparam.layout.boxes import Box, Shape, part, shape_of, whole
from shardparam.layout.layout import Layout, as_layout, replicated
from shardparam.runtime.world import world
from shardparam.slices.interim import Interim, Use


class _Edits:
    """Counts the changes that outdate a cached plan: to any variable's name, layout, flags or memory."""

    count = 0


edits = _Edits()


class Sharded:
    _name: str
    _layerwise = False
    _layout: Layout | None = None
    _meta: MetaTensor | None = None  # the recipe; a light one outlives `init_data`, for `preview`
    _data: np.ndarray | None = None
    _box: Box | None = None  # caches `slices`
    _placed = False  # `init_data` has fixed the layout
    _synced = False  # a tuple has made the replicas agree
    _interim: Interim | None = None
    _source = ""  # the save that its values came from, until a tuple has compared that

    def __init__(self, value: Any, layout: Any) -> None:
        self._world = world()
        self._home = self._world.transport.home
        self._stream = next_stream(self._name)
        self._declare(value, layout)

    def _declare(self, value: Any, layout: Any) -> None:
        if isinstance(value, MetaTensor):
            self._meta, self._shape = value, value.shape
            self._dtype = value.dtype if value.dtype in NAMES else as_dtype(value.dtype, repr(self._name))
        else:
            array = self._global_array(value)
            if array.dtype == float64 and isinstance(value, float | list | tuple) and not isinstance(value, np.generic):
                array = array.astype(ambient.current().default_dtype)
            self._shape, self._dtype = array.shape, array.dtype
            if layout is None:
                self._data = allocation.copied(array, array.dtype)
            else:
                self._meta = MetaTensor(FromArray(array), array.shape, array.dtype)
        if layout is not None:
            self._layout = self._checked(layout)

    def _global_array(self, value: Any) -> np.ndarray:
        if value is None or isinstance(value, bool | str | Initializer):
            raise WrongTypeError(
                f"{self._name!r} takes sp.initializer(init, shape), an array or a number as its value, not {value!r}"
            )
        return as_global_array(value, repr(self._name))

    def _cannot_split(self, error: ValueError) -> ValueError:
        return type(error)(f"cannot split {self._name!r} {self._shape}: {error}")

    def _checked(self, layout: Any, rank: int | None = None) -> Layout:
        try:
            return as_layout(layout, self._shape, self._world.rank if rank is None else rank)
        except ValueError as error:
            raise self._cannot_split(error) from None

    def _check_home(self) -> None:
        if self._home is not ambient.current():
            self._world.transport.check_home(repr(self._name))

    @property
    def shape(self) -> Shape:
        """The global shape."""
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def layout(self) -> Layout | None:
        return self._layout

    @property
    def _placement(self) -> Layout:
        return self._layout or replicated(self._world.size, len(self._shape))

    @property
    def _replicas(self) -> tuple[int, ...]:
        return (self._world.rank,) if self._layerwise else self._placement.replicas(self._world.rank)

    def _box_in(self, layout: Layout | None, rank: int | None = None) -> Box:
        """This rank's box, or that of a `rank` in a world of any size."""
        if layout is None:
            return whole(self._shape)
        try:
            if rank is None:
                layout.check_fills(self._world.size)
            return layout.slices(self._shape, self._world.rank if rank is None else rank)
        except ValueError as error:
            raise self._cannot_split(error) from None

    @property
    def slices(self) -> Box:
        """This rank's box of the global array."""
        if self._box is None:
            self._box = self._box_in(self._layout)
        return self._box

    @property
    def slice_shape(self) -> Shape:
        return shape_of(self.slices) if self._data is None else self._data.shape

    @property
    def is_init(self) -> bool:
        """Whether this rank's values are in memory."""
        return self._data is not None

    @property
    def sliced(self) -> bool:
        """Whether `data` is a slice that a layout has cut."""
        return self._data is not None and self._layout is not None and self._layout.copies < self._layout.size

    @property
    def is_distributed(self) -> bool:
        """Whether ranks hold different values."""
        return self._placement.size > (1 if self._layerwise else self._placement.copies)

    @property
    def init_mode(self) -> Initializer | None:
        """The initializer that is still to run."""
        return self._meta.init if self._meta and self._data is None else None

    def _assign(self, value: Any) -> None:
        if value is self._data:
            return
        array = as_array(value, repr(self._name))
        if array.shape != self.slice_shape:
            hint = "; use set_parameter_data for a global value" if array.shape == self._shape else ""
            raise ValueError(f"{self._name!r} has the slice shape {self.slice_shape}, not {array.shape}{hint}")
        self._write(array)

    def _write(self, values: np.ndarray) -> None:
        self._check_home()
        check_values(values, self._dtype, repr(self._name))
        self._check_use(Use.REPLACE, "change")
        if self._data is None:
            self._adopt(allocation.copied(values, self._dtype))
        else:
            np.copyto(self._data, values, casting="unsafe")
        if self._interim:
            self._set_interim(None)

    def _check_use(self, use: Use, action: str) -> None:
        if self._interim:
            self._interim.check(use, action, self._name)

    def _set_interim(self, interim: Interim | None) -> None:
        self._interim = interim
        edits.count += 1

    def _adopt(self, data: np.ndarray) -> None:
        self._data, self._placed = data, True
        if self._meta and not self._meta.init.light:
            self._meta, self._source = None, self._meta.init.source

    def _array(self, action: str) -> np.ndarray:
        if self._data is None:
            raise RuntimeError(f"cannot {action} {self._name!r}: it has no values yet; call init_data() first")
        self._check_home()
        return self._data

    def set_parameter_data(self, value: Any) -> None:
        """Take this rank's slice of a global array or `MetaTensor`; in place if it is in memory."""
        given = value if isinstance(value, MetaTensor) else self._global_array(value)
        if given.shape != self._shape:
            hint = "; assign a slice to `data`" if given.shape == self.slice_shape else ""
            raise ValueError(f"{self._name!r} has the global shape {self._shape}, not {given.shape}{hint}")
        if not isinstance(given, MetaTensor):
            check_values(given, self._dtype, repr(self._name))
        if isinstance(given, MetaTensor):
            check_cast(given.dtype, self._dtype, repr(self._name))
            self._meta = MetaTensor(given.init, self._shape, self._dtype)
            if self._data is not None:
                self._write(self._make(self._layout, self._world.rank, self.slices))
                self._adopt(self._data)
        elif self._data is not None:
            self._write(part(given, self.slices))
        elif self._layout is None:
            self._data, self._meta = allocation.copied(given, self._dtype), None
        else:
            self._meta = MetaTensor(FromArray(given), self._shape, self._dtype)

    @property
    def _origin(self) -> tuple[Stream, int | None]:
        """What decides the random values besides the initializer's law: the stream, and the initializer's own seed."""
        return self._stream, self._meta.init.seed if self._meta else None

    def _take_origin(self, stream: Stream, seed: int | None) -> None:
        self._stream = stream
        if self._meta and isinstance(init := self._meta.init, Seeded) and init.seed != seed:
            self._meta = MetaTensor(dataclasses.replace(init, seed=seed), self._shape, self._dtype)

    def _site(self, layout: Layout | None, rank: int) -> Site:
        key = stream_key(*self._origin)
        if layout is not None:
            return Site(self._shape, self._dtype, key, layout.slice_index(rank))
        return Site(self._shape, self._dtype, mix(key, "rank", rank) if self._layerwise else key)

    def _make(self, layout: Layout | None, rank: int, box: Box) -> np.ndarray:
        assert self._meta
        try:
            init = self._meta.init
            return init.values(self._site(layout, rank) if init.keyed else Site(self._shape, self._dtype), box)
        except Exception as error:
            error.add_note(f"while initializing {self._name!r}")
            raise

    @property
    def shard_seed(self) -> int:
        """The seed of the generator that `PerShard` gives this rank's slice."""
        return self._site(self._layout, self._world.rank).shard_seed

    def _place(self, layout: Layout | None, data: np.ndarray | None) -> None:
        self._layout, self._data, self._box = layout, data, None
        edits.count += 1

    def _check_movable(self, layout: Layout | None) -> None:
        """Raise if something besides the values depends on the present layout."""

    def init_data(self, layout: Any = None) -> Any:
        """Make this rank's slice, sending nothing, and return the parameter. An array that is already there is cut."""
        self._check_home()
        chosen = self._layout if layout is None else self._checked(layout)
        if layout is not None and chosen != self._layout:
            if self._placed:
                raise ValueError(
                    f"{self._name!r} is already initialized with {self._layout or 'no layout'}; "
                    f"use reshard to move it to {chosen}"
                )
            self._check_movable(chosen)
            box = self._box_in(chosen)
            self._place(chosen, None if self._data is None else part(self._data, box).copy())
        self._materialize()
        return self

    def _materialize(self) -> np.ndarray:
        data = self._make(self._layout, self._world.rank, self.slices) if self._data is None else self._data
        self._adopt(data)
        return data

    def preview(self, rank: int, layout: Any = None) -> np.ndarray:
        """The slice that `rank` would get, in a world of any size. It needs no other rank."""
        chosen = self._layout if layout is None else self._checked(layout, rank)
        box = self._box_in(chosen, rank)
        if self._meta:
            return self._make(chosen, rank, box)
        if self.slice_shape != self._shape:
            raise ValueError(f"cannot preview {self._name!r}: only this rank's slice of its array is left; use gather")
        return part(self._data, box).copy()

    def _declaration(self) -> str:
        """What all ranks must agree on."""
        shape = "of any shape" if self._layerwise and self._layout is None else self._shape
        return f"{NAMES[self._dtype]} {shape}, {self._layout or 'no layout'}{', layerwise' * self._layerwise}"
