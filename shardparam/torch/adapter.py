"""`from_torch`: a PyTorch module's tensors as parameters, in the same memory."""

from typing import Any

from shardparam.base.addresses import address
from shardparam.base.dtypes import as_array
from shardparam.base.errors import WrongTypeError
from shardparam.init.meta import initializer
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.variable import Variable
from shardparam.slices.slice import Slice


class _Link:
    """Keeps a slice in the memory of a module's tensor."""

    def __init__(self, slice: Slice, module: Any, attribute: str, is_buffer: bool) -> None:
        self._slice, self._module, self._attribute, self._is_buffer = slice, module, attribute, is_buffer
        self._attach()
        slice.recipe, slice.follow = None, self.follow
        slice.fixed_by = "it shares its memory with PyTorch, and stays whole on every rank"

    def _attach(self) -> None:
        self._tensor = tensor = getattr(self._module, self._attribute)
        if not tensor.is_contiguous():
            tensor.data = tensor.data.contiguous()
        array = as_array(tensor, repr(self._slice.name))
        self._slice.adopt(array)
        self._at = address(array) if array.size else None

    def follow(self) -> None:
        """Nothing may touch the slice's memory before this: PyTorch may have freed it, as `share_memory` does."""
        slice, current = self._slice, getattr(self._module, self._attribute)
        if current is self._tensor and self._at in (None, current.data_ptr()):
            return
        if not self._is_buffer:
            raise RuntimeError(
                f"PyTorch has moved {slice.name!r} to new memory, as module.to(...) or assigning a new tensor does; "
                "call sp.from_torch after that, or copy in place with copy_"
            )
        found = as_array(current, repr(slice.name))
        if (found.shape, found.dtype) != (slice.shape, slice.dtype):
            raise RuntimeError(
                f"the buffer {slice.name!r} was {slice.dtype} {slice.shape}, and is now {found.dtype} {found.shape}; "
                "call sp.from_torch again"
            )
        setattr(self._module, self._attribute, current.detach().clone())  # the new tensor may be in use elsewhere
        self._attach()


def from_torch(module: Any) -> ParameterTuple:
    """A CPU module's parameters and persistent buffers, under their `state_dict` names and in the same memory.

    Tied weights appear once, under their first name. Gradients are the tensors' own.
    """
    import torch

    from shardparam.torch.gradient import TorchGradient

    if not isinstance(module, torch.nn.Module):
        raise WrongTypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    members = []
    buffers = dict(module.named_buffers())
    for name, tensor in [*module.named_parameters(), *((n, buffers[n]) for n in module.state_dict() if n in buffers)]:
        if tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise WrongTypeError(
                f"{name!r} is a {tensor.layout} tensor on {tensor.device}; from_torch needs dense CPU tensors"
            )
        declared = initializer(0, tensor.shape, as_array(tensor, repr(name)).dtype)
        member = Variable(declared, name, persistable=True) if name in buffers else Parameter(declared, name)
        owner, _, attribute = name.rpartition(".")
        _Link(member.slice, module.get_submodule(owner), attribute, name in buffers)
        if isinstance(member, Parameter):
            member.gradient = TorchGradient(member.slice, tensor)
        members.append(member)
    return ParameterTuple(members)
