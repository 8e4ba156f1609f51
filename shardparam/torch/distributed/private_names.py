"""What the back end needs of `torch.distributed` that has no public name, in one place."""

import functools
import types
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor as AsyncCollectiveTensor

_C10D = attrgetter("_C._distributed_c10d")(torch)
_dispatch_of = attrgetter("__torch_dispatch__")
_TABLES = (
    *("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "tags_to_pg", "pg_to_tag"),
    *("pg_coalesce_state", "pg_flight_recorder_hooks"),
)
Replacement = tuple[Any, str, Any]  # an object, the name of its attribute, and a new value

give_threads_own_group_names = attrgetter("_set_thread_isolation_mode")(_C10D)
forget_group_names = attrgetter("_unregister_all_process_groups")(_C10D)
Store = _C10D.Store


def has_own_dispatch(tensor: Any) -> bool:
    """Whether it is a subclass that computes by itself, and so may have no memory of its own."""
    return _dispatch_of(type(tensor)) is not _dispatch_of(torch.Tensor)


class GroupHooks(dist.ProcessGroup):
    """The private and the older names under which PyTorch calls a process group."""

    @property
    def _device_types(self) -> tuple[Any, ...]:
        """None until the group is registered, or PyTorch would attach its flight recorder, which needs one of C++."""
        return (torch.device("cpu"),) if self in process_tables().pg_map else ()

    def _allgather_base(self, *args: Any, **kwargs: Any) -> Any:
        return self.all_gather_single(*args, **kwargs)

    def _reduce_scatter_base(self, *args: Any, **kwargs: Any) -> Any:
        return self.reduce_scatter_single(*args, **kwargs)

    def _get_backend(self, device: Any) -> Any:
        """PyTorch asks a device's back end what it can do."""
        return types.SimpleNamespace(supports_coalescing=False, supports_splitting=False)

    def _get_backend_name(self) -> str:
        return self.getBackendName()

    def _start_coalescing(self, device: Any) -> None:
        raise NotImplementedError("shardparam coalesces calls only without a device; leave that argument out")


class GroupTables:
    """Empty tables of process groups, like those that `torch.distributed` keeps in globals."""

    def __init__(self) -> None:
        self.default_pg, self.group_count = None, 0
        self.comms: list[Any] = []
        for table in _TABLES:
            setattr(self, table, {})

    pg_config_info = vars(distributed_c10d)["_World"].pg_config_info


def process_tables() -> Any:
    return vars(distributed_c10d)["_world"]


def rank_replacements(tables: Any, rank_identity: Callable[[], int | None]) -> Iterator[Replacement]:
    """What lets ranks share a process: their own `tables`, and meshes that DTensor's global caches can tell apart."""
    make_mesh = dist.DeviceMesh.__init__

    @functools.wraps(make_mesh)
    def make_own_mesh(mesh: Any, *args: Any, **kwargs: Any) -> None:
        make_mesh(mesh, *args, **kwargs)
        vars(mesh).update(_thread_id=rank_identity(), _hash=None)

    yield distributed_c10d, "_world", tables
    yield dist.DeviceMesh, "__init__", make_own_mesh


def saving_at_once(is_needed: Callable[[], bool]) -> Replacement:
    """Has `async_save` wait for its thread."""
    from torch.distributed.checkpoint._async_thread_executor import _ThreadBasedAsyncCheckpointExecutor as Executor

    start_save = Executor.execute_save

    def save(executor: Any, *args: Any, **kwargs: Any) -> Any:
        future = start_save(executor, *args, **kwargs)
        if is_needed():
            vars(executor)["_executor"].shutdown()
        return future

    return Executor, "execute_save", save
