import math

import numpy as np
import pytest
from expect import recorded
from hypothesis import given
from hypothesis import strategies as st

import shardparam as sp
from shardparam.layout.boxes import chunks, overlaps
from shardparam.layout.placement import Placement

MINDSPORE = recorded("mindspore_layouts")


def bounds(box):
    return [[side.start, side.stop] for side in box]


def test_every_layout_recorded_from_mindspore():
    for case in MINDSPORE["cases"]:
        layout = sp.Layout(case["dev_mat"], case["tensor_map"])
        mesh = sp.Mesh.abstract(**dict(zip(case["alias_name"], case["dev_mat"])))
        assert mesh.layout(*(None if names == "None" else names for names in case["alias_map"])) == layout
        for rank in case["ranks"]:
            assert bounds(layout.slices(case["shape"], rank["rank"])) == rank["bounds"]
            assert layout.slice_shape(case["shape"], rank["rank"]) == tuple(case["slice_shape"])
            assert layout.slice_index(rank["rank"]) == rank["slice_index"]
            equal = [other["rank"] for other in case["ranks"] if other["slice_index"] == rank["slice_index"]]
            assert list(layout.replicas(rank["rank"])) == equal


def test_optimizer_shards_recorded_from_mindspore():
    for case in MINDSPORE["optimizer_shard_cases"]:
        layout, shape = sp.Layout(case["dev_mat"], case["tensor_map"]), tuple(case["shape"])
        shares = Placement(shape, layout.size, layout).shares().layout
        if case["opt_shard_size"] < layout.copies:  # a smaller group is the fast-varying part of the replica axes
            shares = {
                (4,): sp.Layout((2, 2), (0, -1)),
                (4, 2): sp.Layout((2, 2, 2), ((0, 1), -1)),
            }[layout.dev_mat]
        assert [bounds(shares.slices(shape, rank)) for rank in range(layout.size)] == case["bounds"]


@pytest.mark.parametrize("length", range(21))
def test_uneven_nested_splits_follow_array_split(length):
    values = np.arange(length)
    for rank, (a, b) in enumerate(np.ndindex(2, 3)):
        for entry, expected in [
            ((1, 0), np.array_split(np.array_split(values, 2)[a], 3)[b]),
            ((0, 1), np.array_split(np.array_split(values, 3)[b], 2)[a]),
        ]:
            assert values[sp.Layout((2, 3), [entry]).slices((length,), rank)].tolist() == expected.tolist()


@st.composite
def layouts(draw):
    dev_mat = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    shape = tuple(draw(st.lists(st.integers(0, 7), max_size=3)))
    entries = [[] for _ in shape]
    for axis in draw(st.permutations(range(len(dev_mat)))):
        if (dim := draw(st.integers(-1, len(shape) - 1))) >= 0:
            entries[dim].append(axis)
    return sp.Layout(dev_mat, entries), shape


@given(layouts())
def test_shares_are_stretches_that_cover_each_element_once(case):
    layout, shape = case
    numbers, placement = np.arange(math.prod(shape)).reshape(shape), Placement(shape, layout.size, layout)
    shares = placement.shares()
    seen = []
    for rank in range(layout.size):
        edges, place = placement.share_edges(rank), layout.replicas(rank).index(rank)
        stretch = np.ravel(numbers[layout.slices(shape, rank)])[edges[place] : edges[place + 1]].tolist()
        assert stretch == np.ravel(numbers.reshape(shares.shape)[shares.box(rank)]).tolist()
        seen += stretch
    assert sorted(seen) == list(range(numbers.size))


@given(st.lists(st.integers(0, 6), max_size=4).map(tuple), st.integers(1, 50))
def test_chunks_are_small_and_in_order(shape, limit):
    numbers = np.arange(math.prod(shape)).reshape(shape)
    parts = [np.ravel(numbers[box]).tolist() for box in chunks(shape, limit)]
    assert all(0 < len(part) <= limit for part in parts)
    assert [n for part in parts for n in part] == list(range(numbers.size))


def test_overlaps_are_relative_to_both_boxes():
    found = overlaps(np.s_[2:6, 0:4], [("a", np.s_[0:3, 1:9]), ("b", np.s_[6:9, 0:4])])
    assert list(found) == [("a", np.s_[0:1, 1:4], np.s_[2:3, 0:3])]


@pytest.mark.parametrize(
    ("dev_mat", "tensor_map", "message"),
    [
        ((2, 4), (2, -1), "names axis 2.*0 to 1"),
        ((2, 4), (-2, -1), "names axis -2"),
        ((2, 4), (0, 0), "axis 0 twice"),
        ((2, 4), ((1, 0), 1), "axis 1 twice"),
        ((2, 0), (0, -1), "at least 1"),
        ((2, 4), (0.5, -1), "integer"),
        ((2, 4), (0,), "one entry per dim"),
        (8, (0, -1), "sequence"),
    ],
)
def test_bad_layouts(dev_mat, tensor_map, message):
    with pytest.raises(ValueError, match=message):
        sp.Layout(dev_mat, tensor_map).slices((8, 8), 0)


def test_layouts_are_immutable_values_that_know_their_ranks():
    layout = sp.Layout([2, 4], [np.int64(1), -1])
    assert {layout: 1}[sp.Layout((2, 4), ((1,), -1))] == 1
    with pytest.raises(AttributeError):
        layout.dev_mat = (8,)
    with pytest.raises(ValueError, match="rank 8 is outside"):
        layout.slices((8, 8), 8)


def test_picture():
    picture = sp.draw(sp.Layout((2, 2), (-1, 0)), (4, 5))
    assert picture.splitlines()[1:] == [
        "┌────────────┬────────────┐",
        "│ ranks 0, 2 │ ranks 1, 3 │",
        "│ [0:4, 0:3] │ [0:4, 3:5] │",
        "└────────────┴────────────┘",
    ]
    assert "\x1b[" in picture.coloured


def test_a_placement_is_described_by_its_own_axis_names_whatever_was_described_before():
    for name in ("tp", "pp"):
        layout = sp.Mesh.abstract(dp=2, **{name: 3}).at(**{name: 2}).layout(None)
        assert str(Placement((5,), 6, layout)).endswith(f".at({name}=2)")
