"""`RunningMean`: where a loop's gradients wait between its passes, as their weighted mean so far."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardparam.base import threads
from shardparam.base.dtypes import widened
from shardparam.comm.transport import Section
from shardparam.gradients import values
from shardparam.gradients.buffers import Buffer
from shardparam.gradients.gradient import Gradient, two_axes
from shardparam.gradients.kernels import blend
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.terms import Record
from shardparam.gradients.values import Value
from shardparam.kernels.table import Expected, Table
from shardparam.slices.slice import Slice


class _OfOneDtype(NamedTuple):
    """Those of a pass's dense terms that one call of the kernel takes."""

    dtype: np.dtype
    places: list[int]  # among the terms
    indices: np.ndarray  # among the slices
    expected: Expected
    means: Table


class _Means:
    """The means of one kind of term. Dense ones are kept in wide floats, so that no weight can overflow them."""

    def __init__(self, slices: list[Slice]) -> None:
        self._slices = slices
        self._buffers: dict[int, Buffer] = {}
        self._last: tuple[list[int], list[_OfOneDtype]] = ([], [])  # passes are mostly alike
        self._dense_samples = np.zeros(len(slices))
        self._sparse: dict[int, list[tuple[SelectedRows, float]]] = defaultdict(list)

    def clear(self) -> None:
        self._dense_samples.fill(0)
        self._sparse.clear()

    def add(self, indices: list[int], terms: list[Any], samples: np.ndarray) -> None:
        """Adds to these slices' means a term each, which is the mean of so many samples. It keeps no term."""
        if set(map(type, terms)) != {np.ndarray} or not samples.all():
            for i, term, count in zip(indices, terms, samples.tolist()):
                if isinstance(term, SelectedRows) and count:
                    self._sparse[i].append((SelectedRows(term.rows, term.values.copy()), count))
            dense = [k for k, term in enumerate(terms) if isinstance(term, np.ndarray) and samples[k]]
            indices, terms, samples = [indices[k] for k in dense], [terms[k] for k in dense], samples[dense]
        if indices != self._last[0]:
            self._last = indices, list(self._by_dtype(indices))
        for alike in self._last[1]:
            self._blend(alike, Table([terms[k] for k in alike.places], alike.expected), samples[alike.places])

    def _by_dtype(self, indices: list[int]) -> Iterator[_OfOneDtype]:
        places_by_dtype = defaultdict(list)
        for k, i in enumerate(indices):
            slice = self._slices[i]
            self._buffers[i] = Buffer.fitting(self._buffers.get(i), slice.shape, widened(slice.dtype))
            places_by_dtype[slice.dtype].append(k)
        for dtype, places in places_by_dtype.items():
            chosen = [indices[k] for k in places]
            expected = Expected([dtype] * len(chosen), [math.prod(self._slices[i].shape) for i in chosen])
            means = Table.of([self._buffers[i].array for i in chosen], written=True)
            yield _OfOneDtype(dtype, places, np.array(chosen), expected, means)

    def _blend(self, alike: _OfOneDtype, terms: Table, samples: np.ndarray) -> None:
        sizes, before = alike.expected.sizes, self._dense_samples[alike.indices]
        tables = (alike.means.at, terms.at, sizes, before, samples)
        threads.spread(lambda first, last: blend(alike.dtype, first, last, *tables), 0, len(sizes), int(sizes.sum()))
        self._dense_samples[alike.indices] = before + samples

    def preview(self, i: int, term: np.ndarray, samples: float, total: float) -> np.ndarray | None:
        """What `results(total)` would give for a slice after one more term, in new memory, if that is dense."""
        if i in self._sparse:
            return None
        before = self._dense_samples[i : i + 1]
        mean = self._buffers[i].array.copy() if before[0] else np.empty(term.shape, widened(term.dtype))
        means, terms = Table.of([mean]), Table.of([term])
        blend(term.dtype, 0, 1, means.at, terms.at, np.array([term.size]), before, np.array([samples]))
        _dilute(mean, before.item() + samples, total)
        return mean.astype(term.dtype, copy=False)

    def results(self, samples: float | None = None) -> dict[int, tuple[Value | Buffer, float]]:
        """By slice, its mean and over how many samples: its own, or so many, counting zeros where it had no term."""
        found: dict[int, tuple[Value | Buffer, float]] = {}
        dense_samples = self._dense_samples.tolist()
        for i, pairs in self._sparse.items():
            terms, counts = zip(*pairs)
            total = samples or dense_samples[i] + sum(counts)
            joined = SelectedRows.joined(*terms)
            found[i] = joined.merged(np.repeat(np.divide(counts, total), [len(t.rows) for t in terms])), total
        for i in np.flatnonzero(self._dense_samples).tolist():
            rows, total = found.get(i) or (None, samples or dense_samples[i])
            slice, buffer = self._slices[i], self._buffers[i]
            _dilute(buffer.array, dense_samples[i], total)
            if isinstance(rows, SelectedRows):
                np.add(buffer.array, values.as_dense(slice, rows), out=buffer.array)
            found[i] = buffer if slice.dtype.itemsize > 2 else buffer.array.astype(slice.dtype), total
        return found


def _dilute(mean: np.ndarray, samples: float, total: float) -> None:
    """Makes a mean over some samples that over more, of which the others had no gradient."""
    if samples != total:
        mean *= samples / total


class RunningMean:
    """The weighted means of some gradients' own terms over a loop's passes, and those of their scattered terms."""

    def __init__(self, gradients: list[Gradient], section: Section) -> None:
        self._gradients, self._usual = gradients, Record(made_in=section)
        slices = [gradient.slice for gradient in gradients]
        self._own, self._scattered = _Means(slices), _Means(slices)
        # By gradient, the records of its terms so far, unless that is the usual one.
        self._own_records: dict[int, Record] = {}
        self._scattered_records: dict[int, Record] = {}

    def clear(self) -> None:
        self._own.clear()
        self._scattered.clear()
        self._own_records, self._scattered_records = {}, {}

    def add_pass(self, weight: float) -> Exception | None:
        """Moves the gradients into the means. Returns what is wrong with them, if anything is."""
        section = self._usual.made_in
        own: dict[int, Any] = dict(enumerate([gradient.offer(section) for gradient in self._gradients]))
        scattered, fault = {}, None
        for i, terms in [item for item in own.items() if type(item[1]) is not np.ndarray]:
            del own[i]
            if terms.own:
                own[i] = terms.own.values
                self._own_records[i] = self._own_records.get(i, self._usual).plus(terms.own.record)
            if term := terms.scattered:
                scattered[i], before = term, self._scattered_records.get(i, term.record)
                self._scattered_records[i] = before.plus(term.record)
                if before.axis != term.record.axis:
                    fault = fault or two_axes(self._gradients[i].slice)
        self._own.add(list(own), list(own.values()), np.full(len(own), weight))
        if scattered:
            samples = np.array([term.record.weight or 0.0 for term in scattered.values()])
            self._scattered.add(list(scattered), [term.values for term in scattered.values()], samples)
        for gradient in self._gradients:
            gradient.hand_over()
        return fault

    def preview(self, i: int, term: np.ndarray, weight: float, total: float) -> np.ndarray | None:
        """What a gradient's own term will be after the loop, if this term of the last pass is all that is added."""
        return self._own.preview(i, term, weight, total)

    def publish(self, total_weight: float) -> None:
        """Makes the means the gradients."""
        for i, (mean, _) in self._own.results(total_weight).items():
            self._gradients[i].take_loop_mean(mean, self._own_records.get(i, self._usual))
        for i, (mean, samples) in self._scattered.results().items():
            self._gradients[i].take_loop_mean(mean, self._scattered_records[i]._replace(weight=samples))
