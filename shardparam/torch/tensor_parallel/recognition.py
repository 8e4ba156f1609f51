"""Which modules can be split. A Linear is known by what it computes, whatever its class."""

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from shardparam.torch.internals import fields_without_hooks, registries
from shardparam.torch.uses import is_blind, name_of

_AFFINE = {"linear", "addmm", "mm", "matmul", "__matmul__", "add", "__add__", "view", "reshape", "t", "T", "transpose"}


class Matrix(NamedTuple):
    """The numbers of a Linear's features, and the dim of its weight along which the outputs lie."""

    inputs: int
    outputs: int
    output_dim: int


_PROBED: dict[Any, Matrix | None] = {}  # by class, shape and settings, since a probe takes as long as a forward


class _Calls(TorchFunctionMode):
    """Notes the functions that read tensors' values."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_blind(function):
            self.names.add(name_of(function))
        return function(*args, **(kwargs or {}))


def _computes(module: Any, matrix: Matrix) -> bool:
    """Whether a module's forward is this product and its bias, and nothing else. Its own weights are not read."""
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(matrix.inputs + 2 * matrix.outputs, generator=generator, dtype=torch.float32)
    weight = numbers.as_strided((matrix.outputs, matrix.inputs), (2, 1))  # which takes next to no memory
    bias = None if getattr(module, "bias", None) is None else numbers[: matrix.outputs]
    x = torch.randn(1, 2, matrix.inputs, generator=generator, dtype=torch.float32)
    probe = object.__new__(type(module))
    vars(probe).update(fields_without_hooks(module), weight=weight.T if matrix.output_dim else weight, bias=bias)
    for mode in True, False:
        probe.train(mode)
        try:
            with torch.random.fork_rng([]), _Calls() as calls:
                found = probe.forward(x)
            torch.testing.assert_close(found, torch.nn.functional.linear(x, weight, bias), rtol=1e-3, atol=1e-2)
        except Exception:
            return False
        if not calls.names <= _AFFINE:
            return False
    return True


def matrix_of(module: Any) -> Matrix | None:
    """That of a module which computes what `nn.Linear` does, as GPT-2's `Conv1D` does with its weight transposed."""
    weights, buffers, children = registries(module)
    weight = weights.get("weight")
    if weight is None or weight.dim() != 2 or "forward" in vars(module):
        return None
    rows, columns = weight.shape
    if type(module).forward is torch.nn.Linear.forward:
        return Matrix(columns, rows, 0) if "bias" in weights else None
    if buffers or children or weights.keys() - {"weight", "bias"} or isinstance(module, torch.nn.Embedding):
        return None
    settings = {key: value for key, value in vars(module).items() if not isinstance(value, dict | set)}
    key = type(module), rows, columns, weights.get("bias") is None, repr(settings)
    if key not in _PROBED:
        guesses = Matrix(columns, rows, 0), Matrix(rows, columns, 1)
        _PROBED[key] = next((matrix for matrix in guesses if _computes(module, matrix)), None)
    return _PROBED[key]


def is_table(module: Any) -> bool:
    """Whether this is an embedding whose rows can be looked up on different ranks."""
    if not isinstance(module, torch.nn.Embedding) or "weight" not in registries(module)[0]:
        return False
    return module.max_norm is None and not (module.sparse or module.scale_grad_by_freq or "forward" in vars(module))


def can_run(module: Any) -> bool:
    """Whether it has a forward, unlike a list or a dict of modules."""
    return type(module).forward is not torch.nn.Module.forward
