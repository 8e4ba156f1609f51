"""Training a split model beside its copy in one process."""

import copy

from architectures import DECODER, tokens
from expect import close
from torch_models import torch, transformers

import shardparam as sp


def language_model(name, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **DECODER | sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def next_token_loss(model, ids):
    return model(ids, labels=ids).loss


def unequal_batches(step, replicas):
    """For each replica a list, of other lengths and sizes than the others'."""
    return [[tokens(100 * step + 10 * r + k, 1 + (k + r) % 3) for k in range(4 - r)] for r in range(replicas)]


class Twins:
    """A model that is split, and its copy, each with AdamW."""

    def __init__(self, model, mesh, reference=None, loss_of=next_token_loss, **split):
        self.model, self.reference, self._loss_of = model, reference or copy.deepcopy(model), loss_of
        self.params, self._replicas = sp.from_torch(model, mesh=mesh, **split), mesh["dp"]
        self.optimizer, self.theirs = (torch.optim.AdamW(m.parameters(), 0.01, eps=1e-3) for m in self)
        sp.torch.shard_optimizer(self.optimizer)

    def __iter__(self):
        return iter((self.model, self.reference))

    def backward(self, batches):
        return sp.torch.backward(self.optimizer, lambda batch: self._loss_of(self.model, batch), batches, weight=len)

    def step(self, number, batches_of=unequal_batches):
        by_replica = batches_of(number, self._replicas.size)
        loss, everyones = self.backward(by_replica[self._replicas.rank]), [b for its in by_replica for b in its]
        expected = sum(self._loss_of(self.reference, batch) * len(batch) for batch in everyones)
        (expected := expected / sum(map(len, everyones))).backward()
        close(loss, expected.item(), 1e-5)
        close(*(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05) for model in self), 1e-4)
        for optimizer in self.optimizer, self.theirs:
            optimizer.step()
            optimizer.zero_grad()

    def assert_same(self):
        with sp.torch.gathered(self.model):
            found = self.model.state_dict()
            for key, expected in self.reference.state_dict().items():
                close(found[key], expected, 2e-5)

    def resumed(self, model, folder, mesh, **split):
        """Twins that go on from here, with a new model under another split."""
        sp.save(folder, self.params, self.optimizer)
        twins = Twins(model, mesh, self.reference, self._loss_of, **split)
        twins.theirs = self.theirs
        sp.load(folder, twins.params, twins.optimizer)
        return twins
