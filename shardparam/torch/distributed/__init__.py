"""shardparam as a back end of `torch.distributed`."""

lazy from shardparam.torch.distributed.backend import start  # the rest of sp.torch needs none of it


def init_process_group() -> None:
    """Collective over the world: make shardparam the back end of `torch.distributed`, under the name "shardparam".

    It needs no address or port. On real ranks it sets RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE.
    """
    start()
