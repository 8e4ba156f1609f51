"""Which world a rank is in."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from shardparam.base import ambient, threads
from shardparam.comm import job, launcher
from shardparam.comm.communicator import Communicator
from shardparam.comm.transport import Alone
from shardparam.comm.watch import WatchedTransport


def world() -> Communicator:
    """This rank's communicator: MPI's world under a launcher, the simulated one in `simulate`, else a world of one.

    Under MPI the first call is collective over the world.
    """
    here = ambient.current()
    if here.world is None or (type(here.world.transport) is Alone and launcher.mpi_is_running()):
        if launcher.launch() or (launcher.mpi_is_running() and not launcher.is_child_of_rank()):
            here.world = _join(job.start_mpi().WORLD)
            job.unlink_shared_memory()  # every rank has opened it by now
        else:
            here.world = here.world or Communicator.over(Alone())
    return here.world


def _join(comm: Any) -> Communicator:
    transport = job.start_mpi().attach(comm)
    new = not transport.groups
    joined = Communicator.over(transport)
    if new:
        host, cores = os.uname().nodename, threads.cores()
        places = joined.collect("joining the world", (host, cores))
        transport.neighbours = tuple(rank for rank, (other, _) in enumerate(places) if other == host)
        threads.share_cores(sum(other == host and not cores.isdisjoint(theirs) for other, theirs in places))
    return joined


@contextlib.contextmanager
def use_communicator(comm: Any) -> Iterator[Communicator]:
    """Collective over `comm`, an mpi4py communicator: make it the world of what is made inside the block."""
    here = ambient.current()
    if here.sealed and not isinstance(here.world.transport, WatchedTransport):
        raise RuntimeError("use_communicator needs real MPI ranks; in a simulation, take a Mesh's communicators")
    before, here.world = here.world, _join(comm)
    try:
        yield here.world
    finally:
        here.world = before
