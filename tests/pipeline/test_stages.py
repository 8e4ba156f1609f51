"""A module in pipeline stages computes what one process does, or is refused."""

import itertools
import weakref

import numpy as np
import pytest
from architectures import build, tokens
from expect import close
from pipeline.staged import Twins, language_model, next_token_loss
from torch_models import torch

import shardparam as sp
from shardparam.torch.pipeline.partition import balanced_starts

nn = torch.nn
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def stages():
    return sp.Mesh(dp=1, pp=-1)


def qwen2():
    with sp.torch.lazy():
        return language_model("qwen2", num_hidden_layers=4, tie_word_embeddings=True)


@pytest.mark.ranks(6, ranks_per_host=2)
def test_a_tied_model_in_uneven_sharded_stages_trains_and_resumes_as_one_process(shared_tmp_path):
    sp.from_torch(reference := qwen2()).init_data()
    plain = language_model("qwen2", num_hidden_layers=4, tie_word_embeddings=True)
    plain.load_state_dict(reference.state_dict())
    mesh, starts = sp.Mesh(pp=3, dp=2), ["model.layers.1", "model.layers.3"]
    twins = Twins(qwen2(), mesh, plain, pipeline="pp", stages=starts, shard="dp")
    held = {p.name.split(".")[2] if "layers" in p.name else p.name.split(".")[1] for p in twins.params if p.is_local}
    assert held == [{"embed_tokens", "0", "norm"}, {"1", "2", "norm"}, {"embed_tokens", "3", "norm"}][mesh["pp"].rank]
    for step in range(2):
        twins.step(step)
    mesh = sp.Mesh(dp=1, pp=2, tp=3)
    twins = twins.resumed(qwen2(), shared_tmp_path / "c", mesh, pipeline="pp", tensor_parallel="tp")
    twins.step(2)
    twins.assert_same()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["mixtral", "gpt2", "t5", "bart", "bert", "mamba"])
def test_an_architecture_trains_as_one_process(name):
    twins = Twins(build(name), stages(), loss_of=lambda m, ids: m(input_ids=ids, labels=ids).loss, pipeline="pp")
    for step in range(2):
        twins.step(step)
    twins.assert_same()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("reentrant", [False, True])
def test_collected_hidden_states_and_checkpointing_inside_the_units(reentrant):
    def loss_of(model, ids):
        out = model(ids, labels=ids, output_hidden_states=True)
        return out.loss + sum(state.square().mean() for state in out.hidden_states)

    model = language_model("llama", num_hidden_layers=3)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    twins = Twins(model, stages(), loss_of=loss_of, pipeline="pp")
    twins.step(0)
    twins.assert_same()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}], ids=str)
def test_a_plain_call_and_generate_give_every_stage_the_output(options):
    mesh = sp.Mesh(dp=2, pp=2)
    model, reference = Twins(build("llama"), mesh, pipeline="pp", shard="dp")
    ids = tokens(replica := mesh["dp"].rank)
    with torch.inference_mode():
        close(model(ids).logits, reference(ids).logits, 1e-5)
    made = []
    for each in model, reference:
        torch.manual_seed(1)
        made.append(each.generate(ids, max_new_tokens=3 + replica, eos_token_id=None, **options))
    assert torch.equal(*made)
    with pytest.raises(RuntimeError, match=r"sp\.torch\.backward"):
        model(ids)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain, self.norm = nn.Linear(5, 5), nn.Parameter(torch.tensor(1.0)), nn.BatchNorm1d(5)

    def forward(self, x, notes):
        self.side_loss = x.square().mean()
        notes.append(x.sum())
        return (self.gain * self.norm(self.linear(x))).tanh_()


class Tangled(nn.Module):
    """Its layers hand results on in every way but by returning them, and its own code has skips and weights."""

    def __init__(self, way="plainly"):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.layers, self.way = nn.Linear(5, 5), nn.ModuleList(Layer() for _ in range(3)), way
        self.norm, self.failing = nn.BatchNorm1d(5), None

    def forward(self, x):
        notes, hooked, skips = [], [], [x := self.stem(x)]
        with self.layers[0].linear.register_forward_hook(lambda _, __, output: hooked.append(output.mean())):
            for layer in reversed(self.layers) if self.way == "backwards" else self.layers:
                if self.way in ("checkpointed", "reentrant"):
                    x = checkpoint(layer, x, notes := [], use_reentrant=self.way == "reentrant") * 2
                else:
                    x = layer(x, notes) * 2
                x += skips[0]
                skips.append(x)
        if self.way == "with a weight":
            x = x * self.layers[0].gain
        sides = sum(layer.side_loss for layer in self.layers) + sum(notes) + hooked[0]
        return (self.norm(x) + skips[1]).sin().mean() + 0.1 * sides


def samples(step, replicas, count=4):
    generator = torch.Generator().manual_seed(step)
    return [[torch.randn(3 + k, 5, generator=generator) for k in range(count)]] * replicas


def tangled(way="plainly"):
    return Twins(Tangled(way), stages(), loss_of=nn.Module.__call__, pipeline="pp")


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_skips_lists_attributes_hooks_and_buffers_are_carried(count):
    twins = tangled()
    for step in range(2):
        twins.step(step, lambda step, replicas: samples(step, replicas, count))
    twins.assert_same()


@pytest.mark.ranks(3)
def test_a_checkpoint_around_a_unit():
    twins = tangled("checkpointed")
    for model in twins:
        model.eval()
    twins.step(0, samples)
    twins.assert_same()


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("way", "cause"),
    [
        ("backwards", r"'layers\.[01]' lies on stage"),
        ("reentrant", r"'layers\.[01]' of stage.*use_reentrant=False"),
        ("with a weight", r"'layers\.0\.gain'.*lies at pp=0"),
    ],
)
def test_what_cannot_be_staged_is_refused_on_every_stage(way, cause):
    with pytest.raises(RuntimeError, match=cause):
        tangled(way).backward(samples(0, 1)[0])
    sp.world().barrier()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", range(3))
@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_pre_hook"])
def test_an_exception_in_one_stage_raises_on_all_and_changes_nothing(stage, hook):
    twins, calls = tangled(), itertools.count()
    for model in twins:
        model.eval()

    def fail_in_the_second(*_):
        if next(calls) == 1:
            raise ZeroDivisionError("a bad batch")

    kind = ZeroDivisionError if sp.world().rank == stage else sp.CollectiveError
    with getattr(twins.model.layers[stage].linear, hook)(fail_in_the_second), pytest.raises(kind, match="a bad batch"):
        twins.backward(samples(0, 1)[0])
    twins.optimizer.zero_grad()
    twins.step(0, samples)
    twins.assert_same()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("difference", ["values", "count", "inside"])
def test_stages_with_different_micro_batches_raise(difference):
    twins, rank = tangled(), sp.world().rank
    batches = samples(rank * (difference == "values"), 1, 2 + rank * (difference == "count"))[0]
    with pytest.raises(sp.CollectiveError, match="micro-batches"):
        sp.torch.backward(twins.optimizer, lambda x: twins.model(x + rank * (difference == "inside")), batches)


@pytest.mark.ranks(3)
def test_a_stage_keeps_no_more_micro_batches_than_there_are_stages():
    model, alive, counts = language_model("llama", num_hidden_layers=3), weakref.WeakSet(), []

    class Marker:
        """It lives as long as its micro-batch's graph."""

        def __call__(self, _):
            pass

    def mark(module, args, output):
        output.grad_fn.register_prehook(marker := Marker())
        alive.add(marker)
        counts.append(len(alive))

    optimizer = sp.optim.SGD(sp.from_torch(model, pipeline="pp"), 0.1)
    model.model.layers[sp.world().rank].mlp.register_forward_hook(mark)
    sp.torch.backward(optimizer, lambda ids: next_token_loss(model, ids), [tokens(k) for k in range(12)])
    assert len(counts) == 12
    assert max(counts) <= 4 - sp.world().rank  # a module's hook or the loop may keep the one before for a moment


@pytest.mark.ranks(2)
def test_dropout_outside_the_units_is_the_same_on_every_stage():
    model, masks = nn.Sequential(nn.Sequential(nn.Linear(5, 5), nn.Dropout()), nn.Linear(5, 5)), []

    def loss_of(x):
        masks.append(torch.rand(()).item() + np.random.rand())
        return model(x).mean()

    torch.manual_seed(sp.world().rank)
    sp.torch.backward(sp.optim.SGD(sp.from_torch(model, pipeline="pp"), 0.1), loss_of, samples(0, 1)[0])
    first, second = sp.world().all_gather(np.array([masks]))
    assert list(first) == list(second)
    assert len(set(masks)) == 4


@pytest.mark.ranks(4)
def test_stages_that_are_cut_by_hand_share_a_clip_and_a_checkpoint(shared_tmp_path):
    torch.manual_seed(0)
    mesh, parts, reference = sp.Mesh(pp=2, dp=2), [], nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    pp, x = mesh["pp"], samples(0, 1)[0][1]
    for k, layer in enumerate(reference):
        parts.append(nn.ModuleDict({f"stage{k}": nn.Linear(5, 5)}))
        parts[k][f"stage{k}"].load_state_dict(layer.state_dict())
        sp.from_torch(parts[k], mesh=mesh.at(pp=k), shard="dp")
    weights = [weight for part in parts for weight in part.parameters()]
    optimizer = sp.torch.shard_optimizer(torch.optim.SGD(weights, 0.1))
    if pp.rank == 0:
        pp.send((middle := parts[0].stage0(x.chunk(2)[mesh["dp"].rank])).detach(), 1)
        middle.backward(torch.from_numpy(pp.recv(1)))
    else:
        parts[1].stage1(middle := torch.from_numpy(pp.recv(0)).requires_grad_()).square().mean().backward()
        pp.send(middle.grad, 0)
    reference(x).square().mean().backward()
    close(*(torch.nn.utils.clip_grad_norm_(its, 0.1) for its in (weights, reference.parameters())), 1e-5)
    optimizer.step()
    sp.save(shared_tmp_path / "c", optimizer.params, optimizer)
    torch.optim.SGD(reference.parameters(), 0.1).step()
    for k, layer in enumerate(reference):
        close(sp.open_checkpoint(shared_tmp_path / "c")[f"stage{k}.weight"].read(), layer.weight.detach(), 1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stages": ["layers.7"]}, "'layers.7', which is no unit"),
        ({"stages": ["layers.2", "layers.1"]}, "must name 1 units"),
        ({"units": []}, "2 stages need as many units"),
        ({"shard": "pp"}, "names an axis twice"),
    ],
)
def test_wrong_options_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        sp.from_torch(Tangled(), pipeline="pp", **options)


@pytest.mark.parametrize("seed", range(20))
def test_no_other_cuts_are_more_even(seed):
    def unevenness(starts):
        return sum(sum(sizes[a:b]) ** 2 for a, b in itertools.pairwise([*starts, len(sizes)]))

    rng = np.random.default_rng(seed)
    sizes = rng.integers(20, size=rng.integers(1, 8)).tolist()
    count = rng.integers(1, len(sizes) + 1)
    found = balanced_starts(sizes, count)
    assert len(set(found)) == count
    others = itertools.combinations(range(1, len(sizes)), count - 1)
    assert unevenness(found) == min(unevenness([0, *cuts]) for cuts in others)
