"""`Pass`: one micro-batch on one stage, from the effects that it is handed to the gradients that it hands back.

A stage sends the next one the effects of all calls so far, with the tensors that were used last time. The next one asks
for any other when it needs the values, and is answered once this stage waits for its gradients.
"""

from collections import deque
from typing import Any, NamedTuple

import torch

from shardparam.base.errors import CollectiveError
from shardparam.torch.internals import never_compiled
from shardparam.torch.pipeline.arguments import Fingerprints
from shardparam.torch.pipeline.effects import Effects
from shardparam.torch.pipeline.neighbours import Message, Neighbour
from shardparam.torch.pipeline.remote import Remote, edits_of, with_values

_FORWARD, _ASK, _ANSWER, _REPLY = "forward", "ask", "answer", "reply"


class _Kept(NamedTuple):
    """A tensor that this stage has made for later ones."""

    tensor: Any
    version: int
    maker: str


class Pass:
    """Keeps one micro-batch's effects, and their tensors by keys that count on from stage to stage."""

    def __init__(self, number: int, before: Neighbour | None, after: Neighbour | None, wanted: set[int]) -> None:
        """`wanted` are the keys that the next stage has used in the last pass. This one updates them."""
        self.number, self._before, self._after, self._wanted = number, before, after, wanted
        self._effects: list[Effects] = []
        self._waiting: deque[Effects] | None = None if before else deque()
        self._kinds: list[tuple[tuple[int, ...], Any, bool]] = []  # by key: the shape, the dtype, and if it has a graph
        self._kept: dict[int, _Kept] = {}
        self._keys: dict[int, tuple[int, Any]] = {}  # by the `id` of a tensor that was kept, with that tensor
        self._remotes: dict[int, Remote] = {}
        self._arrived: dict[int, Any] = {}
        self._used: set[int] = set()
        self._is_over = False
        self.is_in_forward = True
        self.skipped_inputs: list[Any] = []
        self.fingerprints = Fingerprints()
        self.digest: int | None = None  # of the arguments of the model's first call

    # The forward

    def next_effects(self) -> Effects | None:
        """Those of the next call that an earlier stage has made."""
        waiting = self._received()
        return waiting.popleft() if waiting else None

    def _received(self) -> deque[Effects]:
        if self._waiting is None:
            assert self._before
            _, (self._effects, self._kinds, digest), self._arrived = self._before.receive(_FORWARD)
            self._waiting = deque(self._effects)
            if digest != self.digest:
                raise CollectiveError(
                    "the stages have called the model with different arguments; give all of them the same "
                    "micro-batches, chosen by the rank along the other axes"
                )
        return self._waiting

    @never_compiled
    def unused_effects(self) -> Effects | None:
        """Those of a call that an earlier stage has made, and that this one has not come to."""
        return next(iter(self._received()), None)

    def remote(self, key: int) -> Remote:
        if key not in self._remotes:
            self._remotes[key] = Remote.of(*self._kinds[key], self, key)
        return self._remotes[key]

    def pull(self, key: int) -> Any:
        """The values of an earlier stage's tensor."""
        assert self._before
        if self._is_over:
            raise RuntimeError(
                "this tensor was made on another stage, and its micro-batch is over; use it inside loss_of, or clone it"
            )
        self._used.add(key)
        if key not in self._arrived:
            self._before.send(_ASK, (self.number, key))
            self._arrived |= self._before.receive(_ANSWER).tensors
        return self._arrived[key]

    def keep(self, maker: str, tensor: Any) -> int:
        """Gives a tensor that a call has made a key."""
        if tensor.is_nested:
            raise RuntimeError(f"{maker!r} has made a nested tensor, which cannot go to another stage; pad it")
        if id(tensor) not in self._keys:
            key, local = len(self._kinds), with_values(tensor)
            self._kinds.append((tuple(local.shape), local.dtype, local.requires_grad))
            self._kept[key], self._keys[id(tensor)] = _Kept(local, edits_of(local), maker), (key, tensor)
        return self._keys[id(tensor)][0]

    def is_kept(self, tensor: Any) -> bool:
        return id(tensor) in self._keys

    def note_skipped(self, inputs: list[Any]) -> None:
        self.skipped_inputs += [t for t in inputs if type(t) is torch.Tensor and t.requires_grad]

    def note_call(self, effects: Effects) -> None:
        self._effects.append(effects)

    @never_compiled
    def hand_on(self) -> None:
        """Ends the forward."""
        if self._after:
            self._received()
            guess = {key: values for key in sorted(self._wanted) if (values := self._at_hand(key)) is not None}
            self._after.send(_FORWARD, (self._effects, self._kinds, self.digest), guess)
        self._keys, self.is_in_forward, self.fingerprints = {}, False, Fingerprints()

    def _at_hand(self, key: int) -> Any:
        """A tensor's values, unless they have not arrived, or have been edited since they were kept."""
        if (kept := self._kept.get(key)) is None:
            return self._arrived.get(key)
        return kept.tensor if edits_of(kept.tensor) == kept.version else None

    def answer(self, key: int) -> None:
        assert self._after
        values = self._at_hand(key) if key in self._kept else self.pull(key)
        if values is None:
            raise RuntimeError(
                f"a later stage needs a tensor that {self._kept[key].maker!r} has handed on by a list, a hook or an "
                "attribute, but it has been changed in place since; return it from that module, or hand on a clone"
            )
        self._after.send(_ANSWER, tensors={key: values})

    # The way back

    def await_reply(self, passes: dict[int, Pass]) -> Message:
        """Answers the next stage, about any pass under way, until it has finished this one."""
        assert self._after
        while (message := self._after.receive(_ASK, _REPLY)).kind == _ASK:
            number, key = message.content
            passes[number].answer(key)
        used, content = message.content
        self._wanted.clear()
        self._wanted.update(used)
        self._used.update(key for key in used if key not in self._kept)
        return message._replace(content=content)

    def backward(self, gradients: dict[int, Any]) -> None:
        """From the gradients that the next stage has sent for this one's tensors."""
        if keys := [key for key in gradients if key in self._kept]:
            torch.autograd.backward([self._kept[key].tensor for key in keys], [gradients[key] for key in keys])

    def gradients_for_earlier(self, gradients: dict[int, Any]) -> dict[int, Any]:
        """Those that later stages have sent for the tensors of earlier ones, plus this stage's."""
        total = {key: gradient for key, gradient in gradients.items() if key not in self._kept}
        for key, remote in self._remotes.items():
            if (gradient := remote.gradient()) is not None:
                total[key] = total[key] + gradient if key in total else gradient
        return total

    def reply(self, content: Any, tensors: dict[int, Any]) -> None:
        """Ends the pass."""
        if self._before:
            self._received()
            self._before.send(_REPLY, (self._used, content), tensors)
        self.close()

    def close(self) -> None:
        """Lets go of the micro-batch's tensors."""
        for remote in self._remotes.values():
            remote.leave_graph()
        self._is_over, self.skipped_inputs = True, []
        self._kept, self._keys, self._arrived, self._remotes = {}, {}, {}, {}
