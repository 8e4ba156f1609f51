"""shardparam as a back end of `torch.distributed`."""

from shardparam.base import versions


def init_process_group() -> None:
    """Collective over the world: make shardparam the back end of `torch.distributed`, under the name "shardparam".

    It needs no address or port. On real ranks it sets RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE.
    """
    versions.require("torch", "2.13", "sp.torch.init_process_group()")  # which lets a back end make its own subgroups
    from shardparam.torch.distributed import backend  # only now, since the rest of sp.torch needs none of it

    backend.start()
