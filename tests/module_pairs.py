"""A small module that is split, side by side with its copy in one process."""

import copy

from torch_models import assert_same_weights, torch

import shardparam as sp

nn = torch.nn
PLAN = {"blocks.*.up": "column", "blocks.*.down": "row"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.probe = nn.Linear(5, 7), nn.Linear(7, 5), nn.Linear(5, 2)

    def forward(self, x, side_losses):
        x = x + self.down(self.up(x).tanh())
        side_losses.append(self.probe(x).square().mean())
        return x


class Backbone(nn.Module):
    """No size divides by two or three. Its blocks also hand out a loss by a list."""

    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(5, 5), nn.ModuleList(Block() for _ in range(2))
        self.run_block = nn.Module.__call__

    def forward(self, x, side_losses=None):
        x = self.first(x)
        for block in self.blocks:
            x = self.run_block(block, x, [] if side_losses is None else side_losses)
        return x


class Pair:
    """A module that is split, and its copy in one process."""

    def __init__(self, split, make=Backbone, plan=PLAN, prepare=None, **options):
        torch.manual_seed(0)
        self.model = make().double()
        self.reference = copy.deepcopy(self.model)
        if prepare:
            prepare(self.model)
        size = sp.world().size
        mesh = sp.Mesh(dp=-1, tp={"tensor-parallel": size, "both": min(2, size)}.get(split, 1))
        if split in ("sharded", "both"):
            options["shard"] = "dp"
        if split in ("tensor-parallel", "both"):
            options |= {"tensor_parallel": "tp", "plan": plan}
        self.params, self.replicas = sp.from_torch(self.model, mesh=mesh, **options), mesh["dp"]
        self.optimizer = sp.optim.SGD(self.params, 0.1)

    def train(self, loss_of, steps=2, **loop):
        """`loss_of(module, batch)` is a mean over samples, of which the replicas have unequally many."""
        for step in range(steps):
            batch = samples(step)
            mine = batch.tensor_split(self.replicas.size)[self.replicas.rank]
            for part in self.optimizer.accumulate(mine.tensor_split(2), len, **loop):
                loss_of(self.model, part).backward()
            self.optimizer.step()
            self.reference.zero_grad()
            loss_of(self.reference, batch).backward()
            torch.optim.SGD(self.reference.parameters(), 0.1).step()
        self.assert_same()

    def assert_same(self):
        assert_same_weights(self.model, self.reference, 1e-10)

    def __iter__(self):
        return iter((self.model, self.reference))


def samples(seed, count=7):
    return torch.randn(count, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def plain_loss(model, x):
    return model(x).sin().mean()


def penalty_after(model, x):
    return plain_loss(model, x) + 0.1 * sum(weight.square().sum() for weight in model.parameters())
