"""`ProcessGroup`: the interface through which `torch.distributed` calls a back end."""

import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from shardparam.comm.communicator import Communicator
from shardparam.comm.in_place import InPlace
from shardparam.comm.lanes import Job
from shardparam.runtime.second_thread import SecondThread
from shardparam.runtime.watch import WatchedTransport
from shardparam.torch.distributed.collectives import Collectives
from shardparam.torch.distributed.messages import Messages
from shardparam.torch.distributed.private_names import GroupHooks
from shardparam.torch.distributed.work import Moving, Request
from shardparam.torch.internals import never_compiled

NAME = "shardparam"
_DEFAULT_GROUP = "0"  # PyTorch numbers groups as they are made
_OPS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "mean",
    dist.ReduceOp.PRODUCT: "product",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}


def _op(opts: Any) -> str:
    kind = dist.ReduceOp.SUM if opts is None else opts.reduceOp.op
    if (op := _OPS.get(kind)) is None:
        raise NotImplementedError(f"shardparam has no ReduceOp.{kind.name}")
    return op


def _root(opts: Any) -> int:
    return 0 if opts is None else opts.rootRank


def _only(listed: list[Any]) -> Any:
    """The interface takes lists, from the time when one process drove several devices."""
    if not isinstance(listed, list) or len(listed) != 1:
        raise NotImplementedError("shardparam's process group takes a list of one tensor, or of one list of tensors")
    return listed[0]


def _collective(method: Callable[..., Any]) -> Callable[..., Any]:
    """Hand a method the calling thread's `Collectives`, and have all ranks raise if this rank's arguments are wrong."""

    def checked(group: ProcessGroup, calls: Collectives, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(group, calls, *args, **kwargs)
        except (ValueError, NotImplementedError) as error:
            calls.check(f"dist's {method.__name__} with wrong arguments ({error})")
            raise

    @functools.wraps(method)
    @never_compiled
    def call(group: ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        return group.in_this_thread(checked, *args, **kwargs)

    return call


class ProcessGroup(GroupHooks):
    """Some ranks of shardparam's world. Its methods are PyTorch's, and collective over those ranks."""

    def __init__(self, ranks: Communicator, name: str, second: SecondThread | None) -> None:
        super().__init__(ranks.rank, ranks.size)
        self._ranks, self._name, self._description, self._second = ranks, name, "", second
        self._main_thread = ranks.operation.main.ident
        where = "" if name == _DEFAULT_GROUP else f" in group {name}"
        self._calls = Collectives(InPlace(ranks.transport, ranks.ranks), where)
        self._second_calls = Collectives(InPlace(second.transport, ranks.ranks), where) if second else self._calls
        self._messages = Messages(ranks, name)
        self._last_job: Job | None = None

    def __repr__(self) -> str:
        return f"<shardparam process group {self._name} of ranks {list(self._ranks.ranks)}>"

    def in_this_thread(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a method with the `Collectives` that this thread may use."""
        if self._second is None or threading.get_ident() == self._main_thread:
            return method(self, self._calls, *args, **kwargs)
        return self._second.run(method, self, self._second_calls, *args, **kwargs)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def new_group(self, ranks: list[int], *, group_name: str, group_desc: str | None, **_: Any) -> Any:
        """Collective over `ranks`. PyTorch asks the default group for every new one, of whichever back end."""
        members = tuple(map(int, ranks))
        if self._ranks.rank not in members:
            return None
        group = ProcessGroup(self._ranks.among(members), group_name, self._second)
        group.setGroupDesc(group_desc or "undefined")
        group.in_this_thread(lambda _, calls: calls.check("dist.new_group()"))
        return group

    def shutdown(self) -> None:
        if not self._ranks.transport.failure:
            self._await_data()

    def _await_data(self) -> None:
        """Wait for the group's calls that are still in the background, as a barrier does under Gloo."""
        if self._last_job:
            self._last_job.wait()

    def _may_overlap(self, calls: Collectives, opts: Any) -> bool:
        return calls is self._calls and (opts is None or opts.asyncOp)

    def _work(self, results: list[Any], job: Job | None) -> Request:
        if job is None:
            return Request(results)
        self._last_job = job
        return Moving(results, job)

    @_collective
    def allreduce(self, calls: Collectives, tensors: Any, opts: Any = None) -> Request:
        tensors = tensors if isinstance(tensors, list) else [tensors]  # DDP passes a bare one
        return self._work(tensors, calls.all_reduce(_only(tensors), _op(opts), self._may_overlap(calls, opts)))

    @_collective
    def allreduce_coalesced(self, calls: Collectives, tensors: list[Any], opts: Any = None) -> Request:
        calls.all_reduce_together(tensors, _op(opts))
        return Request(tensors)

    @_collective
    def reduce(self, calls: Collectives, tensors: list[Any], opts: Any = None) -> Request:
        return self._work(tensors, calls.reduce(_only(tensors), _op(opts), _root(opts), self._may_overlap(calls, opts)))

    @_collective
    def reduce_scatter(self, calls: Collectives, outputs: list[Any], inputs: list[Any], opts: Any = None) -> Request:
        job = calls.reduce_scatter(_only(outputs), _only(inputs), _op(opts), self._may_overlap(calls, opts))
        return self._work(outputs, job)

    @_collective
    def reduce_scatter_single(self, calls: Collectives, output: Any, input: Any, opts: Any = None) -> Request:
        job = calls.reduce_scatter_single(output, input, _op(opts), self._may_overlap(calls, opts))
        return self._work([output], job)

    @_collective
    def reduce_scatter_single_coalesced(
        self, calls: Collectives, outputs: list[Any], inputs: list[Any], opts: Any = None
    ) -> Request:
        op, may_overlap = _op(opts), self._may_overlap(calls, opts)
        jobs = [calls.reduce_scatter_single(*pair, op, may_overlap) for pair in _pairs(calls, outputs, inputs)]
        return self._work(outputs, _last(jobs))

    @_collective
    def broadcast(self, calls: Collectives, tensors: list[Any], opts: Any = None) -> Request:
        return self._work(tensors, calls.broadcast(_only(tensors), _root(opts), self._may_overlap(calls, opts)))

    @_collective
    def allgather(self, calls: Collectives, outputs: list[Any], inputs: list[Any], opts: Any = None) -> Request:
        job = calls.all_gather(_only(outputs), _only(inputs), self._may_overlap(calls, opts))
        return self._work(outputs[0], job)

    @_collective
    def allgather_coalesced(
        self, calls: Collectives, outputs: list[Any], inputs: list[Any], opts: Any = None
    ) -> Request:
        """`outputs` has a list for each rank."""
        by_input, may_overlap = list(map(list, zip(*outputs, strict=True))), self._may_overlap(calls, opts)
        jobs = [calls.all_gather(*pair, may_overlap) for pair in _pairs(calls, by_input, inputs)]
        return self._work(outputs, _last(jobs))

    @_collective
    def all_gather_single(self, calls: Collectives, output: Any, input: Any, opts: Any = None) -> Request:
        return self._work([output], calls.all_gather_single(output, input, self._may_overlap(calls, opts)))

    @_collective
    def all_gather_single_coalesced(
        self, calls: Collectives, outputs: list[Any], inputs: list[Any], opts: Any = None
    ) -> Request:
        may_overlap = self._may_overlap(calls, opts)
        jobs = [calls.all_gather_single(*pair, may_overlap) for pair in _pairs(calls, outputs, inputs)]
        return self._work(outputs, _last(jobs))

    @_collective
    def gather(self, calls: Collectives, outputs: list[Any], inputs: list[Any], opts: Any = None) -> Request:
        places = _only(outputs) if outputs else []
        calls.gather(places, _only(inputs), _root(opts))
        return Request(places)

    @_collective
    def gather_single(self, calls: Collectives, output: Any, input: Any, opts: Any = None) -> Request:
        calls.gather_single(output, input, _root(opts))
        return Request([output])

    @_collective
    def scatter(self, calls: Collectives, outputs: list[Any], inputs: list[Any], opts: Any = None) -> Request:
        calls.scatter(_only(outputs), _only(inputs) if inputs else [], _root(opts))
        return Request(outputs)

    @_collective
    def alltoall(self, calls: Collectives, outputs: list[Any], inputs: list[Any], opts: Any = None) -> Request:
        calls.all_to_all(outputs, inputs)
        return Request(outputs)

    @_collective
    def all_to_all_single(
        self,
        calls: Collectives,
        output: Any,
        input: Any,
        output_sizes: list[int],
        input_sizes: list[int],
        opts: Any = None,
    ) -> Request:
        calls.all_to_all_single(output, input, output_sizes, input_sizes)
        return Request([output])

    @_collective
    def barrier(self, calls: Collectives, opts: Any = None) -> Request:
        calls.check("dist.barrier()")
        if calls is self._calls:
            self._await_data()
        return Request([])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """The first rank has `timeout` to hear from the others, so that it is the one to name who is late."""
        transport = self._ranks.transport
        if timeout is None or not isinstance(transport, WatchedTransport):
            self.barrier()
            return
        with transport.timeout(timeout.total_seconds() * (2 if self._ranks.rank else 1)):
            self.barrier()

    @never_compiled
    def send(self, tensors: list[Any], destination: int, tag: int) -> Request:
        return self._messages.send(_only(tensors), destination, tag)

    @never_compiled
    def recv(self, tensors: list[Any], source: int, tag: int) -> Request:
        return self._messages.receive(_only(tensors), source, tag)

    def recv_anysource(self, tensors: list[Any], tag: int) -> Request:
        if self._ranks.size != 2:
            raise NotImplementedError(f"shardparam's recv needs a src in a group of {self._ranks.size} ranks")
        return self.recv(tensors, 1 - self._ranks.rank, tag)

    def split_group(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("shardparam has no split_group; use new_group")

    def merge_remote_group(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("shardparam has no merge_remote_group; use new_group")


def _pairs(calls: Collectives, outputs: list[Any], inputs: list[Any]) -> list[tuple[Any, Any]]:
    """Those of a coalesced call, which are checked one by one once the ranks agree on their number."""
    if len(outputs) != len(inputs):
        raise ValueError(f"a coalesced call needs an output for each of its {len(inputs)} inputs, not {len(outputs)}")
    if len(inputs) != 1:
        calls.check(f"a coalesced call of {len(inputs)} tensors")
    return list(zip(outputs, inputs))


def _last(jobs: list[Job | None]) -> Job | None:
    """A lane ends its jobs in order."""
    return next(filter(None, reversed(jobs)), None)
