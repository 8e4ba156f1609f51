"""What is known to fail. The random programs avoid it, and its own tests are strict expected failures.

Whoever mends a fault deletes its mark, and the random programs then use those features too.
"""

from typing import NamedTuple

from programs.splits import KINDS, REPLICATED, TENSOR_PARALLEL, WITH_SHARDING, WITH_TENSOR_PARALLELISM


class Mark(NamedTuple):
    """A program that has all these features may fail under these kinds of split."""

    features: str  # their names, with spaces between
    kinds: set[str] | frozenset[str]
    reason: str
    shown_with: str = ""  # further features, if a short program needs them in order to fail

    @property
    def example(self):
        """The features of a short program that fails."""
        return f"{self.features} {self.shown_with}".strip()


_OWN_GRADIENT = "weight.grad is this rank's own gradient, and not the mean over the replicas"
_EDIT_AFTER_LOOP = "an edit of weight.grad after accumulate is taken for a new gradient"
_MIXED = "a reduced gradient to which only some replicas add is refused"
_STAGES = "a variable on a part of the mesh makes that axis one of stages for every model"
_MADE_LATE = "a weight's wrapped optimizer is made with the rate of its first step, or that of the resume"
_NO_BACKWARD = "there is no sp.torch.backward"
_STALE_CAST = "autocast keeps its copy of a weight that shardparam has written"
_OUTSIDE = "a split weight cannot be used outside its unit or its Linear"
_TRUSTED_PLAN = "the features between a column and its row stay split, whatever runs there"

MARKS = [
    # Edits and copies of the weights.
    Mark("an_edit_on_one_replica_is_found", KINDS, "replicas compare only a few elements of an edited weight"),
    Mark("load_under_autocast", KINDS - WITH_SHARDING, _STALE_CAST),
    Mark("average_under_autocast", KINDS - WITH_SHARDING, _STALE_CAST),
    Mark("optimizer_with_a_memory", KINDS, _MADE_LATE, shown_with="resume"),
    Mark("optimizer_with_a_memory", KINDS, _MADE_LATE, shown_with="offsets_on_some_replicas"),
    Mark("move_to_cpu_0", KINDS, 'module.to("cpu:0") copies the weights'),
    # What a gradient means.
    Mark("freeze_after_backward", KINDS, "a weight that is frozen after its backward loses its gradient"),
    Mark("partial_weight all_reduce_grads", {TENSOR_PARALLEL}, "a partial sum is summed again", shown_with="backward"),
    Mark("offsets_on_some_replicas all_reduce_grads", KINDS - WITH_SHARDING, _MIXED, shown_with="backward"),
    Mark("other_blocks_on_each_replica all_reduce_grads", KINDS, _MIXED, shown_with="backward"),
    Mark("discarded_stage_variable", KINDS - WITH_SHARDING, _STAGES, shown_with="offsets_on_some_replicas"),
    Mark("second_optimizer_refuses_late_weights", KINDS, "the first step clears the record of an unweighted mean"),
    Mark("other_blocks_on_each_copy", KINDS, "a unit's gradients are averaged over the whole world at once"),
    Mark("zero_a_blocks_gradients_in_place", WITH_SHARDING, "zeroing a sharded gradient in place sets it to None"),
    # The user's own loop.
    Mark("clip_grad_norm", KINDS, _OWN_GRADIENT),
    Mark("clip_grad_value", KINDS, _OWN_GRADIENT),
    Mark("read_gradient_norms", KINDS, _OWN_GRADIENT),
    Mark("normalize_gradients", KINDS, _OWN_GRADIENT),
    Mark("read_whole_gradients", KINDS, _OWN_GRADIENT),
    Mark("assign_gradients_after_a_read", KINDS, _OWN_GRADIENT),
    Mark("one_rank_reads_before_a_clip", KINDS, _OWN_GRADIENT),
    Mark("accumulate zero_a_blocks_gradients_in_place", KINDS, _EDIT_AFTER_LOOP),
    Mark("accumulate_unequally_many zero_a_blocks_gradients_in_place", KINDS, _EDIT_AFTER_LOOP),
    Mark("accumulate_after_a_failed_loop zero_a_blocks_gradients_in_place", KINDS, _EDIT_AFTER_LOOP),
    Mark("plain_torch_optimizer", KINDS, _OWN_GRADIENT),
    Mark("shard_optimizer", KINDS, "there is no sp.torch.shard_optimizer"),
    Mark("sp_torch_backward", KINDS, _NO_BACKWARD),
    Mark("sp_torch_backward_where_gradients_mix", KINDS, _NO_BACKWARD),
    # Modules that do what the hooks do not expect.
    Mark("interrupt_in_forward", WITH_SHARDING, "a KeyboardInterrupt leaves its units open"),
    Mark("exception_in_backward_and_the_modules_zero_grad", WITH_SHARDING, "open units keep their old gradients"),
    Mark("keep_a_view_of_a_weight", WITH_SHARDING, "a view that outlives its unit's forward reads as NaN"),
    Mark("loss_from_a_hook_alone", WITH_SHARDING, "a unit is not fetched for a tensor that left it unseen"),
    Mark("gradient_penalty", WITH_SHARDING, "a unit is not fetched for a second derivative"),
    Mark("penalty_on_the_weights", KINDS - {REPLICATED}, _OUTSIDE),
    Mark("layers_called_directly", KINDS - {REPLICATED}, _OUTSIDE),
    Mark("softmax_between_column_and_row", WITH_TENSOR_PARALLELISM, _TRUSTED_PLAN),
    Mark("unplanned_weight_between_column_and_row", WITH_TENSOR_PARALLELISM, _TRUSTED_PLAN),
]


def may_fail(names, kind):
    """Whether a random program must not have all these features."""
    return any(kind in mark.kinds and set(mark.features.split()) <= set(names) for mark in MARKS)


def mark_of(names, kind):
    """The first mark by which a short program with these features fails, if there is one."""
    return next((mark for mark in MARKS if kind in mark.kinds and set(mark.example.split()) <= set(names)), None)
