"""Sharded model parameters for NumPy and MPI.

PYTEST_DONT_REWRITE: this package is a pytest plugin, which `shardparam run -m pytest` imports before pytest starts.
"""

from importlib import import_module as _import_module
from typing import Any as _Any

from shardparam import init, optim
from shardparam.attributes.layer_helper import LayerHelper, set_global_initializer
from shardparam.attributes.param_attr import ParamAttr, WeightNormParamAttr
from shardparam.attributes.weight_norm import WeightNorm
from shardparam.base.ambient import get_default_dtype, set_default_dtype, set_seed
from shardparam.base.dtypes import named as _named
from shardparam.base.errors import CheckpointError, CollectiveError
from shardparam.checkpoint.reading.lazy_tensors import open_checkpoint
from shardparam.checkpoint.reading.load import load
from shardparam.checkpoint.reading.source import checkpoint_exists
from shardparam.checkpoint.series import Checkpoints
from shardparam.checkpoint.writing.save import save
from shardparam.comm.communicator import Communicator
from shardparam.gradients.sparse import SelectedRows
from shardparam.init.meta import MetaTensor, initializer
from shardparam.layout.layout import Layout
from shardparam.layout.picture import draw
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.policies import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue, L1Decay, L2Decay
from shardparam.parameters.variable import Variable, VarType
from shardparam.runtime.mesh import Mesh
from shardparam.runtime.simulated import simulate
from shardparam.runtime.stop_signal import StopSignal
from shardparam.runtime.world import prepare_rank as _prepare_rank
from shardparam.runtime.world import use_communicator, world

__version__ = "0.3.0"

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "CollectiveError",
    "Communicator",
    "L1Decay",
    "L2Decay",
    "LayerHelper",
    "Layout",
    "Mesh",
    "MetaTensor",
    "ParamAttr",
    "Parameter",
    "ParameterTuple",
    "SelectedRows",
    "StopSignal",
    "VarType",
    "Variable",
    "WeightNorm",
    "WeightNormParamAttr",
    "bfloat16",
    "checkpoint_exists",
    "draw",
    "from_torch",
    "get_default_dtype",
    "init",
    "initializer",
    "load",
    "open_checkpoint",
    "optim",
    "save",
    "set_default_dtype",
    "set_global_initializer",
    "set_seed",
    "simulate",
    "use_communicator",
    "world",
]


def __getattr__(name: str) -> object:
    if name == "bfloat16":  # made when first asked for
        return _named(name)
    if name in ("torch", "jax", "hf"):
        return _import_module(f"shardparam.{name}")
    raise AttributeError(f"module 'shardparam' has no attribute {name!r}")


def from_torch(
    module: _Any,
    *,
    mesh: Mesh | None = None,
    shard: str | None = None,
    units: _Any = None,
    regather: bool = True,
    tensor_parallel: str | None = None,
    plan: dict[str, str] | None = None,
    pipeline: str | None = None,
    stages: list[str] | None = None,
    experts: str | None = None,
    sync_buffers: bool = True,
) -> ParameterTuple:
    """A CPU module's `state_dict` as parameters, under the same names. A tied weight is one member.

    It is collective over the world. By default the parameters lie in the module's own memory, and their gradients are
    the tensors'. Under any split, the module is changed to use its slices.

    Args:
        module: a `torch.nn.Module`, which may have been built inside `sp.torch.lazy()`.
        mesh: the mesh whose axes the next arguments name. By default, one axis over the world. A part such
            as `mesh.at(pp=1)` places a stage that was cut by hand. An abstract mesh leaves the module alone, and
            gives parameters whose `summary` is that of such a job.
        shard: the axis along which parameters, gradients and optimizer state are split (ZeRO-3).
        units: the modules, or classes of modules, that are each made whole while they run. By default, the members
            of the outermost `ModuleList`s and `Sequential`s.
        regather: if false, a unit stays whole from its forward to its backward, which saves a third of the traffic.
        tensor_parallel: the axis along which Linears are split, and embeddings by vocabulary.
        plan: from patterns of module names to "column", "row" or "vocabulary". By default, a Hugging Face model's
            own, and for other layers one that is derived from their shapes. No plan changes what the module computes.
        pipeline: the axis of the stages, to which the units are dealt in order. Train with `sp.torch.backward`.
        stages: the names of the units at which new stages begin. By default the stages are balanced by size.
        experts: the axis along which experts are split. It may be that of `shard` or of `tensor_parallel`.
        sync_buffers: whether each step copies rank 0's persistent buffers to the other ranks.
    """
    return _import_module("shardparam.torch.model").from_torch(
        module,
        mesh,
        shard=shard,
        units=units,
        regather=regather,
        tensor_parallel=tensor_parallel,
        plan=plan,
        pipeline=pipeline,
        stages=stages,
        experts=experts,
        sync_buffers=sync_buffers,
    )


_prepare_rank()
