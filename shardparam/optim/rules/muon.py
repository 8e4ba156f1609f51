"""Muon (Jordan and others, 2024): momentum, orthogonalized by a Newton-Schulz iteration. It is an ordinary rule."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shardparam.base.errors import check_flag, check_integer, check_number
from shardparam.init.meta import initializer
from shardparam.layout.boxes import Shape
from shardparam.optim.hyperparameters import RuleSetting
from shardparam.optim.optimizer import Optimizer
from shardparam.optim.rules.rule import Rule
from shardparam.optim.schedules import Rate
from shardparam.optim.state import Recipes
from shardparam.parameters.policies import Clip

# The factor on the rate, from a matrix's rows and columns.
_ADJUSTMENTS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


class MuonRule(Rule):
    """Keeps a running mean of a matrix's gradient, and moves the matrix by that mean, orthogonalized."""

    name = "muon"
    weight_decay: float
    momentum: float
    nesterov: bool
    ns_coefficients: tuple[float, float, float]
    eps: float
    ns_steps: int
    adjust_lr_fn: str | None

    def state(self, shape: Shape, dtype: np.dtype) -> Recipes:
        if len(shape) != 2:
            raise ValueError(
                f"Muon is for 2-D matrices, and this has shape {shape}; give it params.select(lambda p: p.ndim == 2), "
                "give the others to AdamW, and step both as sp.optim.Combined"
            )
        return {"momentum": initializer("zeros", shape, dtype)}

    def update(self, data: np.ndarray, grad: np.ndarray, state: dict[str, np.ndarray], rate: float, step: int) -> None:
        average = state["momentum"]
        grad *= 1 - self.momentum
        average *= self.momentum
        average += grad
        if self.nesterov:
            grad += self.momentum * average
        else:
            grad[...] = average
        direction = self._orthogonalized(grad.T).T if len(grad) > grad.shape[1] else self._orthogonalized(grad)
        direction *= rate * _ADJUSTMENTS[self.adjust_lr_fn or "original"](*data.shape)
        data *= 1 - rate * self.weight_decay
        data -= direction

    def _orthogonalized(self, x: np.ndarray) -> np.ndarray:
        """Push the singular values of a matrix that is no taller than wide towards 1. It overwrites `x`."""
        a, b, c = self.ns_coefficients
        x /= max(math.sqrt(np.einsum("ij,ij->", x, x, dtype=np.float64)), self.eps)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            polynomial = gram @ gram.T  # it is symmetric, and NumPy halves the work for a product of this form
            polynomial *= c
            polynomial += b * gram
            polynomial.flat[:: len(gram) + 1] += a
            x = polynomial @ x
        return x


def _check_coefficients(value: Any, what: str) -> tuple[float, ...]:
    if not isinstance(value, Sequence) or len(value) != 3:
        raise ValueError(f"{what} must be three numbers, not {value!r}")
    return tuple(check_number(number, what) for number in value)


def _check_adjustment(value: Any, what: str) -> str | None:
    if value not in (None, *_ADJUSTMENTS):
        raise ValueError(f"{what} must be None, {' or '.join(map(repr, _ADJUSTMENTS))}, not {value!r}")
    return value


class Muon(Optimizer):
    """Muon for 2-D matrices, with the options, defaults and formula of `torch.optim.Muon`.

    PyTorch orthogonalizes in bfloat16. This does in float32, or in float64 for float64 parameters.

    Args:
        params: a `ParameterTuple`, or a list of parameters.
        learning_rate: a number, or a function of the number of steps made so far.
        weight_decay: as in AdamW.
        momentum: how much of the velocity each step keeps.
        nesterov: whether to look one step ahead.
        ns_coefficients, eps, ns_steps: of the Newton-Schulz iteration that orthogonalizes the update.
        adjust_lr_fn: how a matrix's shape scales its rate: "original" or "match_rms_adamw".
        grad_clip: the clip for parameters that have none of their own.
        check_finite: whether a gradient that is not finite raises `FloatingPointError`, and changes nothing.
    """

    weight_decay = RuleSetting(lambda value, what: check_number(value or 0.0, what, least=0))
    momentum = RuleSetting(functools.partial(check_number, least=0))
    nesterov = RuleSetting(check_flag)
    ns_coefficients = RuleSetting(_check_coefficients)
    eps = RuleSetting(functools.partial(check_number, above=0))
    ns_steps = RuleSetting(functools.partial(check_integer, least=0))
    adjust_lr_fn = RuleSetting(_check_adjustment)

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        grad_clip: Clip | None = None,
        check_finite: bool = False,
    ) -> None:
        self._start(
            params,
            MuonRule(),
            learning_rate,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            grad_clip=grad_clip,
            check_finite=check_finite,
        )

    @classmethod
    def _fullest_rule(cls) -> Rule:
        return MuonRule()
