"""The programs that processes.py starts: `programs.py FUNCTION [ARGUMENTS]`. Each imports only what it needs."""

import json
import math
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
from gpt2 import GPT2


def model(shapes, split=True):
    import shardparam as sp

    mesh = sp.Mesh(x=-1)
    return sp.ParameterTuple(
        sp.Parameter(
            sp.initializer("normal", shape),
            f"p{i}",
            layout=mesh.layout("x" if split else None, *[None] * (len(shape) - 1)),
        )
        for i, shape in enumerate(shapes)
    )


def tell(value):
    import shardparam as sp

    if sp.world().rank == 0:
        print(json.dumps(value))


def write_model(path, scale):
    import shardparam as sp

    sp.save(path, model(GPT2 * int(scale)))


def tiny_job():
    import shardparam as sp

    optimizer, x = sp.optim.AdamW(model([(16, 16)], split=False)), np.ones((4, 16), np.float32)
    for _ in range(20):
        optimizer.params[0].grad = x.T @ (x @ optimizer.params[0].data - 1)
        optimizer.step()


def tiny_torch_job(store):
    import torch

    rank = int(os.environ["PMI_RANK"])
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16, bias=False))
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    for _ in range(20):
        optimizer.zero_grad()
        (net(torch.ones(4, 16)) - 1).square().sum().backward()
        optimizer.step()
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads can crash an orderly exit; skipping it only favours the twin


def summary():
    import shardparam as sp

    start, layout = time.perf_counter(), sp.Mesh.abstract(dp=128, tp=8).layout(None, "tp")
    meta = sp.initializer("normal", (8192, 8192))
    sp.ParameterTuple(sp.Parameter(meta, f"w{i}", layout=layout) for i in range(1044)).summary(sp.optim.AdamW)
    print(time.perf_counter() - start)


def status(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def extra(work, kept=0):
    """MiB of peak memory on the fullest rank, beyond what the process had and the `kept` bytes."""
    import shardparam as sp

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    work()
    return max(0, sp.world().all_reduce(status("VmHWM") - before - kept / 2**20, "max"))


def sharded_memory(folder, layers, width):
    """A transformer's peak from its construction to a save, and the limit: this rank's share of the parameters,
    gradients and state, two units with their gradients, and 64 MiB. The activations are left to those 64."""
    import torch

    import shardparam as sp

    def train(layers, width):
        with sp.torch.lazy():
            module = torch.nn.Sequential(
                *(torch.nn.TransformerEncoderLayer(width, 8, 4 * width) for _ in range(layers))
            )
        optimizer = sp.optim.AdamW(sp.from_torch(module, shard="dp"))
        for _ in range(2):
            module(torch.ones(8, 1, width)).square().mean().backward()
            optimizer.step()
        sp.save(f"{folder}/c", optimizer.params, optimizer)
        sizes.append(sum(p.numel() for p in module.parameters()))

    sizes = []
    train(1, 64)  # loads Numba, and PyTorch's kernels
    peak, size = extra(lambda: train(int(layers), int(width))), 4 * sizes[1] / 2**20
    tell([sizes[1], peak, 4 * size / sp.world().size + 4 * size / int(layers) + 64])


def linears_memory():
    """The peak of the whole rise for 48 plain layers, whose freed gradients glibc would keep."""
    import torch

    import shardparam as sp

    def train(width):
        with sp.torch.lazy():
            module = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(48)))
        optimizer = sp.optim.AdamW(sp.from_torch(module, shard="dp"))
        for _ in range(3):
            module(torch.ones(8, width)).square().mean().backward()
            optimizer.step()

    train(8)
    tell(extra(lambda: train(2048)))


def write_mixtral(folder, width):
    import transformers

    sizes = {"hidden_size": int(width), "intermediate_size": int(width), "num_hidden_layers": 8, "vocab_size": 256}
    transformers.logging.disable_progress_bar()
    transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).save_pretrained(folder)


def pretrained_memory(small, folder):
    """A Mixtral's peaks up to the end of opening, training and exporting. The limit is that of `sharded_memory`,
    and one converted tensor."""
    import torch
    import transformers

    import shardparam as sp

    def job(path):
        with sp.torch.lazy():
            model = transformers.AutoModelForCausalLM.from_pretrained(path)
        params = sp.from_torch(model, shard="dp").init_data()
        yield
        optimizer, ids = sp.torch.shard_optimizer(torch.optim.AdamW(model.parameters())), torch.arange(8)[None]
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
        yield
        sp.hf.save_pretrained(model, f"{path}-out")
        sizes[:] = [4 * math.prod(p.shape) / 2**20 for p in params]
        yield

    transformers.logging.disable_progress_bar()
    sizes = []
    list(job(small))
    steps, start = job(folder), status("VmRSS")
    peaks = [status("VmRSS") - start + extra(lambda: next(steps)) for _ in range(3)]
    tell([peaks, 4 * sum(sizes) / sp.world().size + 4 * sum(sizes) / 8 + max(sizes) + 64])


def memory(folder, scale):
    import shardparam as sp
    from shardparam.checkpoint.reading.catalog import open_catalog
    from shardparam.checkpoint.tools.merge import write_merged
    from shardparam.checkpoint.tools.outputs import select

    def merge():
        if sp.world().rank == 0:
            tensors = select(open_catalog(f"{folder}/c"))
            write_merged(tensors, f"{folder}/out.safetensors", 0, lambda _: None)

    tiny_job()  # loads Numba
    params = model(GPT2 * int(scale))
    found = {"init": extra(params.init_data, params.summary().parameter_bytes)}
    found["save"] = extra(lambda: sp.save(f"{folder}/c", params))
    snapshot = params.summary().parameter_bytes
    if scale == "1":
        found["background save, beyond one copy"] = extra(
            lambda: sp.save(f"{folder}/c", params, wait=False).wait(), snapshot
        )
    for p in params:
        p.reshard(sp.Mesh(x=-1).layout(*[None] * (len(p.shape) - 1), "x"))
    found["load under another layout"] = extra(lambda: sp.load(f"{folder}/c", params))
    tell(found | {"merge": extra(merge)})


def state_share():
    import shardparam as sp

    optimizer = sp.optim.AdamW(model(GPT2, split=False))
    held = sum(s.init_data().data.nbytes for s in optimizer.state)
    tell(sp.world().all_reduce(held, "max") / sum(2 * p.data.nbytes for p in optimizer.params))


def library_load(path):
    from safetensors.numpy import load_file

    files = [load_file(file) for file in sorted(Path(path).glob("*.safetensors"))]
    return {name: np.concatenate([file[name] for file in files]) for name in files[0]}


def library_merge(path, out):
    from safetensors.numpy import save_file

    save_file(library_load(path), out)


def library_cast(path, out):
    from ml_dtypes import bfloat16
    from safetensors.numpy import save_file

    save_file({name: array.astype(bfloat16) for name, array in library_load(path).items()}, out)


def library_diff(path, _):
    first, second = library_load(path), library_load(Path(path).with_name("d"))
    sys.exit(not all(np.array_equal(array, second[name]) for name, array in first.items()))


def plain_verify(path, _):
    import hashlib

    import xxhash

    for name in Path(path).glob("*.safetensors"):
        with open(name, "rb") as file:
            hashlib.file_digest(file, xxhash.xxh3_64)


def traffic(hosts, ranks_per_host):
    """What the busiest simulated host sends to the others in a step: data messages, notes, and bytes over S."""
    import shardparam as sp

    def sent():
        transport = sp.world().transport
        return np.array([transport.messages[1], transport.notes[1], sp.world().traffic().between_hosts])

    def step():
        optimizer = sp.optim.SGD(model([gradient.shape] * 4, split=False), 0.1)
        for p in optimizer.params:
            p.grad = gradient
        before = sent()
        optimizer.step()
        return sent() - before

    gradient, hosts, each = np.ones((1024, 256), np.float32), int(hosts), int(ranks_per_host)
    by_rank = np.array(sp.simulate(step, ranks=hosts * each, ranks_per_host=each))
    print(json.dumps((by_rank.reshape(hosts, each, 3).sum(axis=1).max(axis=0) / [1, 1, 4 * gradient.nbytes]).tolist()))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
