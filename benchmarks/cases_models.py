"""Hugging Face models in a DDP script's loop: five shapes under each split, stages, experts, opening and `Trainer`."""

import gc
import shutil
import tempfile
import time

import peft
import torch
import torch.distributed as dist
import transformers
from cases_training import process_groups, transformer, users_loop
from timing import COMM, Loop, Timed, case
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import init_device_mesh
from transformers.distributed import DistributedConfig

import shardparam as sp
from shardparam.torch.sharding.division import choose_units

transformers.logging.disable_progress_bar()
CausalLM = transformers.AutoModelForCausalLM


def language_model(name, width, inner, layers, **sizes):
    """With a batch of 128 tokens."""
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 2048} | sizes
    config = transformers.AutoConfig.for_model(name, **{"num_attention_heads": 8, "use_cache": False} | sizes)
    torch.manual_seed(0)
    tokens = torch.randint(config.vocab_size, (2, 64), generator=torch.Generator().manual_seed(COMM.rank))
    return CausalLM.from_config(config), {"input_ids": tokens, "labels": tokens}


def qwen3():
    """Most of its weights are its tied vocabulary."""
    sizes = {"vocab_size": 151_936, "head_dim": 64, "num_key_value_heads": 4, "tie_word_embeddings": True}
    return language_model("qwen3", 512, 1536, 4, **sizes)


def thin_llama():
    return language_model("llama", 256, 688, 32)


def lora():
    model, batch = language_model("llama", 768, 2048, 6)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")), batch


def mixtral():
    return language_model("mixtral", 512, 384, 4, num_local_experts=16)


def resnet():
    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    torch.manual_seed(0)
    batch = {"pixel_values": torch.randn(8, 3, 96, 96), "labels": torch.arange(8) % 2}
    return transformers.ResNetForImageClassification(config), batch


SHAPES = {
    "Qwen3, 152,000 tied tokens": qwen3,
    "Llama, 32 thin layers": thin_llama,
    "LoRA on a frozen Llama": lora,
    "Mixtral, 16 experts": mixtral,
    "ResNet-18": resnet,
}


def own_loss(model, batch):
    return model(**batch).loss


def ours(model, batch, **split):
    sp.from_torch(model, **split)
    return users_loop(model, batch, process_groups()["ours"], sp.torch.shard_optimizer, own_loss)


def theirs(model, batch):
    return users_loop(model, batch, process_groups()["Gloo"], loss_of=own_loss, fused=True)


def in_fsdp2(model, batch):
    devices = init_device_mesh("cpu", (COMM.size,))
    for module in (*choose_units(model, None), model):
        fully_shard(module, mesh=devices)
    return model, batch


def in_ddp(model, batch):
    return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True), batch


def computing_alone(model, batch):
    return Loop(lambda: (own_loss(model, batch).backward(), model.zero_grad()))


def shape(build):
    return {
        "ours": ours(*build(), shard="dp"),
        "ours, replicated": ours(*build()),
        "FSDP2": theirs(*in_fsdp2(*build())),
        "DDP": theirs(*in_ddp(*build())),
        "forward and backward alone": computing_alone(*build()),
    }


def tensor_parallel():
    """The peer has the same batch on rank 0 alone."""
    (model, batch), alone = qwen3(), dist.new_group([0])
    batch = COMM.bcast(batch)
    one_rank = users_loop(*qwen3(), alone, loss_of=own_loss, fused=True) if COMM.rank == 0 else Loop(int)
    return {"ours": ours(model, batch, tensor_parallel="tp"), "PyTorch, one rank": one_rank}


def saved(model):
    """A folder, whose files stay in the page cache, and the function that removes it."""
    folder = COMM.bcast(None if COMM.rank else tempfile.mkdtemp())
    model.save_pretrained(folder, is_main_process=COMM.rank == 0)
    COMM.Barrier()
    return folder, lambda: COMM.rank or shutil.rmtree(folder)


def stages(micro_batches):
    """The transformer on 256 tokens, without a clip, which PyTorch's stages cannot share."""
    torch.manual_seed(0)
    (model, x), other = transformer(128 * COMM.size), transformer()[0]
    sp.from_torch(model, pipeline="pp")
    optimizer = sp.torch.shard_optimizer(torch.optim.AdamW(model.parameters()))

    def our_step():
        sp.torch.backward(optimizer, lambda part: (model(part) - part).square().mean(), x.chunk(micro_batches))
        optimizer.step()

    count = len(other) // COMM.size
    own = other[COMM.rank * count : (COMM.rank + 1) * count]
    stage, fused = PipelineStage(own, COMM.rank, COMM.size, x.device), torch.optim.AdamW(own.parameters(), fused=True)
    schedule = Schedule1F1B(stage, micro_batches, torch.nn.functional.mse_loss)

    def their_step():
        schedule.step(*[x][COMM.rank :], target=x if stage.is_last else None)
        fused.step()
        fused.zero_grad()

    return {"ours": Loop(our_step), "`pipelining`": Loop(their_step)}


def experts():
    model, batch = mixtral()
    folder, remove = saved(model)
    other = CausalLM.from_pretrained(folder, distributed_config=DistributedConfig(fsdp_size=2, ep_size=2)).train()
    optimizer = torch.optim.AdamW(other.parameters(), foreach=False, fused=None)

    def their_step():
        """Without a clip, which fails on weights of two meshes."""
        own_loss(other, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"ours": ours(model, batch, shard="dp", experts="dp"), "transformers": Loop(their_step), None: remove}


def opening():
    model, batch = language_model("llama", 1024, 2816, 8, vocab_size=8192)
    folder, remove = saved(model)

    def our_start():
        with sp.torch.lazy():
            model = CausalLM.from_pretrained(folder)
        ours(model.train(), batch, shard="dp").step()

    def their_start():
        model = CausalLM.from_pretrained(folder, distributed_config=DistributedConfig(fsdp_size=2))
        theirs(model.train(), batch).step()

    return {"ours": (gc.collect, our_start), "transformers": (gc.collect, their_start), None: remove}


class _Stopwatch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        self.times = [*getattr(self, "times", []), time.perf_counter()][-state.global_step :]


def trainer(steps=6):
    """It needs our back end as the default, so it has a job of its own."""
    (model, batch), watch = thin_llama(), _Stopwatch()
    sp.from_torch(model, shard="dp")
    rows = [{"input_ids": row, "labels": row} for row in batch["input_ids"]] * steps * COMM.size
    options = {"per_device_train_batch_size": 2, "max_grad_norm": 1e-3, "save_strategy": "no", "disable_tqdm": True}
    folder = tempfile.TemporaryDirectory()
    settings = transformers.TrainingArguments(folder.name, max_steps=steps, **options)
    runner = sp.hf.Trainer(model, settings, train_dataset=rows, callbacks=[watch])
    runner.remove_callback(transformers.PrinterCallback)

    def seconds_per_step():
        runner.train()
        return (watch.times[-1] - watch.times[0]) / (steps - 1)

    plain = ours(*thin_llama(), shard="dp")._replace(timed_steps=steps - 1)
    return {"ours": Timed(seconds_per_step), "our plain loop": plain, None: folder.cleanup}


for _name, _build in SHAPES.items():
    case(_name, "shapes", {"ours, replicated": 1 / 1.15}, shape, _build)
case("tensor-parallel Qwen3 (90 M), in a DDP script's loop", "targets", {"PyTorch, one rank": 1.4}, tensor_parallel)
case("from a Llama's folder (120 M) to the end of a sharded step", "targets", {"transformers": 2}, opening)
case("a step of `sp.hf.Trainer`, on the thin Llama", "trainer", {"our plain loop": 1 / 1.05}, trainer)
