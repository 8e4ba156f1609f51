"""Programs that are easy to write, and that must come out right or raise."""

import dataclasses

import numpy as np
import pytest

import shardparam as sp


def pair(layouts=(None, None)):
    return sp.ParameterTuple(sp.Parameter(np.zeros(4), name, layout=layout) for name, layout in zip("ab", layouts))


class Descent(sp.optim.Rule):
    name, factor = "descent", 1.0

    def update(self, data, grad, state, rate, step):
        self.calls = getattr(self, "calls", 0) + 1
        data -= rate * self.factor * grad


@pytest.mark.ranks(2)
def test_zero_grad_inside_gathered_drops_the_blocks_gradients_alone():
    mesh = sp.Mesh(dp=-1)
    opt = sp.optim.SGD(pair([mesh.layout("dp"), mesh.layout(None)]), 1.0)
    for value in 1.0, 100.0:
        with opt.params.gathered("dp"):
            for p in opt.params:
                p.grad = np.full(4, value)
            if value == 100:
                opt.zero_grad()
    opt.step()
    assert [p.data[0] for p in opt.params] == [-1, -1]


@pytest.mark.ranks(2)
def test_neither_a_loop_nor_a_combined_starts_inside_gathered():
    mesh = sp.Mesh(dp=-1)
    opt = sp.optim.SGD(pair([mesh.layout("dp")] * 2), 1.0)
    with opt.params.gathered("dp"):
        for start in (lambda: opt.accumulate([1]), lambda: sp.optim.Combined([opt])):
            with pytest.raises(RuntimeError, match="leave the block first"):
                start()


@pytest.mark.ranks(4)
def test_passes_gather_along_one_axis():
    layout = sp.Mesh(x=2, y=2).layout("x", "y")
    opt = sp.optim.SGD([sp.Parameter(np.zeros((2, 2)), "w", layout=layout)], 1.0)
    for axis in opt.accumulate("xy"):
        with opt.params.gathered(axis):
            opt.params[0].grad = np.ones(opt.params[0].data.shape)
    with pytest.raises(ValueError, match="two axes"):
        opt.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("breaks", [False, True])
def test_only_the_optimizer_that_looped_steps(breaks):
    params = pair()
    first, second = sp.optim.SGD(params, 1.0), sp.optim.SGD(params, 1.0)
    for _ in first.accumulate([1, 2], weight=float):
        params[0].grad = np.ones(4)
        if breaks:
            break
    with pytest.raises(RuntimeError, match="another optimizer's accumulate"):
        second.step()


def test_clearing_all_gradients_forgets_a_fault():
    params = pair()
    first, second = (sp.optim.SGD([p], 1.0) for p in params)
    for _ in first.accumulate([1]):
        params[1].grad = np.ones(4)
    params.zero_grad()
    params[1].grad = np.ones(4)
    second.step()
    assert params[1].data[0] == -1


def test_a_pass_starts_without_the_gradient_of_a_frozen_parameter():
    opt = sp.optim.SGD(pair(), 1.0)
    p = opt.params[0]
    p.grad, p.requires_grad = np.full(4, 100.0), False
    for _ in opt.accumulate([1]):
        p.requires_grad = True
        p.accumulate_grad(np.ones(4))
    opt.step()
    assert p.data[0] == -1


def test_a_setting_that_nothing_would_read_is_refused():
    a, b = pair()
    own = sp.optim.Optimizer([a], Descent(), 1.0)
    for optimizer, name in (own, "factor"), (sp.optim.Combined([sp.optim.Adam([b])]), "beta1"):
        with pytest.raises(AttributeError, match=f"rule.{name}"):
            setattr(optimizer, name, 0.5)
    own.rule.whole = False
    with pytest.raises(RuntimeError, match=r"`whole`.*has changed"):
        own.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", ["class", "slot", "list"])
def test_ranks_compare_a_rules_settings_wherever_they_are_kept(where):
    rank = sp.world().rank

    @dataclasses.dataclass(slots=True)
    class Slotted(Descent):
        beta: float

    rule = type("Own", (Descent,), {"factor": rank})() if where == "class" else Slotted(rank * (where == "slot"))
    if where == "list":
        rule.betas = [0.9, rank]
    with pytest.raises(sp.CollectiveError, match="settings"):
        sp.optim.Optimizer(pair(), rule, 1.0).step()


@pytest.mark.ranks(3)
def test_parts_may_share_a_rule_that_counts_its_calls():
    rule = Descent()
    opt = sp.optim.Combined([sp.optim.Optimizer([p], rule, 1.0) for p in pair()])
    for _ in range(3):
        for p in opt.params:
            p.grad = np.ones(4)
        opt.step()
    assert [p.data[0] for p in opt.params] == [-3, -3]


def test_a_moving_average_keeps_an_infinite_mask():
    mask = sp.Parameter(np.array([-np.inf, 0, np.inf], "f4"), "mask", requires_grad=False)
    ema = sp.optim.EMA([mask], 0.9)
    ema.step()
    with ema.apply():
        assert mask.data.tolist() == [-np.inf, 0, np.inf]


@pytest.mark.ranks(2)
def test_ranks_compare_the_decay_of_a_moving_average():
    ema = sp.optim.EMA(pair(), 0.5 * sp.world().rank)
    with pytest.raises(sp.CollectiveError, match=r"decay"), ema.apply():
        pass
