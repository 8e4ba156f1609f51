import os
import pickle
import sys

import numpy as np
import pytest
from expect import same_bits

import shardparam as sp
from shardparam.checkpoint.catalog import open_catalog
from shardparam.checkpoint.reading import Read
from shardparam.checkpoint.sharing import blocks_to_check

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux about pages")
VALUES = np.arange(3_000_000, dtype=np.float32).reshape(1500, 2000)


@pytest.fixture
def path(tmp_path):
    sp.save(tmp_path / "c", [sp.Parameter(VALUES, "w")])
    return tmp_path / "c"


def test_a_file_that_shrinks_under_a_check_is_an_error_and_not_a_signal(path):
    (file,) = open_catalog(path).files
    file.check(file.span_of(range(1)))
    os.truncate(file.path, 1 << 20)
    with pytest.raises(sp.CheckpointError, match="cut short"):
        file.check(file.span_of(range(5, 6)))


def test_a_file_that_shrinks_after_it_was_read_is_an_error(path):
    stored = sp.open_checkpoint(path)["w"]
    same_bits(stored.read(), VALUES)
    os.truncate(path / "shardparam-00000.safetensors", 1 << 20)
    with pytest.raises(sp.CheckpointError, match="has changed"):
        stored.read()


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("entries", [("x", None), (None, "x")])
def test_a_load_in_place_leaves_nothing_mapped(entries, shared_tmp_path):
    path, world = shared_tmp_path / "c", sp.world()
    sp.save(path, [sp.Parameter(VALUES, "w")])
    w = sp.Parameter(sp.initializer(0, VALUES.shape), "w", layout=sp.Mesh(x=-1).layout(*entries)).init_data()
    sp.load(path, [w])
    same_bits(w.data, VALUES[w.slices])
    world.barrier()
    with open("/proc/self/maps") as maps:
        assert str(path) not in maps.read()


def test_a_stored_tensor_refuses_to_be_pickled(path):
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(sp.open_checkpoint(path)["w"])


def test_a_file_is_mapped_only_when_it_is_needed(path):
    stored = sp.open_checkpoint(path)
    with open("/proc/self/maps") as maps:
        assert stored["w"].shape == VALUES.shape and str(path) not in maps.read()


@pytest.mark.ranks(2, 3, 6)
@pytest.mark.parametrize("seed", range(4))
def test_each_needed_block_is_checked_by_one_rank_that_needs_it(seed, shared_tmp_path):
    world = sp.world()
    sp.save(shared_tmp_path / "c", [sp.Parameter(sp.initializer(0, 6_000_000), "w")])
    files, rng = open_catalog(shared_tmp_path / "c").files, np.random.default_rng([seed, world.rank])
    needed = [(n, block) for n, file in enumerate(files) for block in file.unchecked if rng.random() < seed / 3]
    reads = [Read(files[n], files[n].span_of(range(block, block + 1)), *[None] * 4) for n, block in needed]
    mine = [
        (files.index(file), block) for file, found in blocks_to_check(world, files, reads).items() for block in found
    ]
    assert set(mine) <= set(needed)
    checked, wanted = (world.all_gather(np.array(x, int).reshape(-1, 2)) for x in (mine, needed))
    assert sorted(checked.tolist()) == np.unique(wanted, axis=0).tolist()
