"""Optimizers whose state is sharded over ranks."""

from shardparam.optim.average import EMA, ModelAverage
from shardparam.optim.classic import SGD, Adam, AdamW
from shardparam.optim.combined import Combined
from shardparam.optim.muon import Muon
from shardparam.optim.optimizer import Optimizer
from shardparam.optim.rule import Rule
from shardparam.optim.schedules import warmup_cosine

__all__ = ["EMA", "SGD", "Adam", "AdamW", "Combined", "ModelAverage", "Muon", "Optimizer", "Rule", "warmup_cosine"]
