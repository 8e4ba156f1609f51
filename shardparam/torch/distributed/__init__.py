"""shardparam as a back end of `torch.distributed`."""

import torch

_OLDEST_TORCH = (2, 13)  # which lets a back end make its own subgroups


def init_process_group() -> None:
    """Collective over the world: make shardparam the back end of `torch.distributed`, under the name "shardparam".

    It needs no address or port. On real ranks it sets RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE.
    """
    if torch.__version__ < _OLDEST_TORCH:
        raise RuntimeError(f"sp.torch.init_process_group() needs PyTorch 2.13 or newer, not {torch.__version__}")
    from shardparam.torch.distributed import backend  # only now, since the rest of sp.torch needs none of it

    backend.start()
