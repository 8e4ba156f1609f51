"""Optimizers whose state is sharded over replicas."""

from shardparam.optim.average import ModelAverage
from shardparam.optim.optimizer import Optimizer
from shardparam.optim.rules import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "ModelAverage", "Optimizer"]
