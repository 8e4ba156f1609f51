"""One rank of a benchmark job: `worker.py SUITE FOLDER [PATTERN]` adds its rows to FOLDER/rows.jsonl."""

import gc
import json
import logging
import os
import re
import sys
import warnings

import cases_backend  # noqa: F401
import cases_checkpoints  # noqa: F401
import cases_collectives  # noqa: F401
import cases_hosts  # noqa: F401
import cases_init  # noqa: F401
import cases_models  # noqa: F401
import cases_rules  # noqa: F401
import cases_steps  # noqa: F401
import cases_torch  # noqa: F401
import cases_training  # noqa: F401
import torch.distributed as dist
from report import line
from timing import CASES, COMM, count_bytes, measure

import shardparam as sp

ORDER = ["init", "steps", "rules", "collectives", "checkpoints", "training", "torch", "models", "hosts", "backend"]


def main(suite, folder, pattern=""):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sp.world()
    if suite == "trainer":
        sp.torch.init_process_group()
    else:
        os.environ.update(RANK=str(COMM.rank), WORLD_SIZE=str(COMM.size), LOCAL_RANK="0")  # transformers reads them
        dist.init_process_group("gloo", f"file://{folder}/store", rank=COMM.rank, world_size=COMM.size)
    for case in sorted(CASES, key=lambda case: ORDER.index(case.build.func.__module__.removeprefix("cases_"))):
        if suite in case.suites and re.search(pattern, case.name):
            gc.collect()
            contenders = case.build()
            finish = contenders.pop(None, int)
            row = {"name": case.name, "seconds": measure(contenders), "targets": case.targets}
            if case.size:
                row["bytes"] = count_bytes(contenders, case.size)
            elif suite not in ("targets", "threads", "shapes", "trainer"):
                row["targets"] = {}
            finish()
            del contenders, finish
            if COMM.rank == 0:
                print(line(row), flush=True)
                with open(f"{folder}/rows.jsonl", "a") as file:
                    print(json.dumps(row), file=file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
