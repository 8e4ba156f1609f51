import copy

import numpy as np
import pytest
from expect import bytes_sent, matrix_layouts, noise, same_bits, two_axes

import shardparam as sp

WHOLE = noise(0, (7, 5), np.float32)


def lazy(name="w", shape=(7, 5), **options):
    return sp.Parameter(sp.initializer("normal", shape), name, **options)


@pytest.mark.ranks(6)
def test_lazy_then_a_slice_that_stays_in_place():
    p = lazy(layout=two_axes().layout("dp", "tp"))
    assert isinstance(p.data, sp.MetaTensor) and p.init_mode == sp.init.Normal()
    assert (p.is_init, p.sliced, p.is_distributed) == (False, False, True)
    assert p.init_data() is p
    data = p.data
    assert type(data) is np.ndarray and data.flags.c_contiguous and data.shape == p.slice_shape
    assert (p.is_init, p.sliced, p.init_mode, p.shape) == (True, True, None, (7, 5))
    p.set_parameter_data(WHOLE)
    p.data -= 1
    p.default_input = p * 2
    assert p.init_data().data is data
    same_bits(p.gather(), (WHOLE - 1) * 2)
    with pytest.raises(ValueError, match=r"'w' is already initialized.*reshard"):
        p.init_data(sp.Layout((6,), (0, -1)))
    with pytest.raises(ValueError, match=r"'w' has the slice shape.*set_parameter_data"):
        p.data = WHOLE
    with pytest.raises(ValueError, match="'w' has the global shape"):
        p.set_parameter_data(data)


@pytest.mark.ranks(6)
def test_mindspores_triple_cuts_an_array():
    mine = WHOLE[:, np.array_split(np.arange(5), 3)[sp.world().rank % 3]]
    for slice_shape in (list(mine.shape), (7, 2)):
        same_bits(sp.Parameter(WHOLE, "w").init_data([[2, 3], [-1, 0], slice_shape]).data, mine)
    for layout, message in [
        ([[2, 3], [-1, 0], [7, 3]], r"cannot split 'w' \(7, 5\): slice_shape \(7, 3\)"),
        ([[2, 3], [-1, 0]], "three items"),
        ([[2, 3], [0], [7]], "one entry per dim"),
        (sp.Layout((4, 3), (1, 0)), r"cannot split 'w'.*needs 12 ranks, but the world has 6.*\(2, 3\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            lazy().init_data(layout)


@pytest.mark.ranks(1, 4, 6)
def test_resharding_between_every_two_layouts(chunking):
    layouts = [*matrix_layouts(two_axes()), sp.Layout((sp.world().size,), (-1, 0))]
    for old in layouts:
        for new in layouts:
            p = sp.Parameter(WHOLE, "w", layout=old).init_data()
            held, before = set(p.data.flat), bytes_sent()
            assert p.reshard(new).layout == new
            same_bits(p.data, WHOLE[p.slices])
            # Only what a rank lacked has travelled.
            assert sp.world().all_reduce(bytes_sent() - before - 4 * len(set(p.data.flat) - held)) == 0


@pytest.mark.ranks(6)
def test_nested_splits_of_every_short_length(shared_tmp_path):
    mesh = two_axes()
    for order in (("dp", "tp"), ("tp", "dp")):
        params = sp.ParameterTuple(lazy(f"p{n}", (n,), layout=mesh.layout(order)) for n in range(21)).init_data()
        sp.save(shared_tmp_path / "c", params)
        stored = sp.open_checkpoint(shared_tmp_path / "c")
        for p in params:
            expected = p.preview(0, sp.Layout((1,), (-1,)))
            same_bits(p.data, expected[p.slices])
            same_bits(p.gather(), expected)
            same_bits(stored[p.name].read(), expected)


@pytest.mark.ranks(3)
def test_layerwise_copies():
    rank = sp.world().rank
    own, ragged = lazy(layerwise_parallel=True), sp.Parameter(np.full((rank + 1, 2), rank), "r", False, True)
    params = sp.ParameterTuple([own, ragged]).init_data()
    params.broadcast()
    params.check_replicas()
    assert len({copy.tobytes() for copy in own.gather().reshape(3, -1)}) == 3
    same_bits(own.preview(2), own.gather()[14:])
    assert ragged.gather()[:, 0].tolist() == [0, 1, 1, 2, 2, 2]
    own.grad = np.full((7, 5), rank, np.float32)
    params.all_reduce_grads()
    assert (own.grad == rank).all()
    split = sp.Parameter(WHOLE, "s", layerwise_parallel=True, layout=sp.Mesh(x=3).layout("x", None)).init_data()
    same_bits(split.gather(), WHOLE)
    with pytest.raises(ValueError, match="different copies"):
        lazy(layerwise_parallel=True, layout=sp.Mesh(x=3).layout(None, None)).init_data().gather()


@pytest.mark.ranks(2)
def test_clones():
    p = lazy(layout=sp.Mesh(x=2).layout("x", None), requires_grad=False, learning_rate=0.5)
    early = p.clone("early")
    late, zeros, given = p.init_data().clone("late"), p.clone("m", "zeros"), p.clone("a.b", WHOLE)
    assert (zeros.name, zeros.shape, zeros.is_init, zeros.layout) == ("m.w", (7, 5), False, p.layout)
    assert (zeros.requires_grad, zeros.learning_rate) == (False, 0.5)
    same_bits(early.init_data().data, p.data)
    same_bits(late.data, p.data)
    same_bits(given.init_data().gather(), WHOLE)
    assert not np.shares_memory(late.data, p.data) and not zeros.init_data().data.any()
    assert p.clone_info.be_cloned and not p.clone_info.cloned and p.clone_info.be_cloned_index == [0, 1, 2, 3]
    assert (late.clone_info.cloned, late.clone_info.cloned_index, late.clone_info.be_cloned_index) == (True, 1, [])
    zeros.learning_rate = 2
    assert p.learning_rate == 0.5


def test_deep_copies():
    p = lazy(trainable=False)
    first, second = copy.deepcopy(sp.ParameterTuple([p, p]))
    assert first is second and (first.name, first.is_init, first.trainable) == ("w_deepcopy_0", False, False)
    same_bits(first.init_data().data, p.init_data().data)
    again = copy.deepcopy(first)
    assert again.name == "w_deepcopy_0_deepcopy_1" and not np.shares_memory(again.data, first.data)


def test_values_names_and_arithmetic():
    source = np.ones(2)
    p = sp.Parameter(source, "  w ")
    source[0] = 5
    assert (p.name, p.dtype, p.sliced, p.persistable) == ("w", np.float64, False, True)
    results = [p + 1, 3 - p, p * p, p / 2, 1 / p]
    assert [type(x) for x in results] == [np.ndarray] * 5 and [x[0] for x in results] == [2, 2, 1, 0.5, 1]
    assert [sp.Parameter(1.5, name).name for name in (None, " ", "x" * 1024)] == ["Parameter", "Parameter", "x" * 1024]
    assert sp.Parameter(1.5).dtype == np.float32
    p.optimize_attr["learning_rate"] = 0.25
    assert p.learning_rate == 0.25 and lazy(optimize_attr={"learning_rate": 2}).optimize_attr == {"learning_rate": 2}
    with pytest.raises(RuntimeError, match=r"'w'.*init_data"):
        lazy() + 1
    with pytest.raises(TypeError, match=r"p\.data -="):
        p -= 1


def test_stop_gradient_has_three_states():
    v = sp.Variable(np.ones(2), "v")
    assert v.stop_gradient and not v.requires_grad and not v.persistable
    v.suggest_stop_gradient(False)
    v.suggest_stop_gradient(True)
    assert v.trainable
    v.stop_gradient = True
    v.suggest_stop_gradient(False)
    assert not v.requires_grad


def test_a_variables_dtype_and_type_follow_its_data():
    v = sp.Variable(name="v", dtype="float16")
    assert (v.dtype, v.data, v.type) == (np.float16, None, "dense")
    v.data = sp.SelectedRows([0], np.ones((1, 2)))
    assert (v.dtype, v.type) == (np.float64, sp.VarType.SELECTED_ROWS)
    v.data = np.arange(3)
    assert (v.dtype, v.shape, v.type) == (np.int64, (3,), "dense")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lazy("x" * 1025), "at most 1024"),
        (lambda: lazy(3), "must be a string"),
        (lambda: lazy(requires_grad=1), "requires_grad.*'w' must be True or False"),
        (lambda: lazy(layerwise_parallel=None), "layerwise_parallel of 'w'"),
        (lambda: lazy(learning_rate=-1), "learning_rate of 'w'"),
        (lambda: lazy(learning_rate=True), "learning_rate of 'w'"),
        (lambda: lazy(regularizer=0.1), "regularizer of 'w'.*L2Decay"),
        (lambda: lazy(gradient_clip=1), "gradient_clip of 'w'"),
        (lambda: lazy(partial_grad=("tp",)), "'w' needs a layout from a mesh"),
        (lambda: lazy(partial_grad="x", layout=sp.Mesh(x=1).layout("x", None)), "do not split"),
        (lambda: lazy(requires_grad=False, trainable=True), "one flag"),
        (lambda: sp.Parameter(True, "w"), "'w' takes"),
        (lambda: sp.Parameter(sp.init.Normal(), "w"), r"sp\.initializer"),
        (lambda: sp.Parameter(np.ones(2, complex), "w"), "'w': dtype complex128"),
        (lambda: sp.Parameter(np.arange(2), "w").set_parameter_data([0.5, 1]), "'w' is int64"),
        (lambda: lazy().clone("m", np.ones(2)), "cannot clone 'w'"),
        *(
            (lambda prefix=prefix: lazy().clone(prefix), "cannot clone 'w'")
            for prefix in ("", ".a", "a-b", "a\n", "é", 1)
        ),
    ],
)
def test_bad_arguments_name_the_parameter(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_an_initializer_subclass_gets_its_stream():
    class Seeds(sp.init.Initializer):
        def make(self, site, box):
            return np.array([site.shard_seed])

    class Unfinished(sp.init.Initializer):
        pass

    a, b = (sp.Parameter(sp.initializer(Seeds(), 2, "int64"), name, layout=sp.Layout([2], [0])) for name in "ab")
    assert len({p.preview(rank).item() for p in (a, b) for rank in (0, 1)}) == 4
    with pytest.raises(TypeError, match="Unfinished defines no `make`"):
        sp.Parameter(sp.initializer(Unfinished(), 2), "c").init_data()


def test_habits_from_other_libraries_are_caught():
    with pytest.raises(ValueError, match=r"sigma first.*Normal\(sigma=0.02\)"):
        sp.init.Normal(0.0, 0.02)
    assert sp.Parameter(sp.initializer(sp.init.Normal(sigma=0, mean=2), 1), "w").init_data().data == 2
    with pytest.raises(TypeError, match=r"\(4, 6\) looks like a shape"):
        sp.Parameter((4, 6), "w")
