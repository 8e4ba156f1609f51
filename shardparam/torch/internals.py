"""What we need of PyTorch that has no public name, in one place. Its own FSDP and checkpointing use the same."""

from operator import attrgetter
from typing import Any

import torch

from shardparam.base.versions import is_at_least

version_of = attrgetter("_version")  # autograd's count of a tensor's in-place edits
base_of = attrgetter("_base")  # the tensor that a view is of
_set_versions = attrgetter("_C._autograd._unsafe_set_version_counter")(torch)
at_end_of_backward = attrgetter("autograd.Variable._execution_engine.queue_callback")(torch)
ignoring_subclasses = attrgetter("_C.DisableTorchFunctionSubclass")(torch)
tree_leaves, tree_map = attrgetter("tree_leaves", "tree_map")(attrgetter("utils._pytree")(torch))
CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # from 2.12
forbid_writes = attrgetter("_C._set_throw_on_mutable_data_ptr")(torch)  # to the memory of a tensor's storage
_SETS_MANY_VERSIONS = is_at_least("torch", "2.7")
_storage_uses: Any = getattr(attrgetter("_C")(torch), "_storage_Use_Count", None)
_backward_number = attrgetter("_C._current_graph_task_id")(torch)


def set_versions(tensors: Any, versions: Any) -> None:
    """Set autograd's counts of in-place edits. Before 2.7, PyTorch takes one tensor at a time."""
    if _SETS_MANY_VERSIONS:
        _set_versions(tensors, versions)
    else:
        for tensor, version in zip(tensors, versions):
            _set_versions(tensor, version)


def swap_memory(first: Any, second: Any) -> None:
    """Between two storages of one size. Every tensor of one then lies in the other's memory."""
    first._swap_data_ptr_(second)


def count_users(storage: Any) -> int:
    """How many tensors and Python objects refer to a storage."""
    return _storage_uses(storage._cdata)  # noqa: SLF001


def is_in_backward() -> bool:
    return _backward_number() != -1


def registries(module: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's own parameters, buffers and submodules. The public iterators skip repeats, and are far slower."""
    fields = vars(module)
    return fields["_parameters"], fields["_buffers"], fields["_modules"]


def tensors_sharing_memory(tensor: Any) -> int:
    """A count that grows with each tensor in the same storage, and with each owner of this one outside Python.

    It is 0 where PyTorch is too old to tell.
    """
    if _storage_uses is None:
        return 0
    with torch.inference_mode(False), torch.enable_grad():
        # A graph that is still alive owns it through this node, so one is counted whether or not there is a graph.
        node = torch.autograd.graph.get_gradient_edge(tensor).node if tensor.requires_grad else None
    owners = count_users(tensor.untyped_storage()) + tensor._use_count()  # noqa: SLF001
    return owners - (node is not None)


def is_being_traced() -> bool:
    """Whether `torch.compile` is looking at the program, and not running it."""
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None  # noqa: SLF001


def new_wrapper(cls: type, shape: Any, dtype: Any) -> Any:
    """An instance of a subclass of `Tensor` that has no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)  # noqa: SLF001


def mark_step_counted(step: Any) -> Any:
    """Tells PyTorch that an optimizer class's `step` calls its hooks, and tells schedulers when it has been called."""
    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)
    return step


def note_step_made(optimizer: Any) -> None:
    """A scheduler warns if it steps before its optimizer has."""
    vars(optimizer)["_opt_called"] = True


def leave_unscaling_to_the_scaler(optimizer: Any) -> None:
    """A `GradScaler` would leave that to a fused optimizer."""
    vars(optimizer)["_step_supports_amp_scaling"] = False
