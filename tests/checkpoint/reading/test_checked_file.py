import os
import pickle
import resource

import numpy as np
import pytest
from expect import same_bits
from safetensors.numpy import save_file

import shardparam as sp
from shardparam.checkpoint.reading.catalog import open_catalog
from shardparam.checkpoint.reading.reads import Read, divide_blocks

VALUES = np.arange(3_000_000, dtype=np.float32).reshape(1500, 2000)


@pytest.fixture(params=["ours", "foreign"])
def file(request, tmp_path):
    if request.param == "foreign":
        save_file({"w": VALUES}, tmp_path / "m.safetensors")
        return tmp_path / "m.safetensors"
    sp.save(tmp_path / "c", [sp.Parameter(VALUES, "w")])
    return tmp_path / "c" / "shardparam-00000.safetensors"


def overwrite(path):
    with open(path, "r+b") as opened:
        opened.seek(-4096, os.SEEK_END)
        opened.write(bytes(4096))
    os.utime(path, ns=(1, 1))


@pytest.mark.parametrize("spoil", [overwrite, lambda path: os.truncate(path, 1 << 20)])
def test_a_file_that_changes_after_it_was_read_is_an_error_and_not_a_signal(spoil, file):
    stored = sp.open_checkpoint(file.parent)["w"]
    same_bits(stored.read(), VALUES)
    spoil(file)
    with pytest.raises(sp.CheckpointError, match="has changed"):
        stored.read()


def test_a_stored_tensor_refuses_to_be_pickled(file):
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(sp.open_checkpoint(file.parent)["w"])


def test_more_files_than_descriptors_are_held_through_a_later_save(tmp_path):
    def save(value):
        sp.save(tmp_path / "c", [sp.Parameter(np.arange(300.0) + value, "w", layout=sp.Mesh(x=-1).layout("x"))])

    sp.simulate(save, 0, ranks=150)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        stored = sp.open_checkpoint(tmp_path / "c")["w"]
        sp.load(tmp_path / "c", [w := sp.Parameter(np.zeros(300), "w")])
        save(1)
        assert stored.read().tolist() == w.data.tolist() == list(range(300))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.ranks(2, 3, 6)
@pytest.mark.parametrize("seed", range(4))
def test_each_needed_block_is_checked_by_one_rank_that_needs_it(seed, shared_tmp_path):
    world = sp.world()
    sp.save(shared_tmp_path / "c", [sp.Parameter(sp.initializer(0, 6_000_000), "w")])
    files, rng = open_catalog(shared_tmp_path / "c").source.files(), np.random.default_rng([seed, world.rank])
    needed = [(n, block) for n, file in enumerate(files) for block in file.blocks if rng.random() < seed / 3]
    reads = [Read(files[n], files[n].span_of(block), *[None] * 4) for n, block in needed]
    mine = [(files.index(file), block) for file, block in divide_blocks(world, reads)]
    assert set(mine) <= set(needed)
    checked, wanted = (world.all_gather(np.array(x, int).reshape(-1, 2)) for x in (mine, needed))
    assert sorted(checked.tolist()) == np.unique(wanted, axis=0).tolist()
