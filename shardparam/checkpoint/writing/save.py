"""`save`: the ranks agree on what is stored, each writes one file, and rank 0 commits them."""

import contextlib
import os
from typing import Any, NamedTuple

from shardparam.base.errors import CheckpointError, WrongTypeError, check_flag
from shardparam.base.progress import progress
from shardparam.checkpoint.contents import Contents, finish_background_save, paused_garbage_collection
from shardparam.checkpoint.format import tagged_json
from shardparam.checkpoint.writing.background import BackgroundSave
from shardparam.checkpoint.writing.shard import Shard
from shardparam.checkpoint.writing.staging import SHARED_FOLDER_ADVICE, Around, Staging
from shardparam.parameters.members import Members
from shardparam.parameters.parameter_tuple import ParameterTuple, as_tuple
from shardparam.runtime import job
from shardparam.slices import comparison
from shardparam.slices.interim import Use


def save(path: Any, params: Any, optimizer: Any = None, extra: Any = None, wait: bool = True) -> BackgroundSave | None:
    """Collective over the world: durably and atomically write a checkpoint folder.

    Args:
        path: the folder, on a file system that all ranks share. A checkpoint that is there is replaced.
        params: a `ParameterTuple`, or a list of parameters.
        optimizer: an optimizer or average, or a list of them, whose state is saved too.
        extra: what `load` returns: JSON data, and tuples, sets, other keys, bytes, arrays and tensors, as in the state
            of a scheduler or a generator. Rank 0's is kept.
        wait: if false, return as soon as the values are copied, with a handle that has `wait()` and `done()`. A failure
            is then raised by `wait()`, by the next load, by the next save once that is written, or at exit.
    """
    return save_inside(contextlib.nullcontext(), path, params, optimizer, extra, wait)


def save_inside(
    around: Around, path: Any, params: Any, optimizer: Any, extra: Any, wait: bool
) -> BackgroundSave | None:
    """Collective over the world: `save`, which rank 0 makes inside the context `around`."""
    members, wait = as_tuple(params).members, check_flag(wait, "wait")
    with members.world.operation, paused_garbage_collection():
        try:
            finish_background_save(members.world)
        except CheckpointError as earlier:
            # This may be the job's last chance, and raising may end it. So the save comes first, and to its end.
            try:
                _save(around, path, members, optimizer, extra, wait=True)
            except Exception as error:
                error.add_note(f"The save before it has failed too: {earlier}")
                raise
            raise CheckpointError(f"{path} is saved, but the save before it has failed: {earlier}") from None
        return _save(around, path, members, optimizer, extra, wait)


def _save(around: Around, path: Any, members: Members, optimizer: Any, extra: Any, wait: bool) -> BackgroundSave | None:
    contents = Contents("save", Use.UPDATE if optimizer else Use.READ, path, members, optimizer)
    world, staging = contents.world, None
    encoded_extra, refusal = None, ""
    if world.rank == 0:
        try:
            encoded_extra = tagged_json.encode(extra, "extra")
        except WrongTypeError as error:
            refusal = str(error)
    from_lowest = _agree_on_contents(contents, wait, refusal)

    def prepare() -> str:
        nonlocal staging
        if world.rank:
            return ""
        staging = Staging(contents, encoded_extra, around)
        return staging.folder

    def plan() -> Shard:
        if not os.path.isdir(folder):
            raise CheckpointError(f"cannot see {folder}, which rank 0 has made; {SHARED_FOLDER_ADVICE}")
        shard = Shard(contents, from_lowest)
        if not wait:
            shard.take_snapshot()
        return shard

    try:
        folder = world.agree("save: the folder", contents.together("preparing", prepare))
        shard = contents.together("planning", plan)
        if not wait:
            return _start(contents, BackgroundSave(world, contents.path, folder, shard, staging))
        with progress("saving", shard.nbytes, world.rank) as advance:
            written = contents.together("writing", lambda: shard.write(folder, advance))
        checksums = world.collect("save: the checksums", written)
        contents.together("committing", lambda: staging.commit(checksums) if staging else None)
        return None
    except BaseException as error:
        if staging:
            staging.abandon(error)
        raise


class _Findings(NamedTuple):
    """What some ranks know of the variables, by key, that the others must know before anything is written."""

    lazy: set[str]  # parameters with no values yet
    untrained: set[str]  # their replicas need not agree
    needed: set[str]  # the state that is required, or in memory
    step_counts: set[tuple[str, int]]
    refusal: str  # of `extra`

    @classmethod
    def here(cls, contents: Contents, refusal: str) -> _Findings:
        variables, state = contents.variables, contents.state
        lazy = {key for key, v in variables.items() if not v.is_init and key not in state}
        # Replicas need agree only if they are trained together, which a tuple's `init_data` or a reduction begins.
        in_step = {key for key, v in variables.items() if v.slice.synced or v.slice.compared} | lazy
        untrained = {key for key, v in variables.items() if not (v.requires_grad and key in in_step)}
        needed = {key for key, v in state.items() if v.is_init or key not in contents.optional}
        step_counts = {(key, v.data.item() if v.is_init else 0) for key, v in state.items() if v.name == "steps"}
        return cls(lazy, untrained, needed, step_counts, refusal)

    def joined(self, other: _Findings) -> _Findings:
        return _Findings(
            self.lazy | other.lazy,
            self.untrained | other.untrained,
            self.needed | other.needed,
            self.step_counts | other.step_counts,
            self.refusal or other.refusal,
        )


def _agree_on_contents(contents: Contents, wait: bool, refusal: str) -> set[str]:
    """Collective over the world: check the variables, and initialize lazy ones.

    Returns the keys whose replicas may differ, and are therefore saved from the lowest.
    """
    call = f"save({contents.path!r})" if wait else f"save({contents.path!r}, wait=False)"
    mine = _Findings.here(contents, refusal)
    found: _Findings = contents.world.agree(call, mine, _Findings.joined, contents.details)
    if found.refusal:
        raise WrongTypeError(found.refusal)
    if found.step_counts != mine.step_counts:  # an average's step sends nothing, so it may overtake a save on some
        raise CheckpointError(
            f"the ranks have made different numbers of steps, {sorted(found.step_counts)}, so nothing was replaced; "
            "step on every rank, and save between steps"
        )
    contents.leave_out(contents.state.keys() - found.needed)
    if found.lazy:
        ParameterTuple(v for key, v in contents.variables.items() if key in found.lazy).init_data()
    from_lowest = found.untrained | contents.state.keys()
    trained = [v.slice for key, v in contents.variables.items() if key not in from_lowest]
    comparison.compare(contents.world, trained, "save: the replicas")
    return from_lowest


def _start(contents: Contents, background_save: BackgroundSave) -> BackgroundSave:
    """Collective over the world: start every rank's thread, or none that goes on."""
    try:
        contents.together("starting", background_save.start)
    except BaseException as error:
        background_save.finish_alone(str(error) or "the save was interrupted")
        raise
    job.finish_at_exit(contents.world, background_save)
    return background_save
