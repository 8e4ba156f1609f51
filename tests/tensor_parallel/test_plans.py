"""Which layers a plan splits, and how."""

import pytest
from split_modules import Mlp, Twins, nn
from torch_models import assert_trains_as_one_process, build, torch, transformers

import shardparam as sp


def styles(module, **options):
    """By a Linear's name, the first letter of its style."""
    params = sp.from_torch(module, tensor_parallel="tp", **options)
    matrices = {p.name.removesuffix(".weight"): p for p in params if p.ndim == 2}
    return {n: "-" if p.slice_shape == p.shape else "cr"[p.slice_shape[0] == p.shape[0]] for n, p in matrices.items()}


class Linears(nn.Module):
    def __init__(self, *shapes):
        super().__init__()
        for number, shape in enumerate(shapes):
            self.add_module(str(number), nn.Linear(*shape))

    def forward(self, x):
        raise NotImplementedError


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(8, 8), (8, 8), (8, 8), (8, 8)], "cccr"),
        ([(8, 8), (8, 4), (8, 4), (8, 8)], "cccr"),
        ([(8, 4), (8, 4), (8, 16), (16, 8)], "cccr"),
        ([(8, 24), (8, 8)], "cr"),
        ([(8, 20), (20, 8), (8, 20)], "crc"),
        ([(8, 8), (8, 8), (8, 8), (8, 8), (8, 20), (20, 8)], "cccrcr"),
        ([(8, 20), (20, 3)], "cr"),
        ([(8, 1)], "r"),
    ],
)
def test_a_plan_is_derived_from_the_shapes(shapes, expected):
    assert "".join(styles(Linears(*shapes)).values()) == expected


class Clipped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-1e9, 1e9)


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x + x)


class ByHand(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


@pytest.mark.ranks(2)
def test_a_linear_is_known_by_what_it_computes():
    def make():
        transposed = transformers.pytorch_utils.Conv1D
        return nn.Sequential(Clipped(5, 5), Doubled(5, 5), ByHand(5, 7), transposed(7, 7), transposed(9, 7))

    assert [style != "-" for style in styles(make()).values()] == [False, False, True, True, True]
    Twins(make).assert_train_alike()


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "plan",
    [
        {"up": "column"},
        {"down": "row"},
        {"up": "row", "down": "column"},
        {"up": "colwise_gather_output", "down": "rowwise_split_input"},
        {"up": "packed_colwise", "down": "packed_rowwise", "middle": "sequence_parallel"},
        {"up": "colwise", "down": "rowwise", "middle": "replicated_with_grad_allreduce", "up.bias": "grouped_gemm"},
    ],
)
def test_any_plan_is_right(plan):
    Twins(lambda: Mlp(nn.PReLU()), plan=plan).assert_train_alike()


@pytest.mark.ranks(2)
def test_the_users_plan_splits_only_what_it_names():
    found = styles(build("plain"), plan={"blocks.0.0": "column", "blocks.0.2": "row"})
    assert {name: style for name, style in found.items() if style != "-"} == {"blocks.0.0": "c", "blocks.0.2": "r"}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("plan", [{"table": "vocabulary"}, {"head": "row"}, {"table": "vocabulary", "head": "row"}])
def test_a_tied_weight_may_be_split_for_either_of_its_layers(plan):
    assert_trains_as_one_process("plain", sp.Mesh(dp=1, tp=-1)["dp"], tensor_parallel="tp", plan=plan)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"head": "diagonal"}, "'head' has the style 'diagonal'"),
        ({"*.missing": "row"}, "matches no module"),
        ({"blocks.0.1": "column"}, "'blocks.0.1'.*Tanh"),
        ({"*.0.0": "column", "blocks.0.0": "row"}, "two styles"),
        ({}, "splits nothing"),
    ],
)
def test_a_plans_errors_in_naming_are_refused(plan, message):
    with pytest.raises(ValueError, match=message):
        sp.from_torch(build("plain"), tensor_parallel="tp", plan=plan)


@pytest.mark.ranks(2)
def test_a_module_with_nothing_to_split_is_refused():
    with pytest.raises(ValueError, match="no Linear and no embedding"):
        sp.from_torch(torch.nn.Conv2d(4, 4, 1), tensor_parallel="tp")
