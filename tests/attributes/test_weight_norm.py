import itertools

import numpy as np
import pytest
from expect import close, recorded, two_axes

import shardparam as sp


def make(v, dim, layout=None, dtype=np.float64):
    helper = sp.LayerHelper("fc")
    attr = sp.WeightNormParamAttr(dim, "w", initializer=v, layout=layout)
    return helper.create_parameter(attr, np.shape(v), dtype), helper.parameters.init_data()


@pytest.mark.ranks(1, 6)
@pytest.mark.parametrize("case", recorded("paddle_weight_norm")["cases"], ids=lambda c: f"{c['shape']}-{c['dim']}")
def test_runs_recorded_from_paddle(case):
    mesh, ndim = two_axes(), len(case["shape"])
    for dims in itertools.product(range(ndim), [None, *range(ndim)]):
        layout = mesh.layout(*([axis for axis, d in zip(("tp", "dp"), dims) if d == dim] for dim in range(ndim)))
        norm, params = make(case["v"], case["dim"], layout)
        assert [p.name for p in params] == ["w_g", "w_v"]
        close(norm.g.gather(), case["g_initial"], 1e-10)
        norm.g.set_parameter_data(case["g"])
        close(norm.weight(), np.array(case["w"])[norm.v.slices], 1e-10)
        for _ in range(2):
            norm.backward(np.array(case["dw"])[norm.v.slices] / 2)
        params.all_reduce_grads()
        close(norm.v.grad, np.array(case["dv"])[norm.v.slices], 1e-10)
        close(norm.g.grad, np.array(case["dg"])[norm.g.slices], 1e-10)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_norm_across_shards(dtype):
    norm, _ = make([3.0, 0, 0, 4], None, sp.Mesh(x=2).layout("x"), dtype)
    norm.g.data = [10]
    assert sp.world().all_gather(norm.weight()).tolist() == [6, 0, 0, 8]


def test_the_last_dim_and_a_zero_norm():
    norm, _ = make([[0.0, 3], [0, 4]], -1)
    assert norm.g.data.tolist() == [[0, 5]]
    close(norm.weight(), [[0, 3], [0, 4]])
    norm.backward(np.ones((2, 2)))
    assert np.isfinite(norm.v.grad).all()
