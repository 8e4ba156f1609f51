"""`torch.compile` under every split."""

import itertools

import pytest
from module_pairs import Pair, penalty_after, plain_loss, samples
from torch_models import torch

nn = torch.nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(5, 5), nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x


class Compiler:
    """Traces forward and backward as the default back end does, but needs no C++ compiler, and keeps the graphs."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield Compiler()
    torch.compiler.reset()


def compile_blocks(model, compiler):
    for block in model.blocks:
        block.compile(backend=compiler)
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split", ["sharded", "tensor-parallel"])
@pytest.mark.parametrize("what", ["the module", "blocks", "blocks, before from_torch", "the loss"])
def test_a_compiled_module_trains_as_one_process(split, what, compiler):
    pair = Pair(split, Network, prepare=lambda model: "before" in what and compile_blocks(model, compiler))
    loss_of = penalty_after if what == "the loss" else plain_loss
    compiled_loss = torch.compile(loss_of, backend=compiler) if what == "the loss" else loss_of
    compiled = torch.compile(pair.model, backend=compiler) if what == "the module" else pair.model
    if what == "blocks":
        compile_blocks(pair.model, compiler)
    pair.train(lambda model, x: compiled_loss(compiled, x) if model is pair.model else loss_of(model, x))
    assert compiler.graphs


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("split", "linears"), [("replicated", 7), ("sharded", 2)])
def test_one_graph_serves_a_replicated_module_or_all_sharded_blocks(split, linears, compiler):
    pair = Pair(split, Network)
    compiled = torch.compile(pair.model, backend=compiler, fullgraph=split == "replicated")
    for step in range(3):
        plain_loss(compiled, samples(step)).backward()
        torch.nn.utils.clip_grad_norm_(pair.model.parameters(), 0.1)
        pair.optimizer.step()
    (graph,) = compiler.graphs
    assert sum(node.target is nn.functional.linear for node in graph.graph.nodes) == linears


@pytest.mark.ranks(2, ranks_per_host=1)
def test_a_compiled_module_waits_for_values_from_other_hosts(compiler):
    pair = Pair("replicated", Network)
    compiled, calls = torch.compile(pair.model, backend=compiler), itertools.count()

    def loss_of(model, x):
        """The first steps are not compiled, so the compiler meets weights whose values are on their way."""
        return plain_loss(compiled if model is pair.model and next(calls) >= 4 else model, x)

    pair.train(loss_of, steps=5)
