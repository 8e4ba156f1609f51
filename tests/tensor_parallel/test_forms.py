"""The trial lets a block's features stay split only where that changes nothing."""

import functools

import pytest
from expect import close
from split_modules import Mlp, Twins, forms, nn, numbers, torch

import shardparam as sp

functional, checkpoint = nn.functional, pytest.importorskip("torch.utils.checkpoint").checkpoint
PLAN = {"up": "column", "down": "row"}


class Mixing(nn.Module):
    """Mixes the features by a weight that starts at zero."""

    def __init__(self):
        super().__init__()
        self.share = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.share * x.mean(-1, keepdim=True)


class Clamping(nn.PReLU):
    def forward(self, x):
        self.weight.data.clamp_(max=0.1)
        return super().forward(x)


MIDDLES = {
    "elementwise": (nn.GELU, "fast"),
    "in place": (lambda: nn.ReLU(inplace=True), "fast"),
    "one weight for all features": (nn.PReLU, "fast"),
    "a weight that is written": (Clamping, "safe"),
    "a dropout module": (nn.Dropout, "fast"),
    "a weight for each feature": (lambda: nn.LayerNorm(14), "safe"),
    "softmax": (lambda: nn.Softmax(-1), "safe"),
    "gated halves": (lambda: lambda _, h: functional.glu(h).repeat(1, 1, 2), "safe"),
    "a weight that starts at zero": (Mixing, "safe"),
    "a tiny share": (lambda: lambda _, h: h + 1e-8 * h.sum(-1, keepdim=True), "safe"),
    "NaN is dropped": (lambda: lambda _, h: h / h.nan_to_num().abs().amax(-1, keepdim=True), "safe"),
    "the largest few": (lambda: lambda _, h: h * (h >= h.topk(3).values[..., -1:]), "safe"),
    "by position": (lambda: lambda _, h: h * torch.arange(h.shape[-1]), "safe"),
    "by width": (lambda: lambda _, h: h / h.shape[-1], "safe"),
    "a branch on values": (lambda: lambda _, h: h if h.max() < 100 else -h, "safe"),
    "a random branch": (lambda: lambda _, h: h if torch.rand(()) < 0.6 else h.softmax(-1), "safe"),
    "noise": (lambda: lambda _, h: functional.dropout(h), "safe"),
    "the row's bias": (lambda: lambda mlp, h: h * mlp.down.bias.sum(), "safe"),
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("middle", MIDDLES)
def test_whatever_runs_between_a_column_and_its_row_is_right(middle):
    make, form = MIDDLES[middle]
    twins = Twins(lambda: Mlp(make()), plan=PLAN)
    twins.assert_train_alike()
    assert twins.forms == [form]


@pytest.mark.ranks(2)
def test_the_verdict_does_not_depend_on_the_weights_values():
    def make():
        mlp = Mlp(lambda _, h: h * h.sum(-1, keepdim=True) + h)
        for weight in mlp.up.parameters():
            nn.init.zeros_(weight)
        return mlp

    Twins(make).assert_train_alike()


class Gated(Mlp):
    def forward(self, x):
        return self.down(self.up(x) * x.mean(-1, keepdim=True))


class SharedSlope(Mlp):
    def forward(self, x):
        return self.middle(super().forward(x))


class SharedDropout(Mlp):
    def forward(self, x):
        return self.middle(self.down(self.middle(self.up(x))))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "make", [lambda: Gated(None), lambda: SharedSlope(nn.PReLU()), lambda: SharedDropout(nn.Dropout(), hidden=10)]
)
def test_what_acts_on_both_split_and_whole_features_is_right(make):
    Twins(make).assert_train_alike()


@pytest.mark.ranks(3)
def test_an_inner_weight_may_be_thawed_later_and_used_outside():
    twins = Twins(lambda: Mlp(nn.PReLU().requires_grad_(False)))
    twins.assert_train_alike()
    for model in twins:
        model.requires_grad_(True)
    twins.assert_train_alike(loss_of=lambda model, x: model(x).sin().mean() + model.middle.weight.square().sum())
    assert twins.forms == ["fast"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("route", ["result", "attribute", "argument", "closure"])
def test_a_loss_over_the_features_may_leave_by_any_route(route):
    outer = []

    class Sparse(Mlp):
        def forward(self, x, losses):
            features = self.up(x)
            loss = features.square().mean()
            if route == "attribute":
                self.loss = loss
            elif route == "argument":
                losses.append(loss)
            elif route == "closure":
                outer.append(loss)
            return self.down(features), loss if route == "result" else 0

    def loss_of(model, x):
        losses = []
        output, loss = model(x, losses)
        return output.mean() + loss + getattr(model, "loss", 0) + sum(losses) + sum(outer.pop() for _ in outer[:])

    Twins(lambda: Sparse(None)).assert_train_alike(loss_of=loss_of)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.shapes, self.generator = [], torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls += 1
        self.shapes.append(x.shape[:-1])
        return x * torch.rand((), generator=self.generator) * torch.rand(())


@pytest.mark.ranks(2)
def test_the_trial_leaves_no_trace():
    twins, calls = Twins(lambda: Mlp(Counting())), []
    twins.split.register_forward_hook(lambda *_: calls.append("block"))
    twins.split.up.register_forward_pre_hook(lambda *_: calls.append("column"))
    twins.assert_train_alike()
    assert twins.forms == ["fast"] and calls == ["column", "block"] * 2
    assert twins.split.middle.calls == 2 and twins.split.middle.shapes == [(3, 4)] * 2


@pytest.mark.ranks(2)
def test_the_trial_is_repeated_when_the_mode_the_hooks_or_the_modules_change():
    twins = Twins(lambda: Mlp(lambda mlp, h: h if mlp.training else h.softmax(-1)))

    def form_after(change):
        changes = [change(model) for model in twins]
        twins.assert_train_alike()
        return twins.forms[0], changes

    modes = nn.Module.train, nn.Module.eval, nn.Module.train
    assert [form_after(set_mode)[0] for set_mode in modes] == ["fast", "safe", "fast"]
    form, handles = form_after(lambda model: model.up.register_forward_hook(lambda _, __, h: h.softmax(-1)))
    assert form == "safe" and "a hook on 'up'" in forms(twins.params)["Mlp"]
    assert form_after(lambda _: handles.pop().remove())[0] == "fast"
    assert form_after(lambda model: setattr(model, "middle", nn.Softmax(-1)))[0] == "safe"
    assert form_after(lambda model: setattr(model, "middle", nn.AlphaDropout(0)))[0] == "fast"
    assert form_after(lambda model: setattr(model.middle, "p", 0.5))[0] == "safe"


@pytest.mark.ranks(2)
def test_the_trial_is_repeated_when_a_number_changes():
    twins = Twins(lambda: Mlp(lambda mlp, h: h.softmax(-1) if mlp.step > 100 else h))
    for step, form in [(1, "fast"), (101, "safe")]:
        for model in twins:
            model.step = step
        twins.assert_train_alike()
        assert twins.forms == [form]


@pytest.mark.ranks(3)
def test_a_hook_on_one_rank_sees_all_features():
    twins, seen = Twins(lambda: Mlp(nn.Tanh())), []
    twins.assert_train_alike()
    if sp.world().rank == 1:
        for model in twins:
            model.middle.register_forward_hook(lambda _, __, h: seen.append(h.detach()))
    twins.assert_train_alike()
    assert twins.forms == ["safe"]
    if sp.world().rank == 1:
        close(seen[0], seen[1], 1e-10)


class Heads(nn.Module):
    """Attention that knows only its number of heads, so that a rank's features would make narrower ones."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        heads = [layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v)]
        return self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


@pytest.mark.ranks(2)
def test_a_single_token_does_not_decide_for_many():
    twins = Twins(Heads)
    twins.assert_train_alike((3, 1, 8))
    twins.assert_train_alike((3, 4, 8))


@pytest.mark.ranks(2)
def test_layers_that_are_called_from_outside_their_block_are_safe():
    twins = Twins(lambda: Mlp(nn.Tanh()))
    twins.assert_train_alike()
    twins.assert_train_alike(loss_of=lambda mlp, x: mlp.down(mlp.up(x).softmax(-1)).mean() + mlp(x).sin().mean())


class Checkpointed(Mlp):
    """Recomputes some of its steps."""

    def __init__(self, start, stop, is_reentrant, activation):
        super().__init__(nn.Sequential(activation(), nn.Dropout(0.3)))
        self.last, self.recomputed, self.is_reentrant = nn.Dropout(0.3), (start, stop), is_reentrant

    def forward(self, x):
        (start, stop), steps = self.recomputed, [self.up, self.middle, self.down, self.last]

        def run(some, x):
            return functools.reduce(lambda x, step: step(x), some, x)

        x = checkpoint(run, steps[start:stop], run(steps[:start], x), use_reentrant=self.is_reentrant)
        return run(steps[stop:], x)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("activation", [nn.Tanh, nn.PReLU])
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize(("start", "stop"), [(0, 4), (0, 2), (1, 2), (1, 4)])
def test_dropout_is_that_of_one_process_under_any_checkpoint(start, stop, is_reentrant, activation):
    twins = Twins(lambda: nn.Sequential(*(Checkpointed(start, stop, is_reentrant, activation) for _ in range(2))))
    twins.assert_train_alike()
    assert twins.forms == ["safe" if is_reentrant and activation is nn.PReLU else "fast"] * 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_repeats_each_call_in_its_own_form(is_reentrant):
    def loss_of(model, x):
        with model.middle.register_forward_hook(lambda *_: None):
            hooked = checkpoint(model, x, use_reentrant=is_reentrant)
        return (hooked * checkpoint(model, x, use_reentrant=is_reentrant)).mean()

    Twins(lambda: Mlp(nn.Sequential(nn.Tanh(), nn.Dropout()))).assert_train_alike(loss_of=loss_of)


@pytest.mark.ranks(2)
def test_ranks_with_different_seeds_drop_out_alike():
    twins = Twins(lambda: Mlp(nn.Dropout()))
    torch.manual_seed(0)
    expected = twins.whole(numbers(3, 5))
    torch.manual_seed(sp.world().rank)
    close(twins.split(numbers(3, 5)).detach(), expected.detach(), 1e-10)


def softmax_by_hand(features):
    whole = sp.torch.all_gather(features, sp.world(), -1, grad="same").softmax(-1)
    return sp.torch.split(whole, sp.world(), -1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("is_hook", [False, True])
def test_a_block_that_calls_collectives_runs_as_planned(is_hook):
    class Middle(nn.PReLU):
        softmax = staticmethod(lambda features: features)

        def forward(self, features):
            return self.softmax(super().forward(features))

    twins = Twins(lambda: Mlp(Middle()), plan=PLAN | {"middle": "partial"})
    for model, softmax in zip(twins, [softmax_by_hand, lambda features: features.softmax(-1)]):
        if is_hook:
            model.middle.register_forward_hook(lambda _, __, features, softmax=softmax: softmax(features))
        else:
            model.middle.softmax = softmax
    twins.whole.eval(), twins.split.eval()
    twins.assert_train_alike()
    assert twins.forms == ["as planned"]


@pytest.mark.ranks(2)
def test_in_a_block_that_runs_as_planned_dropout_differs_only_on_what_is_split():
    masks = []

    def middle(_, features):
        masks.append((functional.dropout(features) == 0).numpy())
        return softmax_by_hand(features)

    model = nn.Sequential(Mlp(middle, hidden=200), nn.Dropout())
    sp.from_torch(model, tensor_parallel="tp", plan={"0.up": "column", "0.down": "row"})
    outputs = sp.world().all_gather(model(torch.ones(40, 5)).detach().numpy()[None])
    inner = sp.world().all_gather(masks[-1][None])
    assert (inner[0] != inner[1]).any() and (outputs[0] == outputs[1]).all()
