"""The two runs of a program: with plain PyTorch in one process, and split over the ranks."""

import contextlib
from typing import NamedTuple

import numpy as np
import torch
from programs.feature import Phase
from programs.network import VOCABULARY, Network

import shardparam as sp

_TOLERANCES = {torch.float64: 1e-8, torch.float32: 5e-4}


class Batch(NamedTuple):
    """One replica's micro-batch. Those that the replicas run at the same time have the same seed."""

    seed: int
    replica: int
    weight: int = 1

    @property
    def tokens(self):
        return torch.from_numpy(np.random.default_rng((self.seed, self.replica)).integers(0, VOCABULARY, (2, 3)))

    def common_rng(self):
        """A generator that is equal on all replicas."""
        return np.random.default_rng(self.seed)


class Run:
    """What a feature acts on: a model, its `Trainer`, and the batches of the replicas that are computed here."""

    is_split: bool

    def __init__(self, program):
        self.program = program
        self.notes = {}  # by an action's number
        self._loss = None
        self._action_number = 0

    def start(self):
        self.set_up(self.program.split)
        for number, action in enumerate(self.program.actions):
            self._action_number = number
            self.notes[number] = []
            if action.feature.phase is Phase.LOSS:
                self._loss = action.feature.act
            else:
                action.feature.act(self, action.rng())

    def set_up(self, split, is_lazy=False):
        """Build the model and its trainer. A lazy model waits for a load."""
        self.split = split
        with sp.torch.lazy() if is_lazy else contextlib.nullcontext():
            self.model = Network().double()
            self._apply(Phase.NETWORK)
        self.shapes = {name: tuple(weight.shape) for name, weight in self.weights.items()}  # before any is split
        if not is_lazy:
            self.copy_into_module(self.random_weights(np.random.default_rng(self.program.seed)))
        if self.program.hooks_first:
            self._apply(Phase.HOOK)
        self._split_model()
        if not self.program.hooks_first:
            self._apply(Phase.HOOK)
        (self.trainer,) = self._apply(Phase.OPTIMIZER)
        self._apply(Phase.TRAINER)

    def _apply(self, phase):
        return [
            action.feature.act(self, action.rng()) for action in self.program.setup if action.feature.phase is phase
        ]

    def note(self, text):
        """Say what the present action has drawn, for the listing of a program that fails."""
        self.notes[self._action_number].append(text)

    @property
    def weights(self):
        return dict(self.model.named_parameters())

    def some_names(self, rng, share=0.3):
        """The names of one weight or more."""
        names = list(self.weights)
        return sorted(rng.choice(names, max(1, rng.binomial(len(names), share)), replace=False).tolist())

    def random_weights(self, rng):
        """New values for each weight, by name."""
        dtype = self.model.temperature.dtype
        return {name: torch.tensor(rng.uniform(-0.8, 0.8, shape), dtype=dtype) for name, shape in self.shapes.items()}

    def copy_into_module(self, values):
        with torch.no_grad():
            for name, value in values.items():
                self.weights[name].copy_(value)

    def draw_batches(self, rng, weights=None):
        """A batch for every replica, whether or not it is computed here."""
        seed = int(rng.integers(1 << 30))
        weights = [1] * self.split.replica_count if weights is None else weights
        return [Batch(seed, replica, int(weight)) for replica, weight in enumerate(weights)]

    def own(self, batches):
        return [batch for batch in batches if batch.replica in self.replicas]

    def loss(self, batch):
        loss = self._loss(self, batch)
        self.observe(f"the loss of {batch}", loss)
        return loss

    def observe(self, what, value, box=..., tolerance=None):
        """Both runs must see the same. `what` is unique within an action, and a rank may have only a `box` of it."""
        if isinstance(value, torch.Tensor):
            value = value.detach().to_dense().double().numpy().copy()
        tolerance = tolerance or _TOLERANCES[self.model.temperature.dtype]
        self._observe((self._action_number, what), value, box, tolerance)


class PlainRun(Run):
    """Computes every replica's batches with PyTorch alone, and records what it sees."""

    is_split = False

    def __init__(self, program):
        super().__init__(program)
        self.seen = {}

    @property
    def replicas(self):
        return range(self.split.replica_count)

    def _split_model(self):
        pass

    def _observe(self, key, value, box, tolerance):
        assert key not in self.seen
        assert value is None or np.isfinite(value).all()
        self.seen[key] = value

    def backward(self, batches):
        """Add the gradient of the batches' weighted mean loss, and return that loss."""
        total, mean = sum(batch.weight for batch in batches), 0.0
        for batch in batches:
            loss = self.loss(batch) * batch.weight / total
            if batch.weight:
                loss.backward()
                mean += loss.item()
        return mean

    def set_weights(self, values):
        self.copy_into_module(values)

    def whole(self):
        return contextlib.nullcontext()


class SplitRun(Run):
    """Computes this rank's batches with shardparam, and compares what it sees with a finished `PlainRun`."""

    is_split = True

    def __init__(self, program, expected, folder):
        super().__init__(program)
        self._expected, self._folder = expected, folder

    def _split_model(self):
        self.mesh = self.split.mesh()
        self.replicas = [self.mesh[self.split.data_axes].rank]
        self.params = sp.from_torch(self.model, mesh=self.mesh, **self.split.options(self.model.plan))

    def _observe(self, key, value, box, tolerance):
        expected, (_, what) = self._expected[key], key
        if value is None or expected is None:
            assert value is expected, f"{what} is {value}, and in one process {expected}"
        else:
            expected = np.asarray(expected, float)[box]
            np.testing.assert_allclose(
                np.asarray(value, float), expected, tolerance, tolerance, err_msg=what, strict=True
            )

    def backward(self, batches):
        """Their weights are for the caller to pass on."""
        for batch in self.own(batches):
            self.loss(batch).backward()

    def set_weights(self, values):
        for name, value in values.items():
            self.params[name].set_parameter_data(value.numpy())

    def whole(self):
        return sp.torch.gathered(self.model)

    def new_path(self):
        """For a file of the present action's, equal on all ranks."""
        return self._folder / f"{self.program.seed}-{self._action_number}"
