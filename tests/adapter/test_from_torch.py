import numpy as np
import pytest
from expect import close, noise

import shardparam as sp

torch = pytest.importorskip("torch")


class Net(torch.nn.Module):
    def __init__(self, seed, sparse=False):
        super().__init__()
        self.table = torch.nn.Embedding(11, 6, sparse=sparse)
        self.first, self.tied, self.frozen, self.unused = (torch.nn.Linear(6, 6) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("calls", torch.tensor(seed))
        self.register_buffer("scratch", torch.zeros(2), persistent=False)
        self.double()
        for k, p in enumerate(self.parameters()):
            p.data.copy_(torch.from_numpy(noise((seed, k), p.shape)) / 2)

    def forward(self, tokens):
        self.calls = self.calls + 1
        return self.tied(self.frozen(self.first(self.table(tokens)).tanh())).square().mean()


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("reduce_first", [False, True])
def test_training_follows_one_pytorch_process_on_unequal_batches(sparse, reduce_first, shared_tmp_path):
    world = sp.world()
    model, reference = Net(world.rank, sparse), Net(0)
    ours, theirs = sp.optim.AdamW(sp.from_torch(model), 0.05), torch.optim.AdamW(reference.parameters(), 0.05)
    for step in range(5):
        if step == 3:
            model.frozen.requires_grad_(True), reference.frozen.requires_grad_(True)
        tokens = torch.from_numpy(np.random.default_rng(step).integers(0, 11, 3))
        theirs.zero_grad()
        reference(tokens).backward()
        mine = tokens.tensor_split(world.size)[world.rank]
        ours.zero_grad()
        model(mine).backward()
        if reduce_first:
            ours.params.all_reduce_grads(weight=len(mine))
            close(model.first.weight.grad, reference.first.weight.grad)
        ours.step(len(mine))
        theirs.step()
        assert all(p.grad is None for p in model.parameters())
    sp.save(shared_tmp_path / "c", ours.params, ours)
    restored = Net(7)
    optimizer = sp.optim.AdamW(sp.from_torch(restored))
    sp.load(shared_tmp_path / "c", optimizer.params, optimizer)
    for name, expected in reference.state_dict().items():
        close(model.state_dict()[name], expected, 1e-9)
        close(restored.state_dict()[name], expected, 1e-9)
    assert "tied.weight" not in ours.params and "scratch" not in ours.params


@pytest.mark.ranks(2)
def test_bfloat16_shares_memory_and_gradients_accumulate():
    model = torch.nn.Linear(2, 1, bias=False, dtype=torch.bfloat16)
    optimizer = sp.optim.SGD(sp.from_torch(model), 1.0)
    p = optimizer.params["weight"]
    p.data[...] = 8
    for _ in range(2):
        model(torch.full((2,), 1.0 + sp.world().rank, dtype=torch.bfloat16)).backward()
        optimizer.params.all_reduce_grads()
    p.accumulate_grad([[1, 1]])
    optimizer.params.scale_grads(0.5)
    assert p.grad.dtype == sp.bfloat16 and model.weight.grad.tolist() == [[2, 2]]
    optimizer.step()
    assert model.weight.tolist() == [[6, 6]]
    model.float()
    with pytest.raises(RuntimeError, match="moved 'weight'"):
        optimizer.step()


def test_other_libraries_gradients_are_not_copied():
    jax = pytest.importorskip("jax")
    p = sp.Parameter(np.zeros(1000, np.float32))
    p.grad = tensor = torch.ones(1000)
    assert p.grad.ctypes.data == tensor.data_ptr()
    p.grad = array = jax.grad(lambda x: x.sum())(p.data)
    assert p.grad.ctypes.data == array.unsafe_buffer_pointer() and p.grad.all()


def test_replaced_tensors_and_repeated_sums_are_followed(tmp_path):
    model = torch.nn.BatchNorm1d(1)
    params = sp.from_torch(model)
    model.running_mean.data = model.running_mean.data + 5
    sp.save(tmp_path / "c", params)
    model.running_mean.zero_()
    sp.load(tmp_path / "c", params)
    assert model.running_mean.item() == 5
    model.weight.sum().backward()
    params.all_reduce_grads(mean=False)
    model.weight.sum().backward()
    params.all_reduce_grads(mean=False)
    assert model.weight.grad.item() == 2
    model.weight = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(RuntimeError, match="moved 'weight'"):
        sp.save(tmp_path / "c", params)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("sparse", [False, True])
def test_micro_batches_follow_one_pytorch_process(sparse):
    world = sp.world()
    model, reference = Net(0, sparse), Net(0)
    ours, theirs = sp.optim.AdamW(sp.from_torch(model), 0.05), torch.optim.AdamW(reference.parameters(), 0.05)
    for step in range(3):
        tokens = torch.from_numpy(np.random.default_rng(step).integers(0, 11, 10))
        theirs.zero_grad()
        reference(tokens).backward()
        theirs.step()
        for batch in ours.accumulate(tokens.split([1, 4, 2, 3])[world.rank :: world.size], weight=len):
            for _ in range(2):
                (model(batch) / 2).backward()
        ours.step()
    for p, expected in zip(model.parameters(), reference.parameters()):
        close(p.detach(), expected.detach(), 1e-9)
    for batch in ours.accumulate([tokens, tokens]):
        model(batch).backward()
    model(tokens).backward()
    with pytest.raises(RuntimeError, match="got a gradient after the loop"):
        ours.step()


def test_memory_that_pytorch_has_freed_is_never_touched():
    model = torch.nn.BatchNorm1d(100_000)
    params = sp.from_torch(model)
    model.share_memory()
    params["running_var"].data += 1
    assert (model.running_var == 2).all()
    with pytest.raises(RuntimeError, match="moved 'weight'"):
        params["weight"].data.sum()


def test_pytorchs_habits_are_told_what_to_pass(tmp_path):
    model = torch.nn.Linear(2, 2)
    params = sp.from_torch(model, shard="dp")
    for call in lambda: sp.optim.AdamW(model.parameters()), lambda: sp.save(tmp_path / "c", model):
        with pytest.raises(TypeError, match=r"not PyTorch's (Parameter|Linear); pass what sp.from_torch"):
            call()
    with pytest.raises(TypeError, match="Combined"):
        sp.optim.AdamW([{"params": params}])
    with pytest.raises(AttributeError, match="takes a parameter's name"):
        sp.optim.AdamW(params, apply_decay_param_fun=lambda p: p.ndim > 1).step()


def test_a_disagreement_names_the_users_line_and_not_pytorchs():
    def run():
        sp.from_torch(model := torch.nn.Linear(2, 2), shard="dp")
        if sp.world().rank:
            model(torch.ones(2))
        sp.world().barrier()

    with pytest.raises(sp.CollectiveError, match="test_from_torch") as caught:
        sp.simulate(run, ranks=2)
    assert "module.py" not in str(caught.value)
