import json
import os

import numpy as np
import pytest
from expect import DATA, FLOATS, close, matrix_layouts, noise, same_bits, two_axes
from safetensors import safe_open

import shardparam as sp
from shardparam.checkpoint.reading import source

DTYPES = [*FLOATS, np.int8, np.uint16, np.int64, bool]


def pieces(folder):
    """Each stored piece, as the safetensors library reads it."""
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "numpy") as file:
            offsets = json.loads(file.metadata()["DCP_SHARDING_INFO"])
            for name in file.offset_keys():
                piece = file.get_tensor(name)
                yield name, tuple(slice(a, a + n) for a, n in zip(offsets[name]["saved_offsets"], piece.shape)), piece


@pytest.mark.ranks(1, 4, 6)
def test_every_dtype_between_every_two_layouts(shared_tmp_path):
    layouts, path = matrix_layouts(two_axes()), shared_tmp_path / "a [b]*" / "ckpt"
    values = [(noise(k, (67, 71)) * 50).astype(np.int64).astype(dtype) for k, dtype in enumerate(DTYPES)]
    for old in layouts:
        sp.save(path, [sp.Parameter(value, layout=old) for value in values], extra={"loss": np.float32(0.5), "é": (1,)})
        for new in layouts:
            never = sp.init.PerShard(lambda rng, shape: 1 / 0)
            params = [sp.Parameter(sp.initializer(never, (67, 71), dtype), layout=new) for dtype in DTYPES]
            assert sp.load(path, params) == {"loss": 0.5, "é": (1,)}
            for p, value in zip(params, values):
                same_bits(p.data, value[p.slices])
        covered = np.zeros((67, 71), int)
        for name, box, piece in pieces(path):
            if name == "Parameter#2":
                same_bits(piece, values[2][box])
                covered[box] += 1
        assert (covered == 1).all()
    assert os.listdir(path.parent) == ["ckpt"]


def train(path, steps, entries, dtype=np.float64):
    """Resumes if it can. Gradients are equal on all replicas."""
    mesh = two_axes()
    shapes = {"w": (7, 5), "thin": (3, 2), "scalar": (), "empty": (0, 4)}
    params = sp.ParameterTuple(
        sp.Parameter(sp.initializer("normal", shape, dtype), name, layout=mesh.layout(*entries) if shape else None)
        for name, shape in shapes.items()
    )
    optimizer = sp.optim.Adam(params, lambda step: 0.1 / (1 + step), grad_clip=sp.ClipGradByGlobalNorm(1))
    average = sp.optim.ModelAverage(params, 0.5, 2, 4)
    if sp.checkpoint_exists(path):
        arrays = [p.data for p in params]
        sp.load(path, params, [average, optimizer])
        assert all(p.data is array for p, array in zip(params, arrays))
    for step in range(optimizer.steps, steps):
        for p in params:
            p.grad = noise(step, p.shape)[p.slices]
        optimizer.step()
        average.step()
    sp.save(path, params, [optimizer, average])
    with average.apply():
        averages = [p.gather() for p in params]
    return [p.gather() for p in params] + averages


@pytest.mark.ranks(1, 2, 3, 6)
@pytest.mark.parametrize("first_ranks", [1, 4, 5])
@pytest.mark.parametrize("dtype", [np.float64, sp.bfloat16])
def test_resuming_on_other_ranks_equals_an_unbroken_run(first_ranks, dtype, shared_tmp_path):
    world, path = sp.world(), shared_tmp_path / "c"
    if world.rank == 0:
        sp.simulate(train, path, 3, ("tp", None), dtype, ranks=first_ranks)
    world.barrier()
    resumed = train(path, 6, (None, "tp"), dtype)
    (unbroken,) = sp.simulate(train, shared_tmp_path / f"unbroken{world.rank}", 6, (None, None), dtype, ranks=1)
    for actual, expected in zip(resumed, unbroken, strict=True):
        close(actual, expected)


@pytest.mark.ranks(2)
def test_variables_and_layerwise_copies(shared_tmp_path):
    def model():
        own = sp.Parameter(sp.initializer("normal", (1 + rank, 2)), "own", layerwise_parallel=True)
        return sp.ParameterTuple([own, sp.Variable(np.zeros(5000), "mean", persistable=True)]).init_data()

    rank, path = sp.world().rank, shared_tmp_path / "c"
    saved, loaded = model(), model()
    optimizer, other = sp.optim.Adam(saved), sp.optim.Adam(loaded)
    saved["mean"].data += 1 + rank
    saved["own"].grad = np.ones((1 + rank, 2)) if rank else None
    optimizer.step()
    sp.save(path, saved, optimizer)
    sp.load(path, loaded, other)
    same_bits(loaded["own"].data, saved["own"].data)
    assert (loaded["mean"].data == 1).all() and other.state["step.own"].data == rank
    with pytest.raises(sp.CheckpointError, match="'own' was saved layerwise_parallel, as 2 ranks"):
        sp.simulate(lambda: sp.load(path, model()), ranks=3)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*lacks 'c'")
def test_what_does_not_fit_changes_nothing(shared_tmp_path):
    path = shared_tmp_path / "c"
    sp.save(path, [sp.Parameter(np.ones((2, 3)), "a"), sp.Parameter(np.ones(2), "b"), sp.Parameter(1.0, "unasked")])
    a = sp.Parameter(np.zeros((2, 3), np.float32), "a")
    for other, message in [
        (sp.Parameter(sp.initializer(1, 3), "b"), r"'b' has the shape \(3,\), but .* holds \(2,\)"),
        (sp.Parameter(sp.initializer(1, 2, int), "b"), "'b' is int64"),
        (lazy := sp.Parameter(sp.initializer(7, 2), "c"), "lacks 'c'.*strict=False"),
    ]:
        with pytest.raises(sp.CheckpointError, match=message):
            sp.load(path, [a, other])
        assert not a.data.any() and not other.is_init
    with pytest.raises(sp.CheckpointError, match="No such file"):
        sp.load(path / "nothing", [a])
    sp.load(path, [a, lazy], strict=False)
    assert a.data.all() and lazy.data.tolist() == [7, 7]


def test_a_lenient_load_names_what_is_missing(tmp_path):
    sp.save(tmp_path / "c", [sp.Parameter(1.0, "a")])
    with pytest.warns(UserWarning, match="lacks 'b'"):
        sp.load(tmp_path / "c", [sp.Parameter(1.0, "b")], strict=False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layerwise", [False, True])
def test_state_of_a_parameter_that_is_frozen_for_now(layerwise, shared_tmp_path):
    def make():
        params = [sp.Parameter(0.0, "w", layerwise_parallel=layerwise), sp.Parameter(0.0, "never", False)]
        return params[0], sp.optim.SGD(params, 1.0, momentum=0.5)

    (w, optimizer), (resumed, other), path = make(), make(), shared_tmp_path / "c"
    w.grad = 2 if sp.world().rank else None
    optimizer.step()
    w.trainable = resumed.trainable = False
    sp.save(path, optimizer.params, optimizer)
    sp.load(path, other.params, other)
    resumed.trainable, resumed.grad = True, 0
    other.step()
    assert resumed.data == (-3 * sp.world().rank if layerwise else -1.5)
    assert not any("never" in name and "optimizer" in name for name in sp.open_checkpoint(path))


def test_rolling_back_to_weights_alone_restarts_the_optimizer(tmp_path):
    optimizer = sp.optim.Adam([w := sp.Parameter(0.0, "w")])
    sp.save(tmp_path / "c", [w])
    w.grad = 1
    optimizer.step()
    with pytest.raises(sp.CheckpointError, match="no optimizer state"):
        sp.load(tmp_path / "c", [w], optimizer)
    with pytest.warns(UserWarning, match="moment1"):
        sp.load(tmp_path / "c", [w], optimizer, strict=False)
    assert not any(v.data.any() for v in (w, *optimizer.state))


def test_odd_arrays_are_stored_by_their_values(tmp_path):
    base = noise(0, (6, 8))
    values = {"column": base[:, 2:5], "transposed": base.T, "big-endian": base.astype(">f4")}
    sp.save(tmp_path / "c", [sp.Parameter(value, name) for name, value in values.items()])
    assert {name: piece.tolist() for name, _, piece in pieces(tmp_path / "c")} == {
        n: v.tolist() for n, v in values.items()
    }


@pytest.mark.ranks(6)
def test_stored_tensors_slice_lazily_and_outlive_a_later_save(shared_tmp_path, monkeypatch):
    mesh, path, whole = two_axes(), shared_tmp_path / "c", noise(0, (7, 5, 6))
    monkeypatch.setattr("shardparam.checkpoint.reading.reads._READ_BYTES", 32)
    sp.save(path, [sp.Parameter(whole, "w", layout=mesh.layout("tp", None, "dp"))])
    stored = sp.open_checkpoint(path)["w"]
    sp.save(path, [sp.Parameter(-whole, "w")])
    for view in (
        lambda x: x[3],
        lambda x: x[1:, -1, :4].T,
        lambda x: x.transpose(2, 0, 1)[..., 2][2:99],
        lambda x: x[5:2, 0],
        lambda x: x.T[-2].astype(np.float32),
    ):
        assert isinstance(view(stored), sp.MetaTensor)
        same_bits(view(stored).read(), view(whole))
        p = sp.Parameter(view(stored), "q", layout=mesh.layout("dp", "tp"))
        same_bits(sp.ParameterTuple([p]).init_data()[0].gather(), view(whole))
    for key in (np.s_[::2], 7, (0, 0, 0, 0), [1]):
        with pytest.raises(IndexError, match="'w'"):
            stored[key]


@pytest.mark.ranks(1, 2)
def test_the_version_1_checkpoint_opens():
    """Saved by 3 ranks after one step of SGD(1.0, momentum=0.5) from `arange`, with gradients of ones."""
    w = sp.Parameter(sp.initializer(0, (5, 4)), "w", layout=two_axes().layout("dp", None))
    half = sp.Parameter(sp.initializer(0, 3, sp.bfloat16), "half")
    count = sp.Variable(sp.initializer(0, (), int), "count", persistable=True)
    optimizer = sp.optim.SGD([w, half, count], 1.0, momentum=0.5)
    assert sp.load(DATA / "checkpoint_v1", optimizer.params, optimizer) == {"note": "version 1"}
    w.grad, half.grad = np.zeros(w.slice_shape), np.zeros(3)
    optimizer.step()
    assert (w.gather().ravel().tolist(), half.data.tolist()) == ([n - 1.5 for n in range(20)], [-1.5, -0.5, 0.5])
    assert (count.data, optimizer.steps) == (42, 2)


def test_a_folder_of_other_files_is_refused_before_training(tmp_path):
    assert not sp.checkpoint_exists(tmp_path)
    (tmp_path / "log.txt").touch()
    with pytest.raises(sp.CheckpointError, match="other files and no checkpoint"):
        sp.checkpoint_exists(tmp_path)


def test_another_kind_of_optimizer_is_named(tmp_path):
    params = [sp.Parameter(np.ones(2), "b")]
    sp.save(tmp_path / "c", params, sp.optim.Adam(params))
    with pytest.raises(sp.CheckpointError, match="it holds adam state"):
        sp.load(tmp_path / "c", params, sp.optim.SGD(params, 0.1))


def test_a_rank_reads_its_own_part_of_the_headers_and_opens_only_the_files_that_it_needs(tmp_path, monkeypatch):
    def work(action):
        action(
            tmp_path, [w := sp.Parameter(np.arange(40.0) * (action is sp.save), "w", layout=sp.Mesh(x=-1).layout("x"))]
        )
        return w.data

    sp.simulate(work, sp.save, ranks=20)
    opened, hold_file = [], source.hold_file
    monkeypatch.setattr(source, "hold_file", lambda path: opened.append(path) or hold_file(path))
    assert np.array_equal(np.hstack(sp.simulate(work, sp.load, ranks=20)), np.arange(40))
    assert len(opened) == 20
