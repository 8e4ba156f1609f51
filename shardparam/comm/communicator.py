"""`Communicator`: collectives on single arrays and numbers."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
import xxhash

from shardparam.base import allocation
from shardparam.base.addresses import address, dense
from shardparam.base.dtypes import FLOATS, NAMES, as_array, named, widened
from shardparam.base.errors import CollectiveError, WrongTypeError, check_integer
from shardparam.comm import tree
from shardparam.comm.exchange import Exchange, Fold, FromRoot, Sum
from shardparam.comm.group import Group
from shardparam.comm.lanes import Lane, Work
from shardparam.comm.plan import ROUND_BYTES, SHORT_ROUND_BYTES, Plan, broadcast_edges
from shardparam.comm.transport import Traffic, Transport, user_line
from shardparam.comm.views import end_to_end, move, spread
from shardparam.layout.boxes import Shape, along, cut, piece_of
from shardparam.layout.placement import piece_edges

_OPS = ("sum", "mean", "max", "min")  # of the public methods
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "product": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_CARRIED_BYTES = 16 << 10  # up to this much in all, the data rides on the call check


@functools.lru_cache(maxsize=1024)
def _call(name: str, dtype: np.dtype, shape: Shape, free_dim: int | None, **arguments: Any) -> str:
    """A call's fingerprint. Ranks may differ along `free_dim`."""
    sizes = (
        shape if free_dim is None else f"({', '.join('*' if d == free_dim else str(n) for d, n in enumerate(shape))})"
    )
    return f"{name}({NAMES[dtype]} {sizes}, {', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def _dim(x: np.ndarray, dim: Any, call: str) -> int:
    if not -x.ndim <= check_integer(dim, f"{call}'s dim") < x.ndim:
        raise ValueError(f"{call}: dim {dim} is out of range for shape {x.shape}")
    return int(dim) % x.ndim


def _like(given: Any, result: np.ndarray) -> Any:
    """A number for a number."""
    if isinstance(given, np.generic):
        return result[()]
    return result.item() if isinstance(given, (int, float)) else result


@np.errstate(all="ignore")
def _fold(terms: list[np.ndarray], op: str, ranks: int) -> np.ndarray:
    """Combine one term per rank."""
    dtype, ufunc = terms[0].dtype, _UFUNCS[op]
    if dtype.itemsize == 2 and dtype in FLOATS and ufunc is np.add:
        terms = [term.astype(widened(dtype)) for term in terms]
    total = tree.fold(terms, ufunc) if ranks > 1 else terms[0].copy()
    return np.asarray(total / ranks if op == "mean" else total, dtype)


def _at(array: np.ndarray) -> np.ndarray:
    return np.array([address(array)], np.int64)


def alone[Method: Callable[..., Any]](method: Method) -> Method:
    """Make a method an operation. It is too short to pay for holding back signals, so their handlers are refused."""
    name = method.__name__

    @functools.wraps(method)
    def call(self: Group, /, *args: Any, **kwargs: Any) -> Any:
        owner = self.transport.home.owner
        if owner.await_stand_ins:
            owner.catch_up()
        with owner.lock:
            if owner.closed_by:
                raise owner.refusal()
            notes = sum(self.transport.notes)
            try:
                owner.close(name)
                return method(self, *args, **kwargs)
            except CollectiveError, TypeError, ValueError:  # before the call check, or on all ranks alike
                raise
            except BaseException:
                if sum(self.transport.notes) != notes:  # the others have gone on to send their data
                    self.transport.break_off(name)
                raise
            finally:
                owner.reopen()

    return cast(Method, call)


class Communicator(Group):
    """Some ranks, from `sp.world()` or `mesh[axis]`: this one is `rank` of `size`, and `ranks` are theirs in the world.

    Each collective takes an array or a number, and returns a new one.
    """

    def __init__(self, transport: Transport, ranks: tuple[int, ...]) -> None:
        super().__init__(transport, ranks)
        self._plan = functools.lru_cache(maxsize=64)(functools.partial(Plan, self))

    def traffic(self) -> Traffic:
        """The bytes that this rank has sent so far, on any communicator: `.within_host` and `.between_hosts`."""
        return self.transport.traffic()

    @alone
    def barrier(self) -> None:
        """Collective over this communicator: return once every rank has called it."""
        self.agree("barrier()")

    @alone
    def all_reduce(self, x: Any, op: str = "sum") -> Any:
        """Collective over this communicator: the "sum", "mean", "max" or "min" of every rank's `x`."""
        array = self._operand(x, op, "all_reduce")
        call = _call("all_reduce", array.dtype, array.shape, None, op=op)
        if self._is_carried(array.nbytes * self.size):
            return _like(x, self._reduce_carried(call, array, op))
        self.agree(call)
        out = allocation.empty(array.shape, array.dtype)
        self._reduce(array, op, piece_edges((array.size,), 0, self.size), out, everywhere=True)
        return _like(x, out)

    @alone
    def reduce_scatter(self, x: Any, dim: int = 0, op: str = "sum") -> np.ndarray:
        """Collective over this communicator: this rank's piece of `all_reduce(x, op)`, cut along `dim`."""
        array = np.atleast_1d(self._operand(x, op, "reduce_scatter"))
        dim = _dim(array, dim, "reduce_scatter")
        call = _call("reduce_scatter", array.dtype, array.shape, None, dim=dim, op=op)
        if self._is_carried(array.nbytes * self.size):
            return piece_of(self._reduce_carried(call, array, op), dim, self.size, self.rank).copy()
        self.agree(call)
        out = allocation.empty(piece_of(array, dim, self.size, self.rank).shape, array.dtype)
        edges = piece_edges(array.shape, dim, self.size)
        self._reduce(end_to_end(array, dim, self.size), op, edges, out, everywhere=False)
        return out

    @alone
    def all_gather(self, x: Any, dim: int = 0) -> np.ndarray:
        """Collective over this communicator: every rank's `x`, joined along `dim`, in which they may differ."""
        array = np.atleast_1d(as_array(x, "all_gather"))
        dim = _dim(array, dim, "all_gather")
        return self._join(_call("all_gather", array.dtype, array.shape, dim, dim=dim), array, None, dim)

    @alone
    def all_to_all(self, x: Any, split_dim: int, concat_dim: int) -> np.ndarray:
        """Collective over this communicator: send piece `j` of `x` to rank `j`, and join the arrivals."""
        array = np.atleast_1d(as_array(x, "all_to_all"))
        split, concat = _dim(array, split_dim, "all_to_all"), _dim(array, concat_dim, "all_to_all")
        call = _call("all_to_all", array.dtype, array.shape, concat, split_dim=split, concat_dim=concat)
        return self._join(call, array, split, concat)

    @alone
    def broadcast(self, x: Any, root: int = 0) -> Any:
        """Collective over this communicator: a copy of `root`'s `x`. All pass the same shape and dtype."""
        array = as_array(x, "broadcast")
        self._check_rank(root, "broadcast", "root")
        call = _call("broadcast", array.dtype, array.shape, None, root=int(root))
        if self._is_carried(array.nbytes):
            raw = self.agree(call, array.tobytes() if self.rank == root else b"", bytes.__add__)
            return _like(x, np.ndarray(array.shape, array.dtype, raw).copy())
        self.agree(call)
        out = np.array(array, order="C") if self.rank == root else allocation.empty(array.shape, array.dtype)
        self.transport.run(self._broadcasting(self.transport.in_line, out, root))
        return out

    def _broadcasting(self, lane: Lane, array: np.ndarray, root: int) -> Work:
        if self.size > 1:
            edges = broadcast_edges([array.size], self.size, root)
            plan = self._plan(array.dtype, tuple(edges.ravel().tolist()), False)
            yield from Exchange(plan, FromRoot(root), distribute=_at(array)).work(lane)

    def exchange(self, pieces: Any) -> list[np.ndarray]:
        """Collective over this communicator: send `pieces[j]` to rank `j`, and return what each rank has sent here.

        The arrays may have any shapes and dtypes.
        """
        listed = list(pieces) if isinstance(pieces, Iterable) else []
        if len(listed) != self.size:
            raise WrongTypeError(f"exchange takes an array for each of its {self.size} ranks, not {len(listed)}")
        return self.exchange_for("exchange()", [as_array(piece, "exchange") for piece in listed])

    @alone
    def exchange_for(self, call: str, pieces: list[np.ndarray]) -> list[np.ndarray]:
        """Collective over this communicator: `exchange`, checked under the name of another call."""
        self.agree(call)
        others = [j for j in range(self.size) if j != self.rank]
        rides = {j for j in others if self._is_carried(pieces[j].nbytes * self.size)}
        labels = [(NAMES[x.dtype], x.shape, x.tobytes() if j in rides else None) for j, x in enumerate(pieces)]
        arrived, awaited = [], []
        for j, (name, shape, raw) in zip(others, self.swap_notes([labels[j] for j in others])):
            if raw is None:
                awaited.append((j, allocation.empty(shape, named(name))))
            arrived.append(awaited[-1][1] if raw is None else np.ndarray(shape, named(name), raw).copy())
        if awaited or len(rides) < len(others):
            move(self, ((j, pieces[j]) for j in others if j not in rides), awaited)
        arrived.insert(self.rank, own := allocation.empty(pieces[self.rank].shape, pieces[self.rank].dtype))
        np.copyto(own, pieces[self.rank])
        return arrived

    @alone
    def send(self, x: Any, to: int) -> None:
        """Send a copy of an array or a number to a rank of this communicator, without waiting for its `recv`."""
        peer = self._peer(to, "send", "to")
        self.transport.mail.send(self._number, peer, x, as_array(x, "send"), user_line())

    @alone
    def recv(self, source: int) -> Any:
        """Wait for the next array or number that a rank has sent to this one on this communicator, and return it."""
        transport, peer = self.transport, self._peer(source, "recv", "source")
        if peer == transport.rank and not transport.mail.has_arrived(self._number, peer):
            raise CollectiveError(f"rank {peer} calls recv({source}), which is itself, but has sent itself nothing")
        transport.run_as(f"recv({source})", transport.mail.receiving(self._number, peer))
        return transport.mail.take(self._number, peer)

    @functools.cached_property
    def _number(self) -> int:
        return xxhash.xxh3_64_intdigest(repr(self.ranks).encode())

    def _check_rank(self, rank: Any, call: str, argument: str) -> None:
        if not 0 <= check_integer(rank, f"{call}'s {argument}") < self.size:
            raise ValueError(f"{call}: {argument} {rank} is not a rank of this communicator, which has {self.size}")

    def _peer(self, rank: int, call: str, argument: str) -> int:
        self._check_rank(rank, call, argument)
        self.transport.check_home("this communicator")
        self.transport.check_usable(f"{call}({rank})")
        return self.ranks[rank]

    @alone
    def lengths(self, call: str, length: int) -> list[int]:
        """Collective over this communicator: every rank's length, ahead of a call that joins them."""
        return self.collect(f"the lengths for {call}", length)

    def _operand(self, x: Any, op: str, call: str) -> np.ndarray:
        if op not in _OPS:
            raise ValueError(f"{call}: op must be one of {', '.join(map(repr, _OPS))}, not {op!r}")
        array = as_array(x, call)
        if op == "mean" and array.dtype not in FLOATS:
            return array.astype(np.float64)
        return array.astype(np.int64) if op == "sum" and array.dtype.kind == "b" else array

    def _is_carried(self, nbytes: int) -> bool:
        """Whether data of this size, from all ranks together, rides on the call check."""
        return nbytes <= _CARRIED_BYTES

    def _reduce_carried(self, call: str, array: np.ndarray, op: str) -> np.ndarray:
        """Combine every rank's small array, which rides on the call check."""
        terms = [np.ndarray(array.shape, array.dtype, raw) for raw in self.collect(call, array.tobytes())]
        return _fold(terms, op, self.size)

    def _reduce(self, array: np.ndarray, op: str, edges: tuple[int, ...], out: np.ndarray, everywhere: bool) -> None:
        """Reduce this rank's share into `out`, which is that share or, for `everywhere`, the whole to be shared."""
        self.transport.run(self._reducing(self.transport.in_line, array, op, edges, out, everywhere))

    def _reducing(
        self, lane: Lane, array: np.ndarray, op: str, edges: tuple[int, ...], out: np.ndarray, everywhere: bool
    ) -> Work:
        round_bytes = ROUND_BYTES if lane is self.transport.in_line else SHORT_ROUND_BYTES
        plan, flat = self._plan(array.dtype, edges, True, round_bytes), dense(array).reshape(-1)
        skipped = 0 if everywhere else edges[self.rank]
        target = _at(out) - skipped * out.itemsize
        share = out.reshape(-1)[edges[self.rank] - skipped : edges[self.rank + 1] - skipped]
        get: Sum | Fold = Fold(flat, _UFUNCS[op], share)
        if out.dtype in FLOATS and _UFUNCS[op] is np.add:
            divisor = float(self.size) if op == "mean" else 1.0
            get = Sum(_at(flat), plan.mine(target), plan.nowhere, np.ones(self.size), divisor)
        yield from Exchange(plan, get, distribute=target if everywhere else None).work(lane)

    def _join(self, call: str, array: np.ndarray, split: int | None, dim: int) -> np.ndarray:
        """Send each rank its piece along `split`, or all of `array`, and join what arrives along `dim`."""
        before, after, size = array.shape[:dim], array.shape[dim + 1 :], self.size
        small = self._is_carried(array.nbytes * size)
        lengths, raws = zip(*self.collect(call, (array.shape[dim], array.tobytes() if small else None)))

        def piece_for(whole: np.ndarray, rank: int) -> np.ndarray:
            return whole if split is None else piece_of(whole, split, size, rank)

        if None not in raws:
            arrays = [np.ndarray((*before, n, *after), array.dtype, raw) for n, raw in zip(lengths, raws)]
            return np.concatenate([piece_for(whole, self.rank) for whole in arrays], dim)
        if split == dim:
            lengths = tuple(side.stop - side.start for side in (cut(n, size, self.rank) for n in lengths))
        edges, shape = [0, *itertools.accumulate(lengths)], piece_for(array, self.rank).shape
        out = allocation.empty((*shape[:dim], edges[-1], *shape[dim + 1 :]), array.dtype)
        places = (out[along(out.shape, dim, slice(a, b))] for a, b in itertools.pairwise(edges))
        if split is None:
            spread(self, [array], [[place] for place in places])
        else:
            move(self, ((j, piece_for(array, j)) for j in range(size)), enumerate(places))
        return out
