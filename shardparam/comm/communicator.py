"""`Communicator`: collectives on single arrays and numbers."""

import functools
import itertools
from typing import Any

import numpy as np

from shardparam.base.dtypes import FLOATS, NAMES, address, as_array
from shardparam.base.errors import check_integer
from shardparam.comm.group import Group
from shardparam.comm.plan import Plan, Terms, broadcast_edges, even_edges
from shardparam.comm.transport import Transport
from shardparam.comm.views import end_to_end, move, piece_edges
from shardparam.layout.boxes import along, cut

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}
_CARRIED_BYTES = 16 << 10  # up to this much in all, the data rides on the call check


def _describe(x: np.ndarray, free_dim: int | None = None) -> str:
    if free_dim is None:
        return f"{NAMES[x.dtype]} {x.shape}"
    return f"{NAMES[x.dtype]} ({', '.join('*' if d == free_dim else str(n) for d, n in enumerate(x.shape))})"


def _dim(x: np.ndarray, dim: Any, call: str) -> int:
    if not -x.ndim <= check_integer(dim, f"{call}'s dim") < x.ndim:
        raise ValueError(f"{call}: dim {dim} is out of range for shape {x.shape}")
    return int(dim) % x.ndim


def _like(given: Any, result: np.ndarray) -> Any:
    """A number for a number."""
    if isinstance(given, np.generic):
        return result[()]
    return result.item() if isinstance(given, int | float) else result


def _at(array: np.ndarray) -> np.ndarray:
    return np.array([address(array)], np.int64)


class Communicator(Group):
    """A group of ranks. Each collective takes an array or a number, and returns a new one."""

    def __init__(self, transport: Transport, ranks: tuple[int, ...]) -> None:
        super().__init__(transport, ranks)
        self._plan = functools.lru_cache(maxsize=64)(functools.partial(Plan, self))
        self._ones = np.ones(self.size)

    def barrier(self) -> None:
        """Collective over this communicator: return once every rank has called it."""
        self.agree("barrier()")

    def all_reduce(self, x: Any, op: str = "sum") -> Any:
        """Collective over this communicator: the "sum", "mean", "max" or "min" of every rank's `x`, in rank order."""
        array = self._operand(x, op, "all_reduce")
        call, out = f"all_reduce({_describe(array)}, op={op!r})", np.empty(array.shape, array.dtype)
        if array.nbytes * self.size <= _CARRIED_BYTES:
            terms = np.frombuffer(b"".join(self.collect(call, array.tobytes())), array.dtype)
            self._fold(terms.reshape(self.size, array.size), op, out)
        else:
            self.agree(call)
            self._reduce(array, op, tuple(even_edges(array.size, self.size)), out, everywhere=True)
        return _like(x, out)

    def reduce_scatter(self, x: Any, dim: int = 0, op: str = "sum") -> np.ndarray:
        """Collective over this communicator: this rank's piece of `all_reduce(x, op)`, cut along `dim`."""
        array = np.atleast_1d(self._operand(x, op, "reduce_scatter"))
        dim = _dim(array, dim, "reduce_scatter")
        self.agree(f"reduce_scatter({_describe(array)}, dim={dim}, op={op!r})")
        out = np.empty(array[along(array.shape, dim, cut(array.shape[dim], self.size, self.rank))].shape, array.dtype)
        edges = piece_edges(array.shape, dim, self.size)
        self._reduce(end_to_end(array, dim, self.size), op, edges, out, everywhere=False)
        return out

    def all_gather(self, x: Any, dim: int = 0) -> np.ndarray:
        """Collective over this communicator: every rank's `x`, joined along `dim`, in which they may differ."""
        array = np.atleast_1d(as_array(x, "all_gather"))
        dim = _dim(array, dim, "all_gather")
        return self._join(f"all_gather({_describe(array, dim)}, dim={dim})", [array] * self.size, dim)

    def all_to_all(self, x: Any, split_dim: int, concat_dim: int) -> np.ndarray:
        """Collective over this communicator: send piece `j` of `x` to rank `j`, and join the arrivals."""
        array = np.atleast_1d(as_array(x, "all_to_all"))
        split, concat = _dim(array, split_dim, "all_to_all"), _dim(array, concat_dim, "all_to_all")
        call = f"all_to_all({_describe(array, concat)}, split_dim={split}, concat_dim={concat})"
        pieces = [array[along(array.shape, split, cut(array.shape[split], self.size, j))] for j in range(self.size)]
        return self._join(call, pieces, concat, array.shape[concat], cut_too=split == concat)

    def broadcast(self, x: Any, root: int = 0) -> Any:
        """Collective over this communicator: a copy of `root`'s `x`. All pass the same shape and dtype."""
        array = as_array(x, "broadcast")
        if not 0 <= check_integer(root, "broadcast's root") < self.size:
            raise ValueError(f"broadcast: root {root} is not a rank of this communicator, which has {self.size}")
        call = f"broadcast({_describe(array)}, root={root})"
        if array.nbytes <= _CARRIED_BYTES:
            raw = self.agree(call, array.tobytes() if self.rank == root else b"", bytes.__add__)
            return _like(x, np.frombuffer(raw, array.dtype).reshape(array.shape).copy())
        self.agree(call)
        out = np.array(array, order="C") if self.rank == root else np.empty(array.shape, array.dtype)
        if self.size > 1:
            edges = broadcast_edges([out.size], self.size, root)
            self._plan(out.dtype, tuple(edges.ravel().tolist()), False).broadcast(_at(out), root)
        return out

    def _operand(self, x: Any, op: str, call: str) -> np.ndarray:
        if op not in _UFUNCS:
            raise ValueError(f"{call}: op must be one of {', '.join(map(repr, _UFUNCS))}, not {op!r}")
        array = as_array(x, call)
        if op == "mean" and array.dtype not in FLOATS:
            return array.astype(np.float64)
        return array.astype(np.int64) if op == "sum" and array.dtype.kind == "b" else array

    def _fold(self, terms: Any, op: str, out: np.ndarray) -> None:
        """Combine one flat term per rank. Floats that are added come as the rows of an array."""
        if out.dtype in FLOATS and _UFUNCS[op] is np.add:
            from shardparam.comm.plan_kernels import add

            table = np.array([out.size, address(terms), address(out), 0], np.int64).reshape(4, 1)
            add(out.dtype, 0, 1, *table, address(terms), out.nbytes, 0, self._ones, self._divisor(op))
            return
        flat = out.reshape(-1)
        for rank, term in enumerate(terms):
            _UFUNCS[op](flat, term, out=flat) if rank else np.copyto(flat, term)

    def _divisor(self, op: str) -> float:
        return float(self.size) if op == "mean" else 1.0

    def _reduce(self, array: np.ndarray, op: str, edges: tuple[int, ...], out: np.ndarray, everywhere: bool) -> None:
        """Reduce this rank's share into `out`, which is that share or, for `everywhere`, the whole to be shared."""
        plan, flat = self._plan(array.dtype, edges), array.ravel()
        skipped = 0 if everywhere else edges[self.rank]
        source, target = _at(flat), _at(out) - skipped * out.itemsize
        terms = Terms(plan.mine(source), plan.mine(target), plan.nowhere, self._ones, self._divisor(op))
        for round in plan.rounds:
            if out.dtype in FLOATS and _UFUNCS[op] is np.add:
                plan.reduce(round, source, terms)
            else:
                start = plan.starts[round.first] - skipped
                piece = out.reshape(-1)[start : start + plan.counts[round.first]]
                self._fold(plan.terms_of(round, flat, source), op, piece)
            if everywhere:
                plan.share(round, target)

    def _join(
        self, call: str, pieces: list[np.ndarray], dim: int, length: int | None = None, cut_too: bool = False
    ) -> np.ndarray:
        """Send `pieces[j]` to rank `j`, and join what arrives along `dim`."""
        mine = pieces[self.rank]
        lengths = self.collect(call, mine.shape[dim] if length is None else length)
        if cut_too:
            lengths = [side.stop - side.start for side in (cut(n, self.size, self.rank) for n in lengths)]
        edges = [0, *itertools.accumulate(lengths)]
        out = np.empty((*mine.shape[:dim], edges[-1], *mine.shape[dim + 1 :]), mine.dtype)
        outer = (slice(None),) * dim
        move(self, enumerate(pieces), enumerate(out[(*outer, slice(a, b))] for a, b in itertools.pairwise(edges)))
        return out
