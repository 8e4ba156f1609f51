"""Runs recorded from Paddle."""

import numpy as np
import pytest
from expect import close, matrix_layouts, noise, recorded, two_axes

import shardparam as sp

TRAINING, SPARSE, AVERAGE = map(recorded, ["paddle_training", "paddle_sparse", "paddle_model_average"])


def build(spec):
    return (
        getattr(sp, spec["type"])(**{k: v for k, v in spec.items() if k != "type"}) if isinstance(spec, dict) else spec
    )


def optimizer_for(case, params):
    kwargs = {name.removeprefix("use_"): value for name, value in case["kwargs"].items()}
    if exempt := kwargs.pop("no_decay", None):
        kwargs["apply_decay_param_fun"] = lambda name: name not in exempt
    kind = getattr(sp.optim, case["optimizer"].replace("Momentum", "SGD"))
    return kind(params, grad_clip=build(case["grad_clip"]), **kwargs)


def uneven(p, gradient, step):
    """This rank's gradient, which differs from its replicas' and averages to `gradient`."""
    rank = sp.world().rank
    replicas = p.layout.replicas(rank) if p.layout else range(sp.world().size)
    offset = (replicas.index(rank) - (len(replicas) - 1) / 2) * np.round(noise(step, np.shape(gradient)) * 8) / 8
    return gradient + offset


@pytest.mark.ranks(1, 6)
@pytest.mark.parametrize("case", TRAINING["cases"], ids=lambda case: case["name"])
def test_training(case, chunking):
    mesh = two_axes()
    layouts = matrix_layouts(mesh)
    for k, layout in enumerate(layouts):
        helper = sp.LayerHelper("net")
        placed = {"w": layout, "u": layouts[k - 2], "b": mesh.layout("tp") if k % 2 else None}
        for name, value in TRAINING["initial"].items():
            options = {key: build(spec) for key, spec in case["param_attrs"].get(name, {}).items()}
            helper.create_parameter(
                sp.ParamAttr(name, value, layout=placed[name], **options), np.shape(value), case["dtype"]
            )
        optimizer = optimizer_for(case, helper.parameters)
        for step, (gradients, expected) in enumerate(zip(TRAINING["gradients"], case["values_after_step"])):
            for p in optimizer.params:
                p.grad = uneven(p, np.array(gradients[p.name])[p.slices], step)
            if step == 2:
                optimizer.params.all_reduce_grads()
            optimizer.step()
            for p in optimizer.params:
                close(p.data, np.array(expected[p.name])[p.slices], case["atol"])
                assert p.grad is None
        optimizer.params.check_replicas()


@pytest.mark.ranks(1, 6)
@pytest.mark.parametrize("case", [c for c in SPARSE["cases"] if not c["shows_paddle_bug"]], ids=lambda c: c["name"])
def test_sparse(case, chunking):
    for layout in matrix_layouts(two_axes()):
        p = sp.Parameter(np.array(SPARSE["initial"]), "table", layout=layout)
        optimizer = optimizer_for(case, [p])
        replicas = layout.replicas(sp.world().rank) if layout else range(sp.world().size)
        mine = slice(replicas.index(sp.world().rank), None, len(replicas))  # replicas have different rows
        for gradient, expected in zip(SPARSE["gradients"], case["values_after_step"]):
            p.grad = sp.SelectedRows(
                gradient["rows"][mine], np.array(gradient["values"])[mine, p.slices[1]] * len(replicas)
            )
            optimizer.step()
            close(p.data, np.array(expected)[p.slices])


@pytest.mark.ranks(1, 6)
@pytest.mark.parametrize("case", AVERAGE["cases"], ids=lambda case: str(list(case.values())[:3]))
def test_model_average(case):
    mesh = two_axes()
    params = sp.ParameterTuple(
        sp.Parameter(np.zeros(4, np.float32), layout=layout, do_model_average=k < 3)
        for k, layout in enumerate([None, mesh.layout("tp"), mesh.layout(("dp", "tp")), None])
    )
    average = sp.optim.ModelAverage(params, **{key: value for key, value in case.items() if key != "steps"})
    for value, step in zip(AVERAGE["values"], case["steps"]):
        for p in params:
            p.set_parameter_data(value)
        average.step()
        with average.apply():
            for p in params:
                close(p.gather(), step["average"] if p.do_model_average else value, 1e-6)
        assert all(p.gather().tolist() == value for p in params)
    with average.apply(need_restore=False):
        pass
    close(params[0].data, step["average"], 1e-6)
