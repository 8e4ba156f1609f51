"""Across two hosts with a limited link. A suite is named for the link's Gbit/s and the ranks on each host.

The suite "gigabit" has a user's own loop under each split, with one rank on each host.
"""

import math

import cases_models
import cases_steps
import cases_torch
import cases_training
from timing import case

SHAPES = [(1024, 1024), (1024,)] * 6
SIZE, TRANSFORMER = 4 * sum(map(math.prod, SHAPES)), 4 * 18_914_304
MIXTRAL = 4 * 44_077_568


def step():
    return cases_steps.step(SHAPES) | {"`Allreduce` alone": cases_steps.gradient_mean(SHAPES)["mpi4py"]}


for _rate in (1, 2.5):
    for _ranks in (1, 2, 3, 4):
        _suite, _where = f"link-{_rate}-{_ranks}", f"{_ranks} on each, {_rate} Gbit/s"
        _has_target = (_rate, _ranks) == (1, 4)
        case(
            f"AdamW step, {_where}",
            _suite,
            {"Gloo + fused": 1.5, "bytes": 1.05} if _has_target else {},
            step,
            size=SIZE,
        )
    _suite, _where, _has_target = f"link-{_rate}-1", f"512 tokens, {_rate} Gbit/s", _rate == 1
    _own_loop = "gigabit" if _has_target else _suite
    case(
        f"replicated transformer, in a DDP script's loop, {_where}",
        _own_loop,
        {"DDP": 1, "DDP, 5 MB buckets": 1} if _has_target else {},
        cases_training.whole_loop,
        512,
        size=TRANSFORMER,
    )
    case(
        f"replicated transformer, with `accumulate` and no clip, {_where}",
        _suite,
        {"DDP": 1, "DDP, 5 MB buckets": 1} if _has_target else {},
        cases_training.whole_step,
        512,
        size=TRANSFORMER,
    )
    case(
        f"sharded transformer, {_where}",
        _own_loop,
        {"FSDP2": 2.2} if _has_target else {},
        cases_torch.sharded,
        True,
        512,
        size=TRANSFORMER,
    )
case(
    "sharded transformer, units kept whole, 1 Gbit/s", "link-1-1", {}, cases_torch.sharded, False, 512, size=TRANSFORMER
)
for _count, _target in (2, {"`pipelining`": 1}), (4, {"`pipelining`": 1}):
    _name = f"the transformer in two stages, 256 tokens in {_count} micro-batches, 1 Gbit/s"
    case(_name, "gigabit", _target, cases_models.stages, _count, size=TRANSFORMER)
case("the Mixtral with split experts, 1 Gbit/s", "gigabit", {"transformers": 1.3}, cases_models.experts, size=MIXTRAL)
case("broadcast, 4 on each, 1 Gbit/s", "link-1-4", {}, cases_steps.broadcast, SHAPES, size=SIZE)
