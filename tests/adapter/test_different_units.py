"""The ranks of a sharded module may run different units, and `generate` may end at different tokens."""

import copy

import numpy as np
import pytest
from architectures import build, tokens
from module_pairs import samples
from torch_models import assert_same_weights, torch

import shardparam as sp

checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


class Skipping(torch.nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = torch.nn.Linear(5, 5), reentrant
        self.layers = torch.nn.ModuleList(torch.nn.Linear(5, 5) for _ in range(4))

    def forward(self, x, route):
        x = self.first(x)
        for layer in (self.layers[k] for k in route):
            x = (layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)).tanh()
        return x.square().mean()


def random_batch(rng):
    return samples(int(rng.integers(99)), rng.integers(1, 4)), rng.integers(4, size=rng.integers(5))


@pytest.mark.ranks(3, ranks_per_host=2)
@pytest.mark.parametrize("seed", range(9))
def test_random_routes_train_as_one_process(seed):
    rng, world = np.random.default_rng(seed), sp.world()
    torch.manual_seed(seed)
    model = Skipping([None, False, True][seed % 3]).double()
    reference = copy.deepcopy(model)
    ours = sp.optim.AdamW(sp.from_torch(model, shard="dp", regather=seed < 6), 0.1)
    theirs = torch.optim.AdamW(reference.parameters(), 0.1)
    for step in range(3):
        passes = [[random_batch(rng), random_batch(rng)] for _ in range(world.size)]
        if step % 2:
            for batch in ours.accumulate(passes[world.rank], lambda batch: len(batch[0]), exact=seed == 4):
                model(*batch).backward()
        else:
            sp.torch.backward(ours, lambda batch: model(*batch), passes[world.rank], lambda batch: len(batch[0]))
        ours.step()
        batches = [batch for its in passes for batch in its]
        (sum(reference(x, route) * len(x) for x, route in batches) / sum(len(x) for x, _ in batches)).backward()
        theirs.step()
        theirs.zero_grad()
    assert_same_weights(model, reference, 1e-9)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"synced_gpus": True}], ids=str)
@pytest.mark.parametrize("name", ["llama", "t5", "lora"])
def test_generate_ends_where_each_ranks_own_would(name, options):
    model, mesh = build("llama" if name == "lora" else name), sp.Mesh(dp=2, tp=2)
    if name == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    replica = mesh["dp"].rank
    options = options | {"input_ids": tokens(replica, 1, 3), "max_new_tokens": 2 + 3 * replica, "eos_token_id": None}
    expected = model.generate(**options | {"synced_gpus": False})
    sp.from_torch(model, mesh=mesh, shard="dp", tensor_parallel="tp")
    assert torch.equal(model.generate(**options), expected)
