"""Optimizers whose state is sharded over ranks."""

from shardparam.optim.average import EMA, ModelAverage
from shardparam.optim.combined import Combined
from shardparam.optim.optimizer import Optimizer
from shardparam.optim.rules.classic import SGD, Adam, AdamW
from shardparam.optim.rules.muon import Muon
from shardparam.optim.rules.rule import Rule
from shardparam.optim.schedules import warmup_cosine

__all__ = ["EMA", "SGD", "Adam", "AdamW", "Combined", "ModelAverage", "Muon", "Optimizer", "Rule", "warmup_cosine"]
