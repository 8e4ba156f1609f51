"""`Trainer`: transformers' own, for a model that has been through `from_torch`."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import safetensors.torch
import torch
import transformers
from accelerate.utils import recursively_apply
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_NAME
lazy from peft import set_peft_model_state_dict

from shardparam.checkpoint.reading.load import load
from shardparam.checkpoint.reading.source import checkpoint_exists
from shardparam.checkpoint.writing.save import save
from shardparam.comm.communicator import Communicator
from shardparam.hf.export.save import export, write_tensors
from shardparam.runtime.simulated_transport import SimulatedTransport
from shardparam.runtime.world import world
from shardparam.torch.arrays import to_torch
from shardparam.torch.distributed.process_group import NAME
from shardparam.torch.module_link import ModuleLink, links_in
from shardparam.torch.optim.shard_optimizer import shard_optimizer

_OPTIMIZER_FOLDER = "sharded_optimizer"


def _link_of(model: Any) -> ModuleLink:
    links = links_in(model) if isinstance(model, torch.nn.Module) else []
    if len(links) != 1:
        raise ValueError(
            "sp.hf.Trainer needs a model that has been through one call of sp.from_torch; finish the model first, "
            'adapters included, and then call sp.from_torch(model, shard="dp")'
        )
    return links[0]


def _check_job(args: Any) -> None:
    ranks = world()
    if ranks.size > 1 and isinstance(ranks.transport, SimulatedTransport):
        raise RuntimeError("sp.hf.Trainer needs real ranks, since accelerate keeps one state for a whole process")
    is_ours = torch.distributed.is_initialized() and torch.distributed.get_backend() == NAME
    if args.world_size != ranks.size or (ranks.size > 1 and not is_ours):
        raise RuntimeError("sp.hf.Trainer needs sp.torch.init_process_group() before TrainingArguments is made")
    for option in ("fsdp", "deepspeed", "parallelism_config", "save_on_each_node"):
        if getattr(args, option, None):
            raise ValueError(f"sp.hf.Trainer takes no {option}; sp.from_torch splits the model, and rank 0 saves it")
    for option in ("bf16_full_eval", "fp16_full_eval"):
        if getattr(args, option, False):
            raise ValueError(f"sp.hf.Trainer takes no {option}, which would convert the weights; use bf16=True")


def _saved_adapters(model: Any) -> dict[str, str]:
    """Each one's subfolder. transformers saves the active one of a model that it has adapted itself, and peft all."""
    if isinstance(model, transformers.PreTrainedModel):
        return {model.active_adapters()[0]: ""}
    return {name: "" if name == "default" else name for name in model.peft_config}


@contextlib.contextmanager
def _listing_weights(model: Any) -> Iterator[None]:
    """peft asks for a `state_dict` to learn the names. Inside it that has the weights themselves, and fetches none."""
    with contextlib.ExitStack() as methods:
        for module in model.modules():
            vars(module)["state_dict"] = functools.partial(type(module).state_dict, module, keep_vars=True)
            methods.callback(vars(module).pop, "state_dict")
        yield


class _Accelerator(accelerate.Accelerator):
    """Leaves the model's gradients to shardparam. To it, ranks that compute one batch together are one process."""

    find_link: Callable[[], ModuleLink]

    @property
    def _replicas(self) -> Communicator:
        return self.find_link().replicas

    @property
    def num_processes(self) -> int:
        return self._replicas.size

    @property
    def process_index(self) -> int:
        return self._replicas.rank

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)  # which is without DDP

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if not isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer):
            shard_optimizer(optimizer)
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        return self.among_replicas(super().prepare_data_loader(*args, **kwargs))

    def among_replicas(self, loader: Any) -> Any:
        """Rank 0 reads an iterable data set, and its loader would deal each batch out over the whole world."""
        if isinstance(loader, accelerate.data_loader.DataLoaderDispatcher):
            loader.state = self
        return loader

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        self.unscale_gradients()
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(lambda x: to_torch(self._replicas.all_gather(x)), tensor, error_on_other_type=True)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        op = reduction if reduction in ("mean", "max") else "sum"
        return recursively_apply(lambda x: to_torch(self._replicas.all_reduce(x.reshape(-1), op)).view(x.shape), tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda x: x, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        is_repeat = 0 not in self._replicas.ranks  # objects are gathered from the whole world
        return super().gather_for_metrics([] if use_gather_object and is_repeat else input_data, use_gather_object)


class Trainer(transformers.Trainer):
    """transformers' `Trainer`, with the same arguments and results, for a model that has been through `from_torch`.

    Call `sp.torch.init_process_group()` before making the `TrainingArguments`. To combine it with another subclass,
    name this one first, as in `class Mine(sp.hf.Trainer, SFTTrainer)`. Each method is collective over the world.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _check_job(self.args)
        link = self._link()
        link.follow_model()  # a subclass may have added adapters
        if link.stage:
            raise ValueError("sp.hf.Trainer cannot run stages; leave out pipeline=, or loop over sp.torch.backward")

    def _link(self) -> ModuleLink:
        if vars(self).get("_linked", (None,))[0] is not self.model:  # `model_init` makes a new one for each run
            self._linked = self.model, _link_of(self.model)
        return self._linked[1]

    def create_accelerator_and_postprocess(self) -> None:
        _check_job(self.args)
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = _Accelerator
        self.accelerator.find_link = self._link
        gather = self.accelerator.gather_for_metrics
        self.gather_function = functools.partial(gather, use_gather_object=self.args.eval_use_gather_object)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) * self._link().replicas.size // args.world_size

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self.accelerator.among_replicas(super().get_resumed_dataloader(dataloader, num_batches))

    def floating_point_ops(self, inputs: Any) -> Any:
        return super().floating_point_ops(inputs) * self._link().replicas.size / self.args.world_size

    def _has_mixed_mesh_grads(self, model: Any) -> bool:
        return False

    # Saving

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        def write(twin: Any, folder: str) -> None:
            model = self.accelerator.unwrap_model(twin, keep_torch_compile=False)
            if hasattr(model, "save_pretrained"):
                model.save_pretrained(folder)
            else:
                write_tensors(model.state_dict(), os.path.join(folder, SAFE_WEIGHTS_NAME), {"format": "pt"})
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))

        export(self.model, output_dir or self.args.output_dir, write, "Trainer.save_model()")

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer: Any = self.optimizer
        scheduler: Any = self.lr_scheduler
        save(os.path.join(output_dir, _OPTIMIZER_FOLDER), [], optimizer.optimizer, scheduler.state_dict())

    # Loading

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        optimizer: Any = self.optimizer
        scheduler: Any = self.lr_scheduler
        if checkpoint and checkpoint_exists(path := os.path.join(checkpoint, _OPTIMIZER_FOLDER)):
            scheduler.load_state_dict(load(path, [], optimizer.optimizer))
        else:  # the stock Trainer's
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not getattr(self.model, "peft_config", None):
            load(resume_from_checkpoint, self._link().params)
            return
        self._link().initialize_if_pretrained()
        with _listing_weights(self.model):
            for name, subfolder in _saved_adapters(self.model).items():
                path = os.path.join(resume_from_checkpoint, subfolder, ADAPTER_SAFE_WEIGHTS_NAME)
                set_peft_model_state_dict(self.model, safetensors.torch.load_file(path), name)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)
