"""Seeded random programs, run beside a model of them in plain NumPy that sees every rank at once."""

import numpy as np
import pytest
from expect import FLOATS, noise, same_bits, two_axes

import shardparam as sp

# The error that one parameter may gather over a program, by its own dtype.
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 6e-3, "bfloat16": 5e-2}
RATE, BETA1, BETA2, EPSILON, CLIP = 0.1, 0.8, 0.9, 1.0, 4.0
SPLITS = [(), ("tp",), ("dp",), ("tp", "dp")]


class Tracked:
    """A parameter, and what one process knows of it: global values, and each rank's part of the gradient."""

    def __init__(self, number, rng, mesh, is_placed):
        self.is_placed = is_placed  # then `tp` has stages, and `dp` may be routed
        self.number, self.mesh, self.ranks = number, mesh, range(sp.world().size)
        self.shape = tuple(rng.choice([0, 1, 2, 7, 8, 9, 31], rng.integers(4), p=[0.04, *[0.16] * 6]).tolist())
        dtype = FLOATS[rng.integers(4)]
        self.p = sp.Parameter(noise(number, self.shape, dtype), f"p{number}")
        self.values = self.p.data.astype(float)
        self.first, self.second, self.steps = np.zeros(self.shape), np.zeros(self.shape), 0
        # A joint norm would pass a narrow dtype's error on to the others, so each dtype has its own.
        self.p.gradient_clip = sp.ClipGradByGlobalNorm(CLIP + FLOATS.index(dtype))
        self.move(rng)
        self.clear()

    def move(self, rng):
        entries = [[] for _ in self.shape]
        split = SPLITS[rng.integers(4)] if self.shape else ()
        for axis in split:
            entries[rng.integers(len(entries))].append(axis)
        stages = {"tp": [0, -1, (0, -1)][rng.integers(3)]} if self.is_placed and rng.random() < 0.7 else {}
        self.p.partial_grad = self.p.routed = ()
        self.p.reshard(self.mesh.at(**stages).layout(*map(tuple, entries)))
        self.is_partial, self.is_sharded = "tp" not in split and (self.is_placed or rng.random() < 0.4), "dp" in split
        self.is_routed = self.is_sharded and self.is_placed and rng.random() < 0.5
        self.p.partial_grad, self.p.routed = ("tp",) * self.is_partial, ("dp",) * self.is_routed
        self.layout = self.p.layout
        self.ranks = [rank for rank in range(sp.world().size) if self.layout.holds(rank)]
        self.stages = len({rank % self.tp for rank in self.ranks})
        self.has_routed_rows = self.is_routed and entries[0] == ["dp"] and self.shape[0] and rng.random() < 0.7

    def clear(self):
        self.local, self.done = {}, None  # by rank; and what has been averaged already

    def box(self, rank, gathered=False):
        if not gathered:
            return (*self.layout.slices(self.shape, rank), ...)
        along_dp = [self.layout.slices(self.shape, r) for r in self.ranks if r % self.tp == rank % self.tp]
        return (*(slice(sides[0].start, sides[-1].stop) for sides in zip(*along_dp)), ...)

    @property
    def tp(self):
        return self.mesh.dev_mat[1]

    def draw(self, seed, rank, sparse, gathered=False):
        """A rank's gradient as it gives it, and as a dense global array."""
        box, whole = self.box(rank, gathered), noise((*seed, self.number, rank), self.shape, self.p.dtype)
        dense = np.zeros(self.shape)
        if self.is_routed:
            sparse = self.has_routed_rows
            box = (slice(0, self.shape[0]), *box[1:]) if sparse else box
        if not (sparse and self.shape and box[0].stop > box[0].start):
            dense[box] = whole[box]
            return whole[box], dense
        rows = np.random.default_rng((*seed, rank)).integers(box[0].start, box[0].stop, 3)
        for row in rows:
            dense[(row, *box[1:])] += whole[(row, *box[1:])].astype(float)
        return sp.SelectedRows(rows, whole[(rows, *box[1:])]), dense

    def mean(self, terms, weights, gathered=False):
        """Of each element, over the ranks that hold it. Along `tp` the parts of a sum are added."""
        total, samples = np.zeros(self.shape), np.zeros(self.shape)
        for rank in self.ranks:
            total += weights[rank] * terms.get(rank, 0)
            samples[self.box(rank, gathered or self.is_routed)] += weights[rank] / (
                self.stages if self.is_partial else 1
            )
        return total / np.where(samples, samples, 1)

    def add_done(self, gradient):
        self.done = gradient if self.done is None else self.done + gradient

    def reduce(self, weights):
        if self.local:
            self.add_done(self.mean(self.local, weights))
        self.local = {}

    def update(self, factor):
        gradient, self.steps = self.done * factor, self.steps + 1
        self.first = BETA1 * self.first + (1 - BETA1) * gradient
        self.second = BETA2 * self.second + (1 - BETA2) * gradient**2
        unbiased = np.sqrt(self.second / (1 - BETA2**self.steps))
        self.values = self.values - RATE * self.first / (1 - BETA1**self.steps) / (unbiased + EPSILON)


class Program:
    def __init__(self, seed, folder):
        self.rng, self.folder, self.rank, self.turn = np.random.default_rng(seed), folder, sp.world().rank, 0
        self.mesh = two_axes()
        self.tracked = [Tracked(number, self.rng, self.mesh, seed % 2) for number in range(5)]
        self.params = sp.ParameterTuple(t.p for t in self.tracked)
        self.anchor = sp.Parameter(0.0, "anchor", layout=self.mesh.layout()).init_data()  # so that no tuple is empty
        self.optimizer = self.make_optimizer()

    def make_optimizer(self):
        return sp.optim.Adam(self.params, RATE, BETA1, BETA2, EPSILON)

    def unrouted(self):
        return sp.ParameterTuple([self.anchor, *self.params.select(lambda p: not p.routed)])

    def some(self, among):
        return [t for t in among if self.rng.random() < 0.6 and t.p.requires_grad]

    def draw_weights(self, least=1):
        """Equal along `tp`, whose ranks have the same samples, and along `dp` if a dense gradient mixes them."""
        weights = np.repeat(self.rng.integers(least, 5, self.mesh.dev_mat[0]), self.mesh.dev_mat[1])
        is_mixed = any(t.is_routed and not t.has_routed_rows for t in self.tracked)
        return np.full_like(weights, weights[0]) if is_mixed else weights

    def give(self, chosen, assign=False, gathered=False):
        """Make gradients on some ranks, and return them by parameter and rank."""
        self.turn += 1
        given = {}
        for t in chosen:
            sparse, given[t] = self.rng.random() < 0.3, {}
            for rank in t.ranks:
                if assign or self.rng.random() < 0.8:
                    mine, given[t][rank] = t.draw((self.turn,), rank, sparse, gathered)
                    if rank == self.rank:
                        setattr(t.p, "grad", mine) if assign else t.p.accumulate_grad(mine)
        return {t: terms for t, terms in given.items() if terms}

    def assign(self):
        for t, terms in self.give(self.some(self.by_hand), assign=True).items():
            t.local, t.done = terms, None

    def add(self):
        for t, terms in self.give(self.some(self.by_hand)).items():
            t.local = {rank: t.local.get(rank, 0) + terms.get(rank, 0) for rank in {*t.local, *terms}}

    def gather(self):
        with self.unrouted().gathered("dp", self.weights[self.rank]):
            given = self.give(self.some(self.in_blocks), gathered=True)
        for t, terms in given.items():
            t.add_done(t.mean(terms, self.weights, gathered=True))

    def scale(self):
        self.params.scale_grads(factor := self.rng.choice([0.5, -1.5]))
        for t in self.tracked:
            t.local = {rank: factor * term for rank, term in t.local.items()}
            t.done = None if t.done is None else factor * t.done

    def reduce(self):
        self.params.all_reduce_grads(weight=self.weights[self.rank])
        for t in self.tracked:
            t.reduce(self.weights)

    def divide_the_work(self):
        """A parameter that is split along `dp` gets one step's gradients either in blocks or by its slices."""
        blocks = [t.is_sharded and not t.is_routed and self.rng.random() < 0.7 for t in self.tracked]
        self.by_hand = [t for t, chosen in zip(self.tracked, blocks) if not chosen]
        self.in_blocks = [t for t, chosen in zip(self.tracked, blocks) if chosen or not t.is_sharded]

    def step(self):
        self.weights = self.draw_weights()
        self.divide_the_work()
        for action in self.rng.choice([self.assign, self.add, self.gather, self.scale, self.reduce], 5):
            action()
        self.optimizer.step(self.weights[self.rank])
        for t in self.tracked:
            t.reduce(self.weights)
        self.update()

    def accumulate(self):
        self.divide_the_work()
        passes = [self.draw_weights(least=0) for _ in range(self.rng.integers(1, 4))]
        total, sums = sum(passes), {}
        if not total.all():  # then some slices would have no samples at all
            passes[0] = passes[0] + 1
            total = sum(passes)
        for weights in self.optimizer.accumulate(passes, weight=lambda weights: weights[self.rank]):
            given = {False: self.give(self.some(self.by_hand))}
            with self.unrouted().gathered("dp"):
                given[True] = self.give(self.some(self.in_blocks), gathered=True)
            for gathered, by_parameter in given.items():
                for t, terms in by_parameter.items():
                    for rank, term in terms.items():
                        if weights[rank]:
                            by_rank = sums.setdefault((t, gathered), {})
                            by_rank[rank] = by_rank.get(rank, 0) + term * weights[rank] / total[rank]
        for (t, gathered), terms in sums.items():
            t.add_done(t.mean(terms, total, gathered))
        if self.rng.random() < 0.3:
            self.scale()
        self.optimizer.step()
        self.update()

    def update(self):
        active = [t for t in self.tracked if t.done is not None]
        for t in active:
            norm = np.sqrt(sum((other.done**2).sum() for other in active if other.p.dtype == t.p.dtype))
            t.update(t.p.gradient_clip.clip_norm / max(t.p.gradient_clip.clip_norm, norm))
        for t in self.tracked:
            t.clear()

    def freeze(self):
        for t in self.tracked:
            t.p.requires_grad = bool(self.rng.random() < 0.8)

    def resume(self):
        sp.save(self.folder, self.params, self.optimizer)
        for t in self.tracked:
            before = t.p.gather()
            t.move(self.rng)
            same_bits(t.p.data, before[t.box(self.rank)] if self.rank in t.ranks else t.p.data[:0])
            t.p.data[...] = np.nan
        self.optimizer = self.make_optimizer()
        sp.load(self.folder, self.params, self.optimizer)

    def run(self):
        actions = [
            self.step,
            self.step,
            self.accumulate,
            self.accumulate,
            self.freeze,
            self.resume,
            self.params.broadcast,
        ]
        for action in self.rng.choice(actions, 12):
            action()
        self.params.check_replicas()
        results = [t.p.gather() for t in self.tracked]
        for t, result in zip(self.tracked, results):
            tolerance = TOLERANCES[t.p.dtype.name]
            np.testing.assert_allclose(result.astype(float), t.values, tolerance / 4, tolerance / 4, err_msg=repr(t.p))
        return results


@pytest.mark.ranks(1, 2, 4, 6, ranks_per_host=3)
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_equal_numpy_and_the_simulator(seed, shared_tmp_path, chunking):
    world = sp.world()
    results = Program(seed, shared_tmp_path / "here").run()
    if world.rank == 0 and hasattr(world.transport, "poll"):  # on real ranks
        simulated = sp.simulate(lambda: Program(seed, shared_tmp_path / "there").run(), ranks=world.size)[0]
        for result, expected in zip(results, simulated):
            same_bits(result, expected)
