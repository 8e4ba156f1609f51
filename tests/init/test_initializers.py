import dataclasses

import numpy as np
import pytest
from expect import recorded, same_bits

import shardparam as sp

SCALES = recorded("initializer_scales")


def values(init, shape, dtype=np.float32, name="w"):
    return sp.Parameter(sp.initializer(init, shape, dtype), name).init_data().data


def ours(peer, row):
    """Our spelling of a recorded initializer, or None where we have none."""
    name, kwargs = row["initializer"] or "XavierUniform", dict(row["kwargs"])
    if name in ("Orthogonal", "Sparse") or kwargs.keys() & {"fan_in", "fan_out"}:
        return None
    if peer == "paddle":
        if "Normal" in name and not name.startswith(("Xavier", "Kaiming")):
            kwargs["sigma"] = kwargs.pop("std", 1.0)
        if name == "Uniform":
            kwargs = {"low": -1, "high": 1} | kwargs
        if name.startswith("Kaiming"):
            name, kwargs = name.replace("Kaiming", "He"), {"nonlinearity": "relu"} | kwargs
            kwargs["in_dim"] = 0 if len(row["shape"]) == 2 else 1
    if name == "TruncatedNormal":  # the peers' bounds are absolute, and ours in sigmas
        for bound, default in (("a", -2), ("b", 2)):
            kwargs[bound] = (kwargs.get(bound, default) - kwargs.get("mean", 0)) / kwargs.get("sigma", 0.01)
    return getattr(sp.init, name)(**kwargs)


@pytest.mark.parametrize("peer", ["mindspore", "paddle"])
def test_scales_recorded_from_the_peers(peer):
    rows = [(init, row) for row in SCALES[peer] if (init := ours(peer, row))]
    assert len(rows) > 60
    for init, row in rows:
        x, law = values(init, row["shape"]).astype(float), row["analytic"]
        assert x.std() == pytest.approx(law["std"], rel=0.02), row
        assert x.mean() == pytest.approx(law["mean"], abs=0.03 * law["std"]), row
        if "low" in law and "bug" not in row.get("note", ""):
            slack = 0.01 * (law["high"] - law["low"])
            assert law["low"] - 1e-7 <= x.min() <= law["low"] + slack, row
            assert law["high"] - slack <= x.max() <= law["high"] + 1e-7, row


def test_identity_under_any_layout():
    row = SCALES["mindspore_exact"][0]
    p, layout = sp.Parameter(sp.initializer("identity", row["shape"])), sp.Layout((2, 3), (1, 0))
    for rank in range(6):
        same_bits(p.preview(rank, layout), np.float32(row["value"])[layout.slices(row["shape"], rank)])


@pytest.mark.ranks(4)
def test_fans_come_from_the_global_shape():
    w = sp.Parameter(sp.initializer("xavier_normal", (32, 4096)), "w", layout=sp.Mesh(tp=4).layout(None, "tp"))
    assert w.init_data().data.std() == pytest.approx(0.0220, rel=0.02)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("init", ["normal", sp.init.PerShard(lambda rng, shape: rng.standard_normal(shape))])
def test_replicas_agree_and_shards_and_parameters_differ(init):
    mesh = sp.Mesh(dp=2, tp=2)
    a, b = (sp.Parameter(sp.initializer(init, (8, 8)), "w", layout=mesh.layout("tp", None)).init_data() for _ in "ab")
    same_bits(*mesh["dp"].all_gather(a.data[None]))
    assert (np.not_equal(*mesh["tp"].all_gather(a.data[None]))).all()
    assert (a.data != b.data).all()
    same_bits(a.preview(3), sp.world().broadcast(a.data, 3))


@pytest.mark.ranks(2)
def test_shard_seed_reproduces_per_shard():
    init = sp.init.PerShard(lambda rng, shape: rng.integers(0, 1000, shape))
    p = sp.Parameter(sp.initializer(init, (5,), np.int64), layout=sp.Mesh(x=2).layout("x")).init_data()
    same_bits(p.data, np.random.default_rng(p.shard_seed).integers(0, 1000, p.slice_shape))


def test_seeds():
    def draw(seed, own=None):
        sp.set_seed(seed)
        return values(sp.init.Normal(seed=own), 8).tolist()

    np.random.seed(5)
    assert draw(1) == draw(1) == draw(2, own=1) != draw(2)
    assert np.random.random() == np.random.RandomState(5).random()


def test_spellings():
    for name in ("he_normal", "HeNormal", "HENORMAL"):
        assert sp.initializer(name, (2, 3)).init == sp.init.HeNormal()
    same_bits(values(2.5, 3), np.float32([2.5] * 3))
    same_bits(values([[1, 2]], (1, 2)), np.float32([[1, 2]]))
    same_bits(values("ones", (), bool), np.True_)
    same_bits(values(-0.0, 1), np.float32([-0.0]))
    with pytest.raises(dataclasses.FrozenInstanceError):
        sp.init.HeNormal().mode = "fan_out"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sp.initializer("hee_normal", 3), "no initializer 'hee_normal'.*he_normal"),
        (lambda: sp.initializer(sp.init.Normal, 3), r"Normal\(\)"),
        (lambda: sp.initializer(len, 3), "PerShard"),
        (lambda: sp.initializer("normal", (3, -1)), "at least 0"),
        (lambda: sp.initializer("normal"), "needs a shape"),
        (lambda: sp.initializer("normal", 3, np.int32), "draws floats"),
        (lambda: sp.initializer("zeros", 3, complex), "not supported"),
        (lambda: sp.initializer(0.5, 3, int), "cannot hold"),
        (lambda: sp.initializer("identity", 3), "2 dims"),
        (lambda: sp.initializer(np.ones(2), 3), r"shape \(2,\), not \(3,\)"),
        (lambda: sp.init.Normal(-1), "at least 0"),
        (lambda: sp.init.TruncatedNormal(a=1, b=1), "above 1"),
        (lambda: sp.init.Uniform(low=1), "both"),
        (lambda: sp.init.HeNormal(mode="in"), "fan_in"),
        (lambda: values(sp.init.PerShard(lambda rng, shape: [1.0]), 3), r"slice_shape \(3,\)"),
    ],
)
def test_bad_initializers(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("use", [np.asarray, lambda m: m + 1, lambda m: np.ones(3) @ m, lambda m: m[0], lambda m: m.T])
def test_a_meta_tensor_is_not_an_array(use):
    with pytest.raises((TypeError, AttributeError), match="init_data"):
        use(sp.initializer("ones", 3))
