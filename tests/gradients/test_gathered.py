import numpy as np
import pytest
from expect import close, noise, same_bits, two_axes

import shardparam as sp

START = noise(0, (7, 5))


@pytest.mark.ranks(1, 2, 6)
@pytest.mark.parametrize("counts", [None, (1, 3, 0, 2, 5, 1), (0, 0, 0, 2, 0, 1)])
@pytest.mark.parametrize("sparse", [False, True])
def test_sharded_and_hybrid_training_equals_one_process(counts, sparse, chunking):
    """Every rank has its own samples; the axis `tp` shards the parameters and `dp` replicates them."""
    mesh, world = two_axes(), sp.world()
    layouts = [mesh.layout("tp", None), mesh.layout(None, "tp"), mesh.layout(None, None), None]
    params = sp.ParameterTuple(sp.Parameter(START, layout=layout) for layout in layouts)
    optimizer, slices = sp.optim.SGD(params, 1.0), [p.data for p in params]
    weight = counts and counts[world.rank]
    for batch in range(2):
        with params.gathered("tp", weight):
            for p in params:
                same_bits(p.data, START)
                assert p.grad is None and not p.data.flags.writeable
                gradient = noise((batch, world.rank), (7, 5)) * (np.nan if weight == 0 else 1)
                p.grad = sp.SelectedRows(range(7), gradient) if sparse else gradient
    optimizer.step(weight)
    weights = counts[: world.size] if counts else [1] * world.size
    total = sum(n * noise((batch, rank), (7, 5)) for rank, n in enumerate(weights) for batch in range(2))
    for p, array in zip(params, slices):
        assert p.data is array
        close(p.gather(), START - total / (sum(weights) or 1))


@pytest.mark.ranks(6)
def test_tensor_parallel_slices_are_gathered_along_one_axis():
    mesh = two_axes()
    p = sp.Parameter(START, "w", layout=mesh.layout(("tp", "dp"), None))
    params = sp.ParameterTuple([p]).init_data()
    with params.gathered("dp"):
        same_bits(p.data, np.array_split(START, 3)[mesh["tp"].rank])
        p.grad = p.data * (1 + mesh["dp"].rank)
    close(p.grad, 1.5 * p.data)
    with pytest.raises(ValueError, match=r"'w' along 'tp'.*last"), params.gathered("tp"):
        pass
    with pytest.raises(ValueError, match="has this axis"), params.gathered("pp"):
        pass


@pytest.mark.ranks(2)
def test_mistakes(shared_tmp_path):
    p = sp.Parameter(START, "w", layout=sp.Mesh(dp=2).layout("dp", None))
    optimizer = sp.optim.SGD([p], 1.0)
    params, array = optimizer.params, p.data
    for mistake in (optimizer.step, lambda: sp.save(shared_tmp_path / "c", params), lambda: p.reshard(None)):
        with pytest.raises(RuntimeError, match="inside `gathered`"), params.gathered("dp"):
            p.grad = START
            mistake()
        assert p.data is array and p.grad is None
    for inside, outside in ((1, None), (None, 1)):
        with params.gathered("dp", inside):
            p.grad = START
        with pytest.raises(ValueError, match="both gathered and step"):
            optimizer.step(outside)
        optimizer.zero_grad()
    same_bits(p.gather(), START)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("sharding", [1, 2, 4])
@pytest.mark.parametrize("edit", ["double", "add", "replace"])
def test_edits_after_a_block_give_the_same_on_every_mesh(sharding, edit):
    mesh, rank = sp.Mesh(rep=-1, dp=sharding), sp.world().rank
    params = sp.ParameterTuple(sp.Parameter(np.zeros(4), layout=layout) for layout in (mesh.layout("dp"), None))
    optimizer, weight = sp.optim.SGD(params, 1.0), (1, 1, 6, 0)[rank]
    for gradients in [(8, 8, 0, np.nan), (0, 0, 4, np.nan)]:
        with params.gathered("dp"):  # a forward pass needs no weight
            pass
        with params.gathered("dp", weight):
            for p in params:
                p.grad = np.full(4, gradients[rank])
    for p in params:
        if edit == "add":
            p.accumulate_grad(np.full(p.slice_shape, 5))
        else:
            p.grad = p.grad * 2 if edit == "double" else np.full(p.slice_shape, 10)
    optimizer.step(weight)
    for p in params:
        close(p.gather(), [-10] * 4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("entry", ["dp", None])
def test_a_weight_that_is_not_the_steps_raises_on_every_rank(entry):
    p = sp.Parameter(np.zeros(4), "w", layout=sp.Mesh(dp=2).layout(entry))
    optimizer = sp.optim.SGD([p], 1.0)
    for weight in (3, 3 + sp.world().rank):
        with optimizer.params.gathered("dp", weight):
            p.grad = np.ones(4)
    with pytest.raises(ValueError, match=r"'w' was averaged by gathered with weight=3.0 and 4.0.*accumulate"):
        optimizer.step(3)
    assert not p.data.any()


@pytest.mark.ranks(4)
def test_two_meshes_are_refused():
    layouts = sp.Mesh(dp=2, tp=2).layout("dp", "tp"), sp.Mesh(tp=2, dp=2).layout("tp", "dp")
    params = sp.ParameterTuple(sp.Parameter(START, layout=layout) for layout in layouts).init_data()
    with pytest.raises(ValueError, match="one mesh"), params.gathered("dp"):
        pass
