"""What we need of PyTorch that has no public name, in one place. Its own FSDP and checkpointing use the same."""

import contextlib
import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

version_of = attrgetter("_version")  # autograd's count of a tensor's in-place edits
base_of = attrgetter("_base")  # the tensor that a view is of
set_versions = attrgetter("_C._autograd._unsafe_set_version_counter")(torch)  # those counts, of a list of tensors
at_end_of_backward = attrgetter("autograd.Variable._execution_engine.queue_callback")(torch)
ignoring_subclasses = attrgetter("_C.DisableTorchFunctionSubclass")(torch)
tree_leaves, tree_map = attrgetter("tree_leaves", "tree_map")(attrgetter("utils._pytree")(torch))
_storage_uses = attrgetter("_C._storage_Use_Count")(torch)
backward_number = attrgetter("_C._current_graph_task_id")(torch)  # of the run of autograd's engine
_has_storage, _is_alias_of = attrgetter("_has_storage", "_is_alias_of")(attrgetter("_C")(torch))


def storage_without_memory(nbytes: int) -> Any:
    """It takes no address space. Put its tensors into it, and then call `refuse_access`."""
    return torch._C._construct_storage_from_data_pointer(0, torch.device("cpu"), nbytes)  # noqa: SLF001


def refuse_access(storage: Any, message: str) -> None:
    """Whatever reads or writes the storage's present memory raises, even a function that asks no tensor's class."""
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)  # noqa: SLF001


def swap_memory(first: Any, second: Any) -> None:
    """Between two storages of one size. Every tensor of one then lies in the other's memory."""
    first._swap_data_ptr_(second)


def count_users(storage: Any) -> int:
    """How many tensors and Python objects refer to a storage."""
    return _storage_uses(storage._cdata)  # noqa: SLF001


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled  # noqa: SLF001


def is_in_backward() -> bool:
    return backward_number() != -1


def registries(module: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's own parameters, buffers and submodules. The public iterators skip repeats, and are far slower."""
    fields = vars(module)
    return fields["_parameters"], fields["_buffers"], fields["_modules"]


def tensors_sharing_memory(tensor: Any) -> int:
    """A count that grows with each tensor in the same storage, and with each owner of this one outside Python."""
    with torch.inference_mode(False), torch.enable_grad():
        # A graph that is still alive owns it through this node, so one is counted whether or not there is a graph.
        node = torch.autograd.graph.get_gradient_edge(tensor).node if tensor.requires_grad else None
    owners = count_users(tensor.untyped_storage()) + tensor._use_count()  # noqa: SLF001
    return owners - (node is not None)


def share_memory(first: Any, second: Any) -> bool:
    """Whether a tensor of any kind lies in the storage of a second, dense one."""
    return _has_storage(first) and _is_alias_of(first, second)


def wrap_calls(module: Any, wrapper: Callable[..., Any]) -> None:
    """Makes `module(...)` run `wrapper(run_module, ...)`, where `run_module` includes the module's hooks."""
    for name in ("_call_impl", "_compiled_call_impl"):
        if (run_module := getattr(module, name)) is not None:
            vars(module)[name] = functools.partial(wrapper, run_module)


def _skip_frames[Function: Callable[..., Any]](function: Function, with_callees: bool) -> Function:
    """`torch.compile` makes no graph that starts in this function. The public way takes two seconds to import."""
    frames = attrgetter("_C._dynamo.eval_frame")(torch)
    actions, strategy = attrgetter("_FrameAction", "_FrameExecStrategy")(frames)
    callees = actions.SKIP if with_callees else actions.DEFAULT
    frames.set_code_exec_strategy(function.__code__, strategy(actions.SKIP, callees))
    return function


def compiled_only_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """A graph may take in this function, but none starts in it or in what it calls."""
    return _skip_frames(function, with_callees=True)


def outside_graphs[Function: Callable[..., Any]](function: Function) -> Function:
    """A graph breaks at this function, though what it calls may be compiled."""
    vars(function)["_torchdynamo_disable"] = True
    return _skip_frames(function, with_callees=False)


def never_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Keeps `torch.compile` out of a function and all that it calls."""
    return compiled_only_inline(outside_graphs(function))


def is_being_traced() -> bool:
    """Whether `torch.compile` is looking at the program, and not running it."""
    return torch.compiler.is_dynamo_compiling() or torch._guards.TracingContext.try_get() is not None  # noqa: SLF001


def new_wrapper(cls: type, shape: Any, dtype: Any) -> Any:
    """An instance of a subclass of `Tensor` that has no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)  # noqa: SLF001


def count_as_parameter(tensor: Any) -> None:
    """Makes a tensor of a subclass an instance of `nn.Parameter`."""
    vars(tensor)["_is_param"] = True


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


# The attributes that a module has for PyTorch's own use.
MODULE_FIELDS = frozenset([*vars(torch.nn.Module()), "_call_impl", "_compiled_call_impl"])
_INPUT_HOOKS = ("_forward_pre_hooks",)
_OUTPUT_HOOKS = ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
_EVERY_MODULE = vars(torch.nn.modules.module)
next_node_number = attrgetter("_C._autograd._get_sequence_nr")(torch)  # autograd numbers its nodes as it makes them


def hooks_of(module: Any) -> tuple[list[Any], list[Any]]:
    """Those that see only a module's inputs, and those that see its outputs or their gradients too."""
    fields = vars(module)
    before = [hook for kind in _INPUT_HOOKS for hook in fields[kind].values()]
    return before, [hook for kind in _OUTPUT_HOOKS for hook in fields[kind].values()]


def has_hooks(module: Any) -> bool:
    fields = vars(module)
    return bool(
        fields["_forward_pre_hooks"]
        or fields["_forward_hooks"]
        or fields["_backward_hooks"]
        or fields["_backward_pre_hooks"]
    )


def global_hooks() -> list[Any]:
    """Those that are registered for all modules."""
    return [hook for kind in _INPUT_HOOKS + _OUTPUT_HOOKS for hook in _EVERY_MODULE[f"_global{kind}"].values()]


def fields_without_hooks(module: Any) -> dict[str, Any]:
    """A module's attributes, as they would be if its calls had never been hooked or compiled."""
    kept = ("training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_state_dict_hooks")
    fresh = {key: value for key, value in vars(torch.nn.Module()).items() if key not in kept}
    calls = ("_call_impl", "_compiled_call_impl")
    return {key: value for key, value in vars(module).items() if key not in calls} | fresh


def running_node_number() -> int:
    """That of the node whose backward is running."""
    node = torch._C._current_autograd_node()  # noqa: SLF001
    return next_node_number() if node is None else node._sequence_nr()  # noqa: SLF001


def without_dispatch_modes() -> Any:
    """A context that hides operators from whatever counts or records them, as selective checkpointing does."""
    if not torch._C._len_torch_dispatch_stack():  # noqa: SLF001
        return contextlib.nullcontext()  # which saves an import that takes seconds
    return torch.utils._python_dispatch._disable_current_modes()  # noqa: SLF001


def has_views(tensor: Any) -> bool:
    """Whether another tensor, or an array, lies in this one's memory."""
    return not tensor.is_sparse and count_users(tensor.untyped_storage()) > 2


def function_modes() -> list[Any]:
    """This thread's `TorchFunctionMode`s, the innermost last."""
    return attrgetter("overrides._get_current_function_mode_stack")(torch)()
