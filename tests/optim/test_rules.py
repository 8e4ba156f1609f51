"""Rules of a user's own, and Muon, beside the same rule on whole arrays in one process."""

import numpy as np
import pytest
from expect import close, noise, same_bits, two_axes

import shardparam as sp
from shardparam.optim.rules.muon import MuonRule


class Lion(sp.optim.Rule):
    name, whole = "lion", False

    def __init__(self, beta=0.9):
        self.beta, self.calls = beta, 0

    def state(self, shape, dtype):
        return {"momentum": sp.initializer("zeros", shape, dtype), "age": sp.initializer(3, shape, np.int8)}

    def update(self, data, grad, state, rate, step):
        self.calls += 1
        state["age"] += 1
        assert (state["age"] == 3 + step).all() and data.dtype == grad.dtype == state["momentum"].dtype
        data -= rate * np.sign(self.beta * state["momentum"] + (1 - self.beta) * grad)
        state["momentum"] += 0.01 * (grad - state["momentum"])


class Factored(sp.optim.Rule):
    name = "factored"

    def state(self, shape, dtype):
        shapes = {"rows": shape[:1], "columns": shape[1:], "peak": ()}
        return {slot: sp.initializer(0.5, its, dtype) for slot, its in shapes.items()}

    def update(self, data, grad, state, rate, step):
        state["rows"] += np.square(grad).sum(axis=tuple(range(1, grad.ndim)))
        state["columns"] += np.square(grad).sum(axis=0) if grad.ndim else 1
        np.maximum(state["peak"], np.abs(grad).max(), out=state["peak"])
        data -= rate / step * grad / np.sqrt(np.multiply.outer(state["rows"], state["columns"]) * state["peak"])


def muon():
    rule = MuonRule()
    vars(rule).update(vars(sp.simulate(lambda: sp.optim.Muon([sp.Parameter(np.ones((1, 1)))]).rule, ranks=1)[0]))
    return rule


RULES = {"lion": Lion, "factored": Factored, "muon": muon}
ENTRIES = [None, ("tp", None), (None, "tp"), ("dp", "tp"), (("tp", "dp"), None), (None, None)]
CLIP, DECAY, STEPS = 9.0, 0.1, 4


def shapes_for(kind):
    return [(7, 5), (8, 9), (2, 7), (9, 1), (31, 8), (1, 1)] + [(), (11,), (0, 3)] * (kind != "muon")


def rate_of(k):
    return 1.0 if k % 3 else 0.5


def gradient(step, k, shape, dtype):
    """`None` now and then, so that step counts differ."""
    return None if (step, k) == (1, 2) else noise((step, k), shape, dtype)


def in_one_process(kind, dtype):
    rule, shapes, wide = RULES[kind](), shapes_for(kind), np.float64 if dtype is np.float64 else np.float32
    values, steps = [noise(k, shape, dtype).astype(wide) for k, shape in enumerate(shapes)], [0] * len(shapes)
    states = [
        {slot: sp.Parameter(meta).init_data().data for slot, meta in rule.state(shape, wide).items()}
        for shape in shapes
    ]
    for step in range(STEPS):
        given = {k: g.astype(wide) for k, s in enumerate(shapes) if (g := gradient(step, k, s, dtype)) is not None}
        factor = CLIP / max(CLIP, np.sqrt(sum(np.square(g, dtype=float).sum() for g in given.values())))
        for k, g in given.items():
            steps[k] += 1
            if g.size:
                prepared = np.array(g * factor + DECAY * values[k], wide)
                rule.update(values[k], prepared, states[k], 0.1 * rate_of(k), steps[k])
    return values


def train(kind, dtype, path, until, turn):
    mesh, shapes = two_axes(), shapes_for(kind)
    entries = [ENTRIES[(k + turn) % 6] if len(shape) == 2 else None for k, shape in enumerate(shapes)]
    params = sp.ParameterTuple(
        sp.Parameter(noise(k, shape, dtype), f"p{k}", layout=entry and mesh.layout(*entry), learning_rate=rate_of(k))
        for k, (shape, entry) in enumerate(zip(shapes, entries))
    )
    optimizer = sp.optim.Optimizer(params, RULES[kind](), 0.1, DECAY, sp.ClipGradByGlobalNorm(CLIP))
    if sp.checkpoint_exists(path):
        sp.load(path, params, optimizer)
    for step in range(optimizer.steps, until):
        for k, p in enumerate(params):
            if (whole := gradient(step, k, p.shape, dtype)) is not None:
                rows = sp.SelectedRows(range(p.shape[0]), whole[:, p.slices[1]]) if k == 1 else None
                p.grad = rows or whole[(*p.slices, ...)]
        optimizer.step()
    sp.save(path, params, optimizer)
    params.check_replicas()
    return [p.gather() for p in params]


@pytest.mark.ranks(1, 4, 6)
@pytest.mark.parametrize("dtype", [np.float64, sp.bfloat16])
@pytest.mark.parametrize("kind", RULES)
def test_a_rule_matches_one_process_and_resumes_on_other_ranks(kind, dtype, shared_tmp_path, chunking):
    world, path = sp.world(), shared_tmp_path / "c"
    if world.rank == 0:
        sp.simulate(train, kind, dtype, path, 2, 1, ranks=3)
    world.barrier()
    expected = in_one_process(kind, dtype)
    for place in (path, shared_tmp_path / "unbroken"):
        for actual, values in zip(train(kind, dtype, place, STEPS, 0), expected, strict=True):
            close(actual, values, 1e-10 if dtype is np.float64 else 2**-8)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}])
@pytest.mark.parametrize("in_bfloat16", [True, False])
def test_muon_matches_pytorchs(options, in_bfloat16, monkeypatch):
    torch = pytest.importorskip("torch")
    if not in_bfloat16:  # without PyTorch's rounding, the formulas agree closely
        monkeypatch.setattr(torch, "bfloat16", torch.float32)
    starts = [noise(k, shape, np.float32) for k, shape in enumerate([(12, 30), (30, 12), (1, 5)])]
    ours, tensors = [sp.Parameter(start) for start in starts], [torch.tensor(start) for start in starts]
    optimizers = sp.optim.Muon(ours, 0.02, **options), torch.optim.Muon(tensors, 0.02, **options)
    for step in range(5):
        for p, tensor in zip(ours, tensors):
            p.grad = noise((step, 9), p.shape, np.float32)
            tensor.grad = torch.tensor(p.grad)
        for optimizer in optimizers:
            optimizer.step()
    for p, tensor, start in zip(ours, tensors, starts):
        assert np.abs(p.data - tensor.numpy()).max() < (0.05 if in_bfloat16 else 1e-4) * np.abs(p.data - start).max()


@pytest.mark.ranks(3)
def test_whole_state_is_balanced_and_can_be_gathered():
    params = [sp.Parameter(sp.initializer("normal", (n, 6)), f"w{n}") for n in (9, 2, 3, 4, 5)]
    optimizer = sp.optim.Muon([*params, sp.Parameter(np.zeros((4, 6), np.float32), "last")])
    for p in optimizer.params:
        p.grad = np.ones(p.shape)
    optimizer.step()
    held = sum(s.data.nbytes for s in optimizer.state if s.name.startswith("momentum"))
    assert (
        sorted(sp.world().all_gather(held) // 24) == [8, 9, 10]
        and optimizer.params.summary(optimizer).state_bytes == 240
    )
    close(optimizer.state["momentum.w5"].gather(), np.full((5, 6), 0.05), 1e-6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rule", [Lion, Factored])
def test_layerwise_copies_and_frozen_parameters(rule, shared_tmp_path):
    def run(path, rank):
        own = sp.Parameter(np.zeros((2 + rank, 3)), "own", layerwise_parallel=True)
        late = sp.Parameter(np.zeros((4, 3)), "late", requires_grad=False)
        for steps in (1, 2):
            optimizer = sp.optim.Optimizer([own, late], rule(), 0.1)
            if steps == 2:
                sp.load(path, optimizer.params, optimizer)
            for step in range(steps):
                own.grad, late.grad, late.requires_grad = noise(rank, own.shape), noise(5, late.shape), bool(step)
                optimizer.step()
            sp.save(path, optimizer.params, optimizer)
        return own.data, late.data

    rank = sp.world().rank
    for actual, expected in zip(
        run(shared_tmp_path / "c", rank), sp.simulate(run, shared_tmp_path / str(rank), rank, ranks=1)[0]
    ):
        assert expected.any()
        same_bits(actual, expected)


def broken(**members):
    return type("Broken", (Lion,), members)()


DECLARATIONS = {
    "needs a `name`": {"name": "a/b"},
    "must be True or False": {"whole": 0},
    "must define update": {"update": sp.optim.Rule.update},
    "must return a dict": {"state": lambda *_: None},
    "is ndarray; use sp.initializer": {"state": lambda _, shape, dtype: {"m": np.zeros(shape)}},
    "'step' cannot name state": {"state": lambda _, shape, dtype: {"step": sp.initializer(0, shape)}},
    "set whole = True": {"state": lambda _, shape, dtype: {"m": sp.initializer(0, shape[:1])}},
    "ZeroDivisionError": {"state": lambda *_: {} if sp.world().rank == 0 else 1 / 0},
    "ranks disagree": {"state": lambda _, shape, dtype: {"m": sp.initializer(sp.world().rank, shape)}},
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("message", DECLARATIONS)
def test_a_wrong_declaration_names_the_rule_on_every_rank(message):
    p = sp.Parameter(sp.initializer("ones", (4, 3)), "w")
    with pytest.raises((ValueError, sp.CollectiveError), match=message) as caught:
        sp.optim.Optimizer([p], broken(**DECLARATIONS[message]), 0.1)
    assert "Broken" in str(caught.value) and not p.is_init


UPDATES = {
    "ZeroDivisionError": lambda data, state: 1 / 0,
    "returned a value": lambda data, state: data - 1,
    "another object": lambda data, state: state.update(momentum=state["momentum"] + 1),
    "in the middle of the update": lambda data, state: sp.world().barrier(),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("message", UPDATES)
def test_a_wrong_update_on_one_rank_raises_on_all_and_is_never_saved(message, whole, shared_tmp_path):
    def update(_, data, grad, state, rate, step):
        data -= 1
        return UPDATES[message](data, state) if sp.world().rank == 1 else None

    params = sp.ParameterTuple(sp.Parameter(np.zeros((6, 2)), name) for name in "abc")
    optimizer = sp.optim.Optimizer(params, broken(update=update, whole=whole), 0.1)
    for p in params:
        p.grad = np.ones(p.shape)
    with pytest.raises(RuntimeError, match=rf"rule Broken \('lion'\) failed on '.', on rank 1: .*{message}"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="stopped half way"):
        sp.save(shared_tmp_path / "c", params)
    assert sp.world().all_reduce(1) == 3


@pytest.mark.ranks(2)
def test_a_rule_that_fails_at_once_everywhere_changes_nothing():
    p = sp.Parameter(np.zeros(4), "w")
    optimizer, p.grad = sp.optim.Optimizer([p], Lion(beta=None), 1.0), np.ones(4)
    with pytest.raises(RuntimeError, match="TypeError"):
        optimizer.step()
    optimizer.rule.beta = 0.5 + sp.world().rank
    with pytest.raises(sp.CollectiveError, match=r"Lion.*'beta': 0.5.*'beta': 1.5"):
        optimizer.step()
    optimizer.rule.beta = 0.5
    optimizer.step()
    assert p.data.tolist() == [-1] * 4 and optimizer.steps == 1


def test_muon_refuses_what_is_no_matrix_once_it_is_trained():
    bias = sp.Parameter(np.zeros(3), "bias", requires_grad=False)
    optimizer, bias.requires_grad = sp.optim.Muon([bias]), True
    for refused in (optimizer.step, lambda: sp.optim.Muon([bias])):
        with pytest.raises(ValueError, match=r"'bias'.*2-D.*Combined"):
            refused()


def test_thousands_of_small_tensors_take_one_call():
    optimizer = sp.optim.Optimizer([sp.Parameter(np.zeros(3)) for _ in range(2000)], Lion(), 1.0)
    for p in optimizer.params:
        p.grad = np.ones(3)
    optimizer.step()
    assert optimizer.rule.calls == 1 and all((p.data == -1).all() for p in optimizer.params)
