"""`shardparam run --profile`: where each rank's time went."""

import resource
import sys

from shardparam.base.activity import Activity, Clock
from shardparam.base.text import size_text, table
from shardparam.runtime.world import world


def report(clock: Clock) -> None:
    """Collective over the world, at the script's end: rank 0 prints a row for each rank."""
    clock.switch(Activity.COMPUTING)
    everyone, seconds = world(), [f"{clock.seconds[activity]:.2f} s" for activity in Activity]
    sent = everyone.traffic()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    mine = [str(everyone.rank), *seconds, *map(size_text, (sent.within_host, sent.between_hosts, peak))]
    with everyone.operation:
        rows = everyone.collect("the profile, at the end of the script", mine)
    if everyone.rank == 0:
        header = ["rank", *(activity.value for activity in Activity), "sent on host", "between hosts", "peak memory"]
        print(table([header, *rows], right=len(header) - 1), file=sys.stderr)
