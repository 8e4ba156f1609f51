"""A split weight works wherever a program uses it: outside its unit or its Linear, through views, and twice derived."""

import contextlib
import copy
import functools
import gc
import io
import weakref

import pytest
from expect import close
from module_pairs import PLAN, Backbone, Pair, penalty_after, plain_loss, samples
from torch_models import torch

import shardparam as sp

nn, checkpoint = torch.nn, torch.utils.checkpoint.checkpoint
SPLITS = ["sharded", "tensor-parallel", "both"]


def penalty_before(model, x):
    return torch.cat([weight.flatten() for weight in model.parameters()]).norm() + plain_loss(model, x)


def layers_called_directly(model, x):
    block = model.blocks[1]
    return model.blocks[0](block.probe(model.first(x)) @ block.probe.weight, []).sin().mean()


def weights_of_linears(model, x):
    up, down = model.blocks[0].up, model.blocks[1].down
    return ((model(x) @ up.weight.T + up.bias) * down.weight[1]).sin().mean()


def side_losses_too(model, x):
    side_losses = []
    return model(x, side_losses).sin().mean() + sum(side_losses)


def one_side_loss_alone(model, x):
    side_losses = []
    model(x, side_losses)
    return side_losses[0]


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def view_from_inside_a_unit(model, x):
    views = []
    with model.blocks[0].probe.register_forward_hook(lambda layer, *_: views.append(layer.weight.T[:, 1:])):
        return (model(x) @ views[0]).sin().mean()


LOSSES = [penalty_after, penalty_before, layers_called_directly, weights_of_linears, side_losses_too]
LOSSES += [one_side_loss_alone, gradient_penalty, view_from_inside_a_unit]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("split", SPLITS[:2])
def test_a_weight_gets_its_gradient_wherever_it_is_used(split):
    for loss_of in LOSSES:
        Pair(split).train(loss_of)


@pytest.mark.ranks(6)
def test_a_weight_that_is_split_both_ways_does_too():
    for loss_of in LOSSES:
        Pair("both").train(loss_of, steps=1)


@pytest.mark.ranks(2, ranks_per_host=1)
@pytest.mark.parametrize("options", [{}, {"regather": False}, {"units": nn.Linear}], ids=str)
def test_prefetching_and_the_units_change_nothing(options):
    for loss_of in LOSSES:
        Pair("sharded", **options).train(loss_of, steps=3)


@pytest.mark.ranks(3)
def test_an_exact_loop_weighs_such_gradients_too():
    for loss_of in penalty_before, layers_called_directly:
        Pair("sharded").train(loss_of, exact=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_under_activation_checkpointing(is_reentrant):
    def make():
        model = Backbone()
        model.run_block = lambda block, *args: checkpoint(block, *args, use_reentrant=is_reentrant)
        return model

    def one_checkpoint_around_it_all(model, x):
        def run(x):
            return model.blocks[1](model.blocks[0](x @ model.blocks[1].up.weight[:5], []), [])

        return checkpoint(run, model.first(x), use_reentrant=is_reentrant).sin().mean()

    losses = [penalty_before, weights_of_linears, one_checkpoint_around_it_all]
    if not is_reentrant:  # whose side losses have no graph, in one process too
        losses += [side_losses_too, one_side_loss_alone, gradient_penalty]
    for loss_of in losses:
        Pair("sharded", make).train(loss_of)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("split", SPLITS[:2])
def test_pytorchs_attention_reads_the_weights_of_its_linears(split):
    def make():
        return nn.Sequential(*(nn.TransformerEncoderLayer(5, 1, 7, dropout=0.0, batch_first=True) for _ in range(2)))

    def loss_of(model, x):
        tokens = torch.stack([x, x.cos()], 1)
        return (model(tokens) * model[1].self_attn(tokens, tokens, tokens)[0]).sin().mean()

    options = {"units": [nn.Linear]} if split == "sharded" else {}
    pair = Pair(split, make, {"*.linear1": "column", "*.linear2": "row"}, **options)
    pair.train(loss_of)
    with torch.inference_mode():
        close(*(loss_of(module.eval(), samples(5)) for module in pair))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("split", SPLITS)
def test_a_split_weight_looks_whole(split):
    pair = Pair(split)
    for weight, expected in zip(*(module.parameters() for module in pair)):
        assert (weight.shape, weight.numel(), len(weight)) == (expected.shape, expected.numel(), len(expected))
        assert torch.equal(weight, expected) and weight.tolist() == expected.tolist()
        assert torch.equal(torch.zeros_like(weight), torch.zeros_like(expected))
        close(weight.detach().numpy(), expected.detach().numpy())
    with pytest.raises(RuntimeError, match=r"state_dict.*sp\.torch\.gathered"):
        pair.model.state_dict()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("split", SPLITS)
def test_autograd_gives_a_weights_whole_gradient_and_derives_it_again(split):
    def second_derivative(module):
        weight = module.blocks[0].down.weight
        (slope,) = torch.autograd.grad(plain_loss(module, samples(0)), weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [weight, module.blocks[1].up.bias])

    for found, expected in zip(*map(second_derivative, Pair(split))):
        close(found, expected)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("split", SPLITS)
def test_backward_for_chosen_weights(split):
    pair = Pair(split)
    for module in pair:
        weight = module.blocks[0].up.weight
        penalty_after(module, samples(0)).backward(inputs=[weight])
        assert weight.grad.shape == weight.shape and module.blocks[0].up.bias.grad is None
    pair.optimizer.step()
    torch.optim.SGD(pair.reference.parameters(), 0.1).step()
    pair.assert_same()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_sharded_weights_grad_does_not_pass_for_differentiable():
    model = Pair("sharded").model
    plain_loss(model, samples(0)).backward(create_graph=True)
    with pytest.raises(RuntimeError, match=r"cannot differentiate.*torch\.autograd\.grad"):
        model.first.weight.grad.norm()


@pytest.mark.ranks(2)
def test_torch_func_runs_through_a_sharded_module():
    def slopes(module):
        return torch.vmap(torch.func.grad(lambda x: weights_of_linears(module, x)))(samples(0))

    close(*(slopes(module).detach() for module in Pair("sharded")))


def write_in_every_way(module):
    up, down = module.blocks[0].up, module.blocks[1].down
    up.weight.data.mul_(0.5).add_(down.weight.data.T)
    up.bias.detach()[2:4] = 3.0
    down.weight.data = down.weight.data.flip(0)
    down.weight.data[1].clamp_(max=0.1)
    nn.init.constant_(down.bias, 0.25)
    with torch.no_grad():
        torch._foreach_mul_(list(module.parameters()), 0.9)
        torch.add(up.weight, 1, out=up.weight)
    with torch.inference_mode():
        up.weight.data.sub_(0.75)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("split", SPLITS)
def test_a_write_reaches_the_slices(split):
    pair = Pair(split)
    for module in pair:
        write_in_every_way(module)
    pair.assert_same()
    pair.train(plain_loss)
    values = Backbone().double().state_dict()
    for module in pair:
        module.load_state_dict({name: torch.full_like(tensor, 0.1) for name, tensor in values.items()})
    pair.assert_same()


@pytest.mark.ranks(2)
def test_a_write_in_a_units_forward_reaches_the_slices():
    def shrink(layer, _):
        layer.weight.data.mul_(0.9)

    pair = Pair("sharded")
    for module in pair:
        module.blocks[0].up.register_forward_pre_hook(shrink)
        plain_loss(module, samples(0)).backward()
    pair.optimizer.step()
    torch.optim.SGD(pair.reference.parameters(), 0.1).step()
    pair.assert_same()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split", SPLITS[:2])
def test_a_write_that_cannot_reach_them_raises_and_changes_nothing(split):
    pair = Pair(split)
    weight = pair.model.blocks[0].up.weight
    view = weight.detach()
    with pytest.raises(sp.CollectiveError, match=r"different values to 'blocks\.0\.up\.weight'"):
        view.fill_(sp.world().rank)
    with pytest.raises(RuntimeError, match="no_grad"):
        weight.zero_()
    with pytest.raises(RuntimeError, match="shape"), torch.no_grad():
        weight.t_()
    with pytest.raises(RuntimeError, match=r"cannot become torch\.float32"):
        weight.data = weight.data.float()
    with pytest.raises(ValueError, match="read-only"):
        view.numpy()[0] = 0
    with pytest.raises(RuntimeError, match=r"data_ptr.*sp\.torch\.gathered"):
        weight.data_ptr()
    assert torch.equal(view, pair.reference.blocks[0].up.weight)
    pair.assert_same()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("split", ["shard", "tensor_parallel"])
def test_the_step_notices_replicas_that_were_written_differently(split):
    model, mesh = Backbone().double(), sp.Mesh(copies=2, x=2)
    params = sp.from_torch(model, mesh=mesh, **{split: "x"}, plan=None if split == "shard" else PLAN)
    optimizer = sp.optim.SGD(params, 0.1)
    with pytest.raises(sp.CollectiveError, match=r"replicas of 'blocks\.0\.up\.weight' differ"):
        for factor in 1, 1 + mesh["copies"].rank:
            model.blocks[0].up.weight.data.mul_(factor)
            plain_loss(model, samples(0)).backward()
            optimizer.step()


@pytest.mark.ranks(4, ranks_per_host=2)
@pytest.mark.parametrize("split", SPLITS)
def test_a_kept_view_follows_its_weight(split):
    def views_of(module):
        views = [module.blocks[0].up.weight.detach().T[1:], module.blocks[1].down.weight.data.view(torch.int64)]
        with module.blocks[1].probe.register_forward_hook(lambda layer, *_: views.append(layer.bias.detach()[1:])):
            module(samples(0))
        return views

    pair = Pair(split)
    found, expected = map(views_of, pair)
    pair.train(plain_loss)
    close(found[1].view(torch.float64), expected[1].view(torch.float64))
    for views in found, expected:
        views[2].add_(1)
        views[0].mul_(views[2])
    pair.assert_same()
    torch.save(found[0], file := io.BytesIO())
    close(torch.load(io.BytesIO(file.getvalue())), expected[0])
    close(copy.deepcopy(found[2]), expected[2])


@pytest.mark.ranks(2)
def test_a_weight_that_one_rank_uses_alone_raises_on_all():
    weights = list(Pair("sharded").model.parameters())
    with pytest.raises(sp.CollectiveError, match=r"(?s)use of 'first\.weight'.*barrier"):
        sp.world().barrier() if sp.world().rank else weights[0].sum()


@pytest.mark.ranks(4)
def test_only_the_ranks_along_the_axis_take_part():
    torch.manual_seed(0)
    model, mesh = Backbone(), sp.Mesh(copies=2, dp=2)
    expected = model.first.weight.sum().item()
    sp.from_torch(model, mesh=mesh, shard="dp")
    if mesh["copies"].rank:
        assert model.first.weight.sum().item() == expected
        model.blocks[1](torch.ones(5), []).sum().backward()
    sp.world().barrier()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("read", [torch.tensor, torch.ones(1).new_tensor, functools.partial(torch.asarray, copy=True)])
def test_a_function_that_cannot_fetch_a_sharded_weight_raises(read):
    pair = Pair("sharded")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"weight\.clone\(\)"):
            read(pair.model.first.weight)
        pair.train(plain_loss, steps=1)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight, gradient.T @ x


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split", ["sharded", "tensor-parallel"])
def test_a_custom_function_takes_a_split_weight(split):
    Pair(split).train(lambda model, x: Product.apply(model(x), model.blocks[0].up.weight).sin().mean())


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.ranks(2, ranks_per_host=1)
@pytest.mark.parametrize("is_in_backward", [False, True])
@pytest.mark.parametrize("clears", ["model", "optimizer"])
def test_zero_grad_gives_a_clean_state_after_an_interrupt(is_in_backward, clears):
    def fail_later(layer, args, output):
        output.register_hook(interrupt)

    pair = Pair("sharded")
    model, x = pair.model, samples(0)
    penalty_after(model, x).backward()
    earlier = penalty_before(model, x)
    hook = model.blocks[0].up.register_forward_hook(fail_later if is_in_backward else interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        penalty_after(model, x).backward()
    getattr(pair, clears).zero_grad()
    earlier.backward()
    pair.optimizer.step()
    penalty_before(pair.reference, x).backward()
    torch.optim.SGD(pair.reference.parameters(), 0.1).step()
    pair.train(plain_loss)


def whole_units(model):
    units = next(iter(model.parameters())).shardparam_guard.link.sharding._units
    return sum(unit._is_fetched for unit in units)


@pytest.mark.ranks(2)
def test_units_stay_whole_only_while_a_second_derivative_may_need_them():
    model = Pair("sharded").model
    penalty = gradient_penalty(model, samples(0))
    assert whole_units(model) == 3
    del penalty
    with torch.no_grad():
        model(samples(0))
    assert whole_units(model) == 0


@pytest.mark.ranks(4)
@pytest.mark.parametrize("split", SPLITS)
def test_a_dropped_module_is_freed(split):
    pair = Pair(split)
    for loss_of in penalty_after, gradient_penalty, view_from_inside_a_unit:
        pair.train(loss_of, steps=1)
    with contextlib.suppress(KeyboardInterrupt), pair.model.blocks[0].register_forward_hook(interrupt):
        pair.model(samples(0))
    left = [weakref.ref(pair.model), *(weakref.ref(p.data) for p in pair.params)]
    del pair
    for _ in range(2):  # one thread collects at a time
        sp.world().barrier()
        gc.collect()
    sp.world().barrier()
    assert not any(ref() is not None for ref in left)
