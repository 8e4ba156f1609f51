"""Sharded model parameters for NumPy and MPI.

PYTEST_DONT_REWRITE: this package is a pytest plugin, which `shardparam run -m pytest` imports before pytest starts.
"""

from shardparam import init, optim
from shardparam.attributes.layer_helper import LayerHelper, set_global_initializer
from shardparam.attributes.param_attr import ParamAttr, WeightNormParamAttr
from shardparam.attributes.weight_norm import WeightNorm
from shardparam.base.ambient import get_default_dtype, set_default_dtype, set_seed
from shardparam.base.dtypes import named as _named
from shardparam.base.errors import CheckpointError, CollectiveError
from shardparam.checkpoint.loading import load
from shardparam.checkpoint.pinning import checkpoint_exists
from shardparam.checkpoint.saving import save
from shardparam.checkpoint.stored import open_checkpoint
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
from shardparam.runtime.world import prepare_rank as _prepare_rank
from shardparam.runtime.world import use_communicator, world
from shardparam.torch.adapter import from_torch

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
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
    raise AttributeError(f"module 'shardparam' has no attribute {name!r}")


_prepare_rank()
