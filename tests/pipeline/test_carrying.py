"""Whatever way a model has of handing a value on, a later stage gets it or the model is refused."""

import collections
import dataclasses
import gc
import types

import pytest
from expect import close
from pipeline.staged import Twins
from torch_models import torch

import shardparam as sp

nn = torch.nn


class Layer(nn.Linear):
    def __init__(self, note):
        super().__init__(5, 5)
        self.register_buffer("level", torch.ones(()))
        self.note = note

    def forward(self, x, *context):
        self.note(self, x := super().forward(x).tanh(), *context)
        return x


class Net(nn.Module):
    """Its forward is given as a function of the module and a batch."""

    def __init__(self, run, note=lambda *_: None):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.layers = nn.Linear(5, 5), nn.ModuleList(Layer(note) for _ in range(4))
        self.run, self.calls = run, 0

    def forward(self, x):
        return self.run(self, x)

    def through(self, x, *context):
        for layer in self.layers:
            x = layer(x, *context)
        return x.sin().mean()


def samples(step, replicas):
    generator = torch.Generator().manual_seed(step)
    return [[torch.randn(3 + k, 5, generator=generator) for k in range(3)] for _ in range(replicas)]


def twins_of(make, **split):
    mesh = sp.Mesh(pp=2, dp=-1)
    return Twins(make(), mesh, make(), loss_of=nn.Module.__call__, pipeline="pp", **split)


def assert_trains(twins, batches=samples):
    for step in range(2):
        twins.step(step, batches)
    twins.assert_same()


@dataclasses.dataclass(slots=True)
class Slots:
    total: object = 0


class Empty:
    pass


def in_an_argument(make, add, read):
    def run(net, x):
        return net.through(x, context := make()) + read(context)

    return lambda: Net(run, lambda _, x, context: add(context, x.square().mean()))


def in_a_class():
    class Registry:
        losses = ()

        @classmethod
        def add(cls, x):
            cls.losses += (x.square().mean(),)

    def run(net, x):
        Registry.losses = ()
        return net.through(x) + sum(Registry.losses)

    return Net(run, lambda _, x: Registry.add(x))


def in_a_python_module():
    scope = {"state": types.ModuleType("state")}
    exec("def note(layer, x): state.total = state.total + x.square().mean()", scope)

    def run(net, x):
        scope["state"].total = 0
        return net.through(x) + scope["state"].total

    return Net(run, scope["note"])


def in_a_dict_by_module():
    net, seen = Net(lambda net, x: net.through(x) + sum(out.square().mean() for out in seen.values())), {}
    for layer in net.layers:
        layer.register_forward_hook(lambda module, _, out: seen.__setitem__(module, out))
    return net


def with_tensor_hooks():
    def run(net, x):
        for layer in net.layers:
            (x := layer(x)).register_hook(lambda gradient: 2 * gradient)
        return x.sin().mean()

    return Net(run)


WAYS = {
    "slots": in_an_argument(Slots, lambda c, loss: setattr(c, "total", c.total + loss), lambda c: c.total),
    "deque": in_an_argument(collections.deque, collections.deque.append, sum),
    "empty object": in_an_argument(Empty, lambda c, x: vars(c).setdefault("all", []).append(x), lambda c: sum(c.all)),
    "class": in_a_class,
    "Python module": in_a_python_module,
    "dict by module": in_a_dict_by_module,
    "tensor hooks": with_tensor_hooks,
    "a stem": lambda: Net(lambda net, x: net.through(net.stem(x).relu())),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", WAYS)
def test_it_is_carried_in_training_and_in_evaluation(way):
    assert_trains(twins := twins_of(WAYS[way]))
    if way != "tensor hooks":
        with torch.no_grad():
            close(*(model(samples(5, 1)[0][0]) for model in twins), 1e-5)


def counting_afterwards(net, x):
    loss = net.through(x * (1 + net.calls))
    net.calls += 1
    return loss


def with_a_penalty(net, x):
    h = x = x.requires_grad_()
    for layer in net.layers:
        h = h + layer(h)
    return torch.autograd.grad(h.sum(), x, create_graph=True)[0].square().mean()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (counting_afterwards, r"'layers\.0' with other arguments"),
        (with_a_penalty, "gradient penalty"),
        (lambda net, x: net.through(x) * net.layers[0].level, r"'layers\.0\.level'.*lies at pp=0"),
    ],
    ids=["a count", "a gradient", "a buffer"],
)
def test_what_would_differ_is_refused(run, cause):
    with pytest.raises(RuntimeError, match=cause):
        twins_of(lambda: Net(run)).backward(samples(0, 1)[0])


@pytest.mark.ranks(2)
def test_batches_of_any_class_are_compared():
    twins = twins_of(lambda: Net(Net.through))
    batch = Empty()
    batch.x, batch.target = torch.ones(3, 5), torch.tensor(sp.world().rank)
    with pytest.raises(sp.CollectiveError, match="different micro-batches"):
        sp.torch.backward(twins.optimizer, lambda batch: twins.model(batch.x) * batch.target, [batch])


@pytest.mark.ranks(2)
def test_no_tensor_outlives_its_step():
    twins, counts = twins_of(WAYS["deque"]), []
    for step in range(4):
        twins.step(step, samples)
        sp.world().barrier()
        gc.collect()
        counts.append(sum(type(found).__name__ == "Remote" for found in gc.get_objects()))
        sp.world().barrier()
    assert counts[-1] <= counts[0]


@pytest.mark.ranks(2)
def test_a_compiled_model_trains_as_one_process():
    twins = twins_of(WAYS["a stem"])
    twins.model.compile(backend="aot_eager")
    assert_trains(twins)


@pytest.mark.ranks(4)
def test_a_replica_may_skip_all_the_units_of_a_sharded_stage():
    def run(net, x):
        for layer in net.layers[2 * (len(x) == 2) :]:
            x = layer(x)
        return x.sin().mean()

    twins = twins_of(lambda: Net(run), shard="dp")
    assert_trains(twins, lambda step, _: [[x[:count] for x in samples(step, 1)[0]] for count in (2, 3)])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("failing", range(4))
def test_an_exception_on_one_rank_of_a_sharded_stage_raises_on_all_and_changes_nothing(failing):
    twins, rank = twins_of(lambda: Net(Net.through), shard="dp"), sp.world().rank

    def fail(_, args):
        if rank == failing and len(args[0]) == 4:
            raise ZeroDivisionError("a bad batch")

    layer, kind = twins.model.layers[failing // 2 * 2], ZeroDivisionError if rank == failing else sp.CollectiveError
    with layer.register_forward_pre_hook(fail), pytest.raises(kind, match="a bad batch"):
        twins.backward(samples(0, 1)[0])
    twins.optimizer.zero_grad()
    assert_trains(twins)


@pytest.mark.ranks(2)
def test_a_sequence_with_one_activation_in_several_places():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 5), relu := nn.ReLU(), nn.Linear(5, 5), relu, nn.Linear(5, 5), relu)

    assert_trains(Twins(make(), sp.Mesh(dp=1, pp=2), loss_of=lambda model, x: model(x).mean(), pipeline="pp"))
