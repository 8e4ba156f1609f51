"""`from_torch`: a PyTorch module's tensors as parameters, in the same memory. PyTorch is imported only when used."""

from typing import Any

import numpy as np

from shardparam.base.addresses import address
from shardparam.base.dtypes import NAMES, as_array, read_only
from shardparam.base.errors import WrongTypeError
from shardparam.gradients.gradient import Gradient
from shardparam.gradients.sparse import SelectedRows
from shardparam.init.meta import MetaTensor, initializer
from shardparam.layout.layout import Layout
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.variable import Variable


def _to_torch(array: np.ndarray) -> Any:
    import torch

    return (
        torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        if NAMES[array.dtype] == "bfloat16"
        else torch.from_numpy(array)
    )


class _Shared(Variable):
    """A variable whose slice is a tensor's memory."""

    _plain: type[Variable] = Variable

    def _share(self, module: Any, attribute: str) -> None:
        tensor = getattr(module, attribute)
        if not tensor.is_contiguous():
            tensor.data = tensor.data.contiguous()
        self._module, self._attribute, self._tensor, self._meta = module, attribute, tensor, None
        self._adopt(as_array(tensor, repr(self._name)))

    def _replacement(self) -> Any:
        """The module's tensor, if that is no longer ours in our memory."""
        current = getattr(self._module, self._attribute)
        return (
            None
            if current is self._tensor and (current.data_ptr() == address(self.data) or not self.data.size)
            else current
        )

    def _check_movable(self, layout: Layout | None) -> None:
        raise ValueError(f"{self._name!r} shares its memory with PyTorch, and stays whole on every rank")

    def _blank(self) -> Any:
        twin = super()._blank()
        twin.__class__ = self._plain
        twin._stop_gradient = self._stop_gradient
        del twin._tensor, twin._module
        return twin


def _declared(module: Any, attribute: str, name: str) -> MetaTensor:
    tensor = getattr(module, attribute)
    return initializer(0, tensor.shape, as_array(tensor, repr(name)).dtype)


class _Buffer(_Shared):
    def __init__(self, module: Any, attribute: str, name: str) -> None:
        super().__init__(_declared(module, attribute, name), name, persistable=True)
        self._share(module, attribute)

    def _follow(self) -> None:
        """A module may assign a new tensor to a buffer: take its values, and give the module our memory back."""
        if (current := self._replacement()) is not None:
            self._assign(current)
            self._tensor.data = _to_torch(self.data)
            setattr(self._module, self._attribute, self._tensor)


class _Weight(_Shared, Parameter):
    """Its gradient and its `requires_grad` are the tensor's, so both libraries always see the same."""

    _plain = Parameter
    _tensor: Any = None
    _published: tuple[Any, int] | None = None  # the tensor's gradient and its version, when we had reduced it

    def __init__(self, module: Any, attribute: str, name: str) -> None:
        super().__init__(_declared(module, attribute, name), name)
        self._share(module, attribute)

    @property
    def _stop_gradient(self) -> bool:
        return not self._tensor.requires_grad

    @_stop_gradient.setter
    def _stop_gradient(self, flag: bool) -> None:
        if self._tensor is not None:
            self._tensor.requires_grad_(not flag)

    def _follow(self) -> None:
        if self._replacement() is not None:
            raise RuntimeError(
                f"PyTorch has moved {self._name!r} to new memory, as module.to(...) or assigning a new tensor does; "
                "call sp.from_torch after that, or copy in place with copy_"
            )

    def _check_summable(self) -> None:
        if self._published and self._published[0] is self._tensor.grad and not self._is_reduced():
            raise RuntimeError(
                f"the gradient of {self._name!r} was changed after a reduction, and PyTorch keeps no local part to "
                "sum alone; reduce once after the last backward, use the mean, or call zero_grad() first"
            )

    def _is_reduced(self) -> bool:
        grad = self._tensor.grad
        return self._published is not None and self._published[0] is grad and self._published[1] == grad._version

    def _read(self) -> Gradient | None:
        grad = self._tensor.grad
        if grad is None:
            return None
        if grad.is_sparse and grad.sparse_dim() == 1:
            return self._fitted(SelectedRows(grad._indices()[0], grad._values()))
        return self._fitted(grad.to_dense() if grad.is_sparse else grad)

    def _publish(self, gradient: Gradient | None) -> None:
        import torch

        if isinstance(gradient, SelectedRows):
            rows, values = torch.tensor(gradient.rows)[None], _to_torch(gradient.values.copy())
            self._tensor.grad = torch.sparse_coo_tensor(rows, values, self._shape, check_invariants=False)
        else:  # a copy, since PyTorch writes into gradients
            self._tensor.grad = None if gradient is None else _to_torch(gradient.copy())

    @property
    def _local(self) -> Gradient | None:
        return None if self._is_reduced() else self._read()

    @_local.setter
    def _local(self, gradient: Gradient | None) -> None:
        if gradient is not None:
            reduced = self._reduced
            self._publish(gradient if reduced is None else self._sum(reduced, gradient))
            if reduced is not None:
                self._published = (self._tensor.grad, -1)  # reduced, and changed since
        elif not self._is_reduced():
            self._tensor.grad = None

    @property
    def _reduced(self) -> Gradient | None:
        gradient = self._read() if self._is_reduced() else None
        return read_only(gradient) if isinstance(gradient, np.ndarray) else gradient

    @_reduced.setter
    def _reduced(self, gradient: Gradient | None) -> None:
        if gradient is not None or self._is_reduced():
            self._publish(gradient)
        self._published = None if gradient is None else (self._tensor.grad, self._tensor.grad._version)


def from_torch(module: Any) -> ParameterTuple:
    """A CPU module's parameters and persistent buffers, under their `state_dict` names and in the same memory.

    Tied weights appear once, under their first name. Gradients are the tensors' own.
    """
    import torch

    if not isinstance(module, torch.nn.Module):
        raise WrongTypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    members = []
    buffers = dict(module.named_buffers())
    for name, tensor in [*module.named_parameters(), *((n, buffers[n]) for n in module.state_dict() if n in buffers)]:
        if tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise WrongTypeError(
                f"{name!r} is a {tensor.layout} tensor on {tensor.device}; from_torch needs dense CPU tensors"
            )
        owner, _, attribute = name.rpartition(".")
        members.append((_Buffer if name in buffers else _Weight)(module.get_submodule(owner), attribute, name))
    return ParameterTuple(members)
