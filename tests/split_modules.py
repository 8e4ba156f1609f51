"""Splitting a small module along a tensor-parallel axis, and comparing it with a copy that stays whole."""

import copy

import pytest
from expect import close

import shardparam as sp

torch = pytest.importorskip("torch")
nn = torch.nn


def numbers(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def forms(params):
    """By block, what the summary says of its form."""
    rows = params.summary().partition("\n\nblock ")[2].splitlines()[1:]
    return dict(row.split(maxsplit=1) for row in rows)


class Mlp(nn.Module):
    """A column and its row, with a module or a function of this one and the features between them."""

    def __init__(self, middle, hidden=14):
        super().__init__()
        self.up, self.middle, self.down = nn.Linear(5, hidden), middle, nn.Linear(hidden, 5)

    def forward(self, x):
        features = self.up(x)
        return self.down(self.middle(features) if isinstance(self.middle, nn.Module) else self.middle(self, features))


class Twins:
    """A split module and a whole copy, which take the same steps."""

    def __init__(self, make, **options):
        torch.manual_seed(0)
        self.split = make().double()
        self.whole = copy.deepcopy(self.split)
        self.params = sp.from_torch(self.split, tensor_parallel="tp", **options)
        self._optimizers = sp.optim.SGD(self.params, 0.1), torch.optim.SGD(self.whole.parameters(), 0.1)

    def __iter__(self):
        return iter((self.split, self.whole))

    @property
    def forms(self):
        return [form.partition(":")[0] for form in forms(self.params).values()]

    def assert_train_alike(self, shape=(3, 4, 5), loss_of=lambda model, x: model(x).sin().mean()):
        """The losses, the inputs' gradients, the generator's state and the weights, over two steps."""
        for step in range(2):
            seen = []
            for model, optimizer in zip(self, self._optimizers):
                torch.manual_seed(step)
                x = numbers(*shape, seed=step).requires_grad_()
                loss = loss_of(model, x)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                seen.append((loss.detach(), x.grad, torch.rand(2)))
            for found, expected in zip(*seen):
                close(found, expected, 1e-10)
        for name, weight in self.whole.named_parameters():
            close(self.params[name].gather(), weight.detach(), 1e-10)
