"""The order of every sum: a fixed pairwise tree over the terms' numbers, as in `((0 + 1) + (2 + 3)) + (4 + 5)`.

A *node* is a range of numbers whose terms are added up before any other joins them. Whoever has all of a node's terms
may add them, so the bits of a sum do not depend on where its terms lie. A number that has no term is skipped.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence


class Fold[Term]:
    """Adds terms that come by ascending number. It keeps one partial sum for each level of the tree."""

    def __init__(self, add: Callable[[Term, Term], Term]) -> None:
        self._add = add
        self._numbers: list[int] = []
        self._sums: list[Term] = []

    def push(self, number: int, term: Term) -> None:
        """Take a term, or the sum of the node that starts at this number."""
        numbers = self._numbers
        while len(numbers) > 1 and numbers[-2] ^ numbers[-1] < numbers[-1] ^ number:  # they meet lower in the tree
            self._merge()
        numbers.append(number)
        self._sums.append(term)

    def _merge(self) -> None:
        self._numbers.pop()
        right = self._sums.pop()
        self._sums[-1] = self._add(self._sums[-1], right)

    def total(self) -> Term:
        while len(self._sums) > 1:
            self._merge()
        return self._sums[0]


def fold[Term](terms: Sequence[Term], add: Callable[[Term, Term], Term]) -> Term:
    """The sum of terms that are numbered from 0."""
    if len(terms) < 4:  # the tree then runs from left to right, and small collectives save its bookkeeping
        return functools.reduce(add, terms)
    total = Fold(add)
    for number, term in enumerate(terms):
        total.push(number, term)
    return total.total()


def merges(numbers: Sequence[int]) -> list[int]:
    """For a machine with a stack: after it has pushed each of these terms, how often it adds the top two."""
    counts = [0] * len(numbers)

    def add(_: int, last: int) -> int:
        counts[last] += 1
        return last

    total = Fold(add)
    for k, number in enumerate(numbers):
        total.push(number, k)
    total.total()
    return counts


def nodes_within(numbers: range) -> Iterator[range]:
    """The fewest full nodes that make up a range."""
    start = numbers.start
    while start < numbers.stop:
        size = 1 << (numbers.stop - start).bit_length() - 1
        size = min(size, start & -start or size)
        yield range(start, start + size)
        start += size


def nodes_by_place(places: Sequence[Hashable], start: int = 0, size: int | None = None) -> Iterator[range]:
    """The largest nodes whose terms all lie in one place, where term `k` of the whole sum lies in `places[k]`."""
    size = size or 1 << (len(places) - 1).bit_length()
    node = range(start, min(start + size, len(places)))
    if len(set(places[node.start : node.stop])) > 1:
        yield from nodes_by_place(places, start, size // 2)
        yield from nodes_by_place(places, start + size // 2, size // 2)
    elif node:
        yield node
