"""The table of features. To add one, write a function under `@feature` in the file where it belongs."""

from programs.feature import FEATURES
from programs.features import gradients, losses, modules, optimizers, passes, values

__all__ = ["COMBINATIONS", "FEATURES", "gradients", "losses", "modules", "optimizers", "passes", "values"]

# Features that have a short program together, as well as one each.
COMBINATIONS = [
    "accumulate clip_grad_norm",
    "read_gradient_norms backward read_gradient_norms",
    "partial_weight all_reduce_grads backward",
    "partial_weight clip_grad_value",
    "discarded_stage_variable offsets_on_some_replicas",
    "offsets_on_some_replicas all_reduce_grads backward",
    "optimizer_with_a_memory offsets_on_some_replicas",
    "offsets_on_some_replicas train_only_the_offsets",
    "offsets_on_some_replicas freeze_and_thaw train_only_the_offsets",
    "one_rank_reads_before_a_clip backward",
    "checkpointing loss_from_a_hook_alone",
    "checkpointing gradient_penalty",
    "optimizer_with_a_memory resume",
    "shard_optimizer accumulate clip_grad_norm",
    "scheduler resume",
]
