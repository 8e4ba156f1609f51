"""Checks that the ranks along a tensor-parallel axis compute the same thing wherever nothing is split."""

import functools
from typing import Any

import numpy as np
import torch
import xxhash

from shardparam.base.dtypes import as_array
from shardparam.base.errors import CollectiveError
from shardparam.comm.communicator import Communicator
from shardparam.torch.arrays import tensors_in, to_torch
from shardparam.torch.internals import at_end_of_backward

_TOLERANCE = 0.01  # processors of two kinds round differently
Sketch = tuple[float, float]


def _sketch(tensor: Any) -> Sketch:
    values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
    return values.sum(dtype=torch.float64).item(), torch.linalg.vector_norm(values, 1).double().item()


def _first_other(sketches: list[Sketch], floor: float = 0.0) -> int | None:
    """The first that is not about the same as the one at 0."""
    total, size = sketches[0]
    gaps = (max(abs(other[0] - total), abs(other[1] - size)) for other in sketches)
    return next((k for k, gap in enumerate(gaps) if gap > _TOLERANCE * max(size, floor)), None)


class Agreement:
    def __init__(self, axis: str, comm: Communicator) -> None:
        self._axis, self._comm = axis, comm
        self._unchecked: dict[str, Any] = {}  # the hooks of whole weights that have had no gradient yet
        self._sketches: dict[str, Sketch] = {}

    def _different_inputs(self, other: int) -> CollectiveError:
        return CollectiveError(
            f"ranks {self._comm.ranks[0]} and {self._comm.ranks[other]} lie along {self._axis!r}, but were given "
            "different inputs; tensor-parallel ranks compute one batch together, so choose it by the rank along the "
            "other axes, and seed any sampling alike"
        )

    def compare_inputs(self, module: Any, args: Any, kwargs: Any) -> None:
        """Collective along the axis. In training the ranks also take the first one's generator, for dropout."""
        inputs = xxhash.xxh3_64()
        for tensor in tensors_in((args, dict(sorted(kwargs.items())))):
            inputs.update(repr(tensor.shape).encode())
            inputs.update(np.ascontiguousarray(as_array(tensor, "an input")).reshape(-1).view(np.uint8).data)
        state = torch.default_generator.get_state().numpy() if module.training else np.empty(0, np.uint8)
        with self._comm.operation:
            mine = inputs.intdigest(), xxhash.xxh3_64_intdigest(state.data)
            call = f"the forward of {type(module).__name__}, in {'training' if module.training else 'eval'} mode"
            digests, states = zip(*self._comm.collect(call, mine))
            if len(set(digests)) > 1:
                raise self._different_inputs(next(k for k, digest in enumerate(digests) if digest != digests[0]))
            if len(set(states)) > 1:
                torch.default_generator.set_state(to_torch(self._comm.broadcast(state)))

    def compare_activations(self, name: str, tensor: Any) -> None:
        """Collective along the axis: for a forward that has not come through the root module."""
        with self._comm.operation:
            if other := _first_other(self._comm.collect(f"the forward of {name!r}", _sketch(tensor))):
                raise self._different_inputs(other)

    def watch(self, name: str, weight: Any) -> None:
        """Compare the first gradient of a weight that the plan leaves whole."""
        self._unchecked[name] = weight.register_hook(functools.partial(self._note_gradient, name))

    def _note_gradient(self, name: str, gradient: Any) -> None:
        if name in self._unchecked and gradient is not None:
            self._sketches[name] = _sketch(gradient)
            at_end_of_backward(self._compare_gradients)

    def _compare_gradients(self) -> None:
        mine, self._sketches = self._sketches, {}
        if not mine:
            return
        with self._comm.operation:
            found = self._comm.collect("the first gradients of whole weights", mine)
        noise = 1e-3 * max(size for _, size in found[0].values())  # some are nothing but rounding
        for name in found[0]:
            if _first_other([sketches.get(name, (0.0, 0.0)) for sketches in found], noise):
                raise CollectiveError(
                    f"{name!r} is whole, but its gradient differs between the ranks along {self._axis!r}; if its "
                    'module runs between a "column" and its "row", give it the style "partial" in the plan'
                )
        for name in mine:
            self._unchecked.pop(name).remove()
