"""Optimizers whose state is sharded over replicas."""

from shardparam.optim.average import ModelAverage
from shardparam.optim.classic import SGD, Adam, AdamW
from shardparam.optim.optimizer import Optimizer

__all__ = ["SGD", "Adam", "AdamW", "ModelAverage", "Optimizer"]
