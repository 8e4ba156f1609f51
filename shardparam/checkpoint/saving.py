"""`save`: each rank writes one file, and rank 0 commits them."""

import contextlib
import json
import os
from typing import Any

import numpy as np

from shardparam.base.errors import CheckpointError, WrongTypeError, check_flag
from shardparam.checkpoint.background import Saving
from shardparam.checkpoint.contents import Contents, finish_saving, without_collections
from shardparam.checkpoint.shard import Shard
from shardparam.checkpoint.staging import COMMON_FOLDER, Around, Staging
from shardparam.parameters.parameter_tuple import ParameterTuple, as_tuple
from shardparam.runtime import job
from shardparam.slices import comparison
from shardparam.slices.interim import Use


def _as_json(extra: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise WrongTypeError(f"a checkpoint's extra must be JSON data, which {type(value).__name__} is not")

    return json.loads(json.dumps(extra, default=plain))


def save(path: Any, params: Any, optimizer: Any = None, extra: Any = None, wait: bool = True) -> Saving | None:
    """Collective over the world: durably and atomically write a checkpoint folder.

    Args:
        path: the folder, on a file system that all ranks share. A checkpoint that is there is replaced.
        params: a `ParameterTuple`, or a list of parameters.
        optimizer: an optimizer or average, or a list of them, whose state is saved too.
        extra: JSON data, which `load` returns. Rank 0's is kept.
        wait: if false, return as soon as the values are copied, with a handle that has `wait()` and `done()`. A failure
            is then raised by `wait()`, by the next save or load, or at exit.
    """
    return save_inside(contextlib.nullcontext, path, params, optimizer, extra, wait)


def save_inside(around: Around, path: Any, params: Any, optimizer: Any, extra: Any, wait: bool) -> Saving | None:
    members = as_tuple(params).members
    with members.world.operation, without_collections():
        finish_saving(members.world)
        contents = Contents("save", Use.UPDATE if optimizer else Use.READ, path, members, optimizer)
        extra = _as_json(extra)
        from_lowest = _settle(contents, check_flag(wait, "wait"))
        return _write(contents, from_lowest, extra, wait, around)


def _settle(contents: Contents, wait: bool) -> set[str]:
    """Collective over the world: agree on what is stored. Returns the names whose replicas may differ."""
    lazy = {key for key, v in contents.variables.items() if not v.is_init and key not in contents.state}
    # Replicas need agree only if they are trained together, which a tuple's `init_data` or a reduction begins.
    together = {key for key, v in contents.variables.items() if v.slice.synced or v.slice.compared} | lazy
    untrained = {key for key, v in contents.variables.items() if not (v.requires_grad and key in together)}
    needed = {key for key, v in contents.state.items() if v.is_init or key not in contents.optional}
    steps = {(key, v.data.item() if v.is_init else 0) for key, v in contents.state.items() if v.name == "steps"}
    lazy, untrained, needed, all_steps = contents.world.agree(
        f"save({contents.path!r}{', wait=False' * (not wait)})", (lazy, untrained, needed, steps),
        lambda a, b: [*map(set.union, a, b)], contents.details,
    )  # fmt: skip
    if len(all_steps) > len(steps):  # an average's step sends nothing, so it may overtake a save on some ranks
        raise CheckpointError(
            f"the ranks have made different numbers of steps, {sorted(all_steps)}, so nothing was replaced; "
            "step on every rank, and save between steps"
        )
    for key in contents.state.keys() - needed:
        del contents.state[key], contents.variables[key]
    if lazy:
        ParameterTuple(v for key, v in contents.variables.items() if key in lazy).init_data()
    trained = [v.slice for key, v in contents.variables.items() if key not in untrained and key not in contents.state]
    comparison.compare(contents.world, trained, "save: the replicas")
    return untrained | contents.state.keys()


def _write(contents: Contents, from_lowest: set[str], extra: Any, wait: bool, around: Around) -> Saving | None:
    world, staging = contents.world, None

    def prepare() -> str:
        nonlocal staging
        staging = None if world.rank else Staging(contents, extra, around)
        return staging.folder if staging else ""

    def plan() -> Shard:
        if not os.path.isdir(folder):
            raise CheckpointError(f"cannot see {folder}, which rank 0 has made; {COMMON_FOLDER}")
        shard = Shard(contents, from_lowest)
        if not wait:
            shard.take_snapshot()
        return shard

    try:
        folder = world.agree("save: the folder", contents.together("preparing", prepare))
        shard = contents.together("planning", plan)
        if not wait:
            return _start(contents, Saving(world, contents.path, folder, shard, staging))
        sums = world.collect("save: the checksums", contents.together("writing", lambda: shard.write(folder)))
        contents.together("committing", lambda: staging.commit(sums) if staging else None)
        return None
    except BaseException as error:
        if staging:
            staging.abandon(error)
        raise


def _start(contents: Contents, saving: Saving) -> Saving:
    try:
        contents.together("starting", saving.start)
    except BaseException as error:
        saving.finish_alone(str(error) or "the save was interrupted")
        raise
    job.finish_at_exit(contents.world, saving)
    return saving
