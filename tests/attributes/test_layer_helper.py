import dataclasses

import numpy as np
import pytest

import shardparam as sp


def test_names_belong_to_the_helper():
    for _ in range(2):
        helper = sp.LayerHelper("fc", "linear")
        made = [
            helper.create_parameter(attr, (2, 3), is_bias=bias)
            for attr, bias in [(None, False), (True, True), ("own", False), (None, False)]
        ]
        assert [p.name for p in helper.parameters] == ["fc.w_0", "fc.b_0", "own", "fc.w_1"]
        assert not any(p.is_init for p in made)
    assert helper.create_parameter(False, (2,)) is helper.create_parameter([], (2,)) is None
    with pytest.raises(ValueError, match="already made 'own'"):
        helper.create_parameter("own", (2,))


def test_precedence_of_initializers_and_the_default_dtype():
    def mode(attr=None, **options):
        return sp.LayerHelper("fc").create_parameter(attr, (2, 2), **options).init_mode

    assert (mode(), mode(is_bias=True)) == (sp.init.XavierUniform(), sp.init.Zero())
    assert mode(default_initializer=1).value == 1
    sp.set_global_initializer(2, 3)
    assert [mode(default_initializer=1, is_bias=bias).value for bias in (False, True)] == [2, 3]
    assert mode(sp.ParamAttr(initializer=0)).value == 0 and mode(sp.init.One()).value == 1
    sp.set_global_initializer(None)
    assert mode(is_bias=True) == sp.init.Zero()
    sp.set_default_dtype("float64")
    assert sp.LayerHelper("fc").create_parameter(None, ()).dtype == sp.get_default_dtype() == np.float64


@pytest.mark.ranks(2)
def test_attributes_reach_the_parameter():
    options = {
        "learning_rate": 0.5, "regularizer": sp.L1Decay(0.1), "trainable": False, "need_clip": False,
        "gradient_clip": sp.ClipGradByNorm(1), "do_model_average": False, "layerwise_parallel": True,
        "layout": sp.Mesh(x=2).layout("x"),
    }  # fmt: skip
    helper, attr = sp.LayerHelper("fc"), sp.ParamAttr(**options)
    p = helper.create_parameter(attr, (4,))
    assert {key: getattr(p, key) for key in options} == options and attr.name is None
    assert helper.create_parameter(sp.L2Decay(2), (4,)).regularizer == sp.L2Decay(2) != sp.L1Decay(2)
    assert not helper.create_parameter(None, (4,), stop_gradient=True).trainable
    with pytest.raises(dataclasses.FrozenInstanceError):
        attr.name = "w"
    assert sp.ParamAttr.to_attr(["a", (False,)]) == [sp.ParamAttr("a"), [False]]


def test_variables():
    helper = sp.LayerHelper("bn")
    mean, new = helper.create_or_get_global_variable("mean", shape=(2,), persistable=True)
    assert new and helper.create_or_get_global_variable("mean") == (mean, False)
    helper.set_variable_initializer(mean, 3)
    temporary = helper.create_variable_for_type_inference("float16")
    assert (temporary.name, temporary.dtype, temporary.stop_gradient) == ("bn.tmp_0", np.float16, False)
    array = np.ones(2)
    copied = helper.to_variable(array)
    array[0] = 0
    assert copied.data.tolist() == [1, 1] and copied.stop_gradient and helper.to_variable(copied) is copied
    helper.create_global_variable(name="scratch")
    count = helper.create_variable("count", (), "int64", persistable=True)
    assert helper.parameters.init_data() == (mean, count) and mean.data.tolist() == [3, 3]
    helper.set_variable_initializer(mean, "ones")
    assert mean.data.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda h: sp.ParamAttr(name=""), "empty"),
        (lambda h: sp.ParamAttr(learning_rate=-1), "at least 0"),
        (lambda h: sp.ParamAttr(trainable="yes"), "True or False"),
        (lambda h: sp.ParamAttr(initializer="nope"), "no initializer"),
        (lambda h: h.create_parameter(0.5, (2,)), "an attr is"),
        (lambda h: h.create_parameter(["a", "b"], (2,)), "one attr"),
        (lambda h: h.create_parameter("w", (-1,)), "cannot make 'w'"),
        (lambda h: h.create_parameter("w", (2,), "int8"), "cannot make 'w'.*floats"),
        (lambda h: h.create_parameter(sp.WeightNormParamAttr(2, "w"), (2, 2)), "'w' has dim 2"),
        (lambda h: h.to_variable([1]), "ndarray"),
        (lambda h: sp.set_default_dtype(int), "must be float16"),
    ],
)
def test_bad_attributes(make, message):
    helper = sp.LayerHelper("fc")
    with pytest.raises(ValueError, match=message):
        make(helper)
    assert helper.parameters == ()
