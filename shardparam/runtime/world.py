"""Which world a rank is in."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from shardparam.base import ambient, environment, threads
from shardparam.comm.communicator import Communicator
from shardparam.comm.transport import Alone
from shardparam.runtime import job, launcher, shield, workers
from shardparam.runtime.watch import WatchedTransport


def world() -> Communicator:
    """This rank's communicator: MPI's world under a launcher, the simulated one in `simulate`, else a world of one.

    Under MPI the first call is collective over the world.
    """
    here = ambient.current()
    if _is_open(here):
        with here.owner.lock:  # two threads may ask at once
            if _is_open(here):
                here.join(_find_world(here.world))
    return here.world


def _is_open(here: ambient.Ambient) -> bool:
    """Whether the world is yet to be found. A world of one lasts only until the program starts MPI itself."""
    return here.world is None or (type(here.world.transport) is Alone and launcher.mpi_is_running())


def _find_world(so_far: Communicator | None) -> Communicator:
    if identity := workers.inherited_identity():
        return so_far or Communicator.over(Alone(*identity))
    launcher.refuse_torchrun()
    if not launcher.launch() and (launcher.is_child_of_rank() or not launcher.mpi_is_running()):
        return so_far or Communicator.over(Alone())
    joined = _connect(job.start_mpi().WORLD)
    job.unlink_shared_memory()  # every rank has opened it by now
    workers.announce(joined.rank, joined.size)
    return joined


def prepare_rank() -> None:
    """Called on import. A rank may fail, or start workers, before it joins, while the others wait in `MPI_Init`."""
    environment.choose_allocator()
    workers.inherited_identity()
    launch = launcher.launch()
    if launch:
        shield.shield_workers()
    if launch and launch.size != 1:
        job.take_over_exits()
        if launch.size:
            workers.announce(launch.rank, launch.size)


def _connect(comm: Any) -> Communicator:
    """Collective over `comm`, the first time: our communicator of its ranks."""
    transport = job.start_mpi().attach(comm)
    new = not transport.groups
    joined = Communicator.over(transport)
    if new:
        host, cores = os.uname().nodename, environment.cores()
        places = joined.collect("joining the world", (host, cores))
        transport.find_hosts()
        threads.divide_cores(sum(other == host and not cores.isdisjoint(theirs) for other, theirs in places))
    return joined


@contextlib.contextmanager
def use_communicator(comm: Any) -> Iterator[Communicator]:
    """Collective over `comm`, an mpi4py communicator: make it the world of what is made inside the block."""
    here = ambient.current()
    if here.sealed and not isinstance(here.world.transport, WatchedTransport):
        raise RuntimeError("use_communicator needs real MPI ranks; in a simulation, take a Mesh's communicators")
    with here.owner.lock:
        before = here.join(_connect(comm))
    try:
        with workers.announced(here.world.rank, here.world.size):
            yield here.world
    finally:
        here.join(before)
