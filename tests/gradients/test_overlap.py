"""`gathered` across hosts, where values are fetched ahead and gradients leave in the background."""

import numpy as np
import pytest
from expect import finish_background, noise, same_bits

import shardparam as sp

ORDERS = [[0, 1, 2, 2, 1, 0]] * 3 + [[0, 2, 1, 1, 0], [0, 1, 2, 2, 1, 0]] * 2


def train():
    mesh, rank, room, seen = sp.Mesh(dp=-1), sp.world().rank, np.empty((7, 9)), []
    layouts = [mesh.layout("dp", None), mesh.layout(None, "dp"), mesh.layout("dp", None)]
    weights = [sp.Parameter(noise(k, (7, 9)), f"w{k}", layout=layout) for k, layout in enumerate(layouts)]
    bias = sp.Parameter(np.zeros((7, 9)), "bias", layout=mesh.layout(None, None))
    layers = [sp.ParameterTuple([w, bias]) for w in weights]
    optimizer = sp.optim.Adam([*weights, bias], 0.1)
    for step, order in enumerate(ORDERS):
        for k in order:
            with layers[k].gathered("dp"):
                seen.append(weights[k].data.copy())
                weights[k].grad = bias.grad = np.multiply(weights[k].data, rank + k + 1, out=room)
            room[...] = np.nan
            if (step, k, rank) == (2, 0, 1):
                weights[1].data[0] += 1  # behind our back, and after it has been fetched
        if step == 1:
            seen.append(weights[0].grad.copy())
        optimizer.step()
    return [*seen, bias.data]


@pytest.mark.ranks(2, 4, 6, ranks_per_host=1)
def test_the_bits_are_those_of_one_host(chunking):
    world = sp.world()
    for found, expected in zip(train(), sp.simulate(train, ranks=world.size)[world.rank], strict=True):
        same_bits(found, expected)


@pytest.mark.ranks(2, ranks_per_host=1)
def test_the_next_layer_is_sent_during_this_one_and_only_once():
    world, layout = sp.world(), sp.Mesh(dp=-1).layout("dp")
    layers = [sp.ParameterTuple([sp.Parameter(np.zeros(20_000), layout=layout)]).init_data() for _ in range(3)]
    for _ in range(4):
        start, sent = world.traffic().between_hosts, []
        for layer in layers:
            with layer.gathered("dp"):
                finish_background()
                sent.append(round((world.traffic().between_hosts - start) / 80_000))
        for layer in layers:
            layer[0].data += 1
    assert sent == [2, 3, 3]


@pytest.mark.ranks(2, ranks_per_host=1)
def test_a_layer_that_was_guessed_may_have_been_resharded():
    mesh = sp.Mesh(dp=-1)
    layers = [sp.ParameterTuple([sp.Parameter(noise(k, (8, 6)), layout=mesh.layout("dp", None))]) for k in range(2)]
    for turn in range(3):
        for k, layer in enumerate(layers):
            with layer.init_data().gathered("dp"):
                same_bits(layer[0].data, noise(k, (8, 6)))
        if turn == 1:
            layers[1][0].reshard(mesh.layout(None, "dp"))
