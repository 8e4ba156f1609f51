"""Train a byte-level language model in plain NumPy, on a data x tensor mesh.

    shardparam run -n 4 examples/train_lm.py --tp 2

The model predicts a byte from the eight before it: an embedding, one hidden layer that is split over `tp`, and a
softmax. The batch is split over `dp`. The loss is the same, to rounding, for every rank count and every `--tp`.
With `--exact` the weights have the same bits for every size of `dp`, even if it changes when the run is resumed.
"""

import argparse
import hashlib
from pathlib import Path

import numpy as np

import shardparam as sp

CONTEXT, WIDTH, HIDDEN, BATCH = 8, 24, 384, 384
EXACT_MICRO_BATCHES = 12  # of a step, over all ranks


class Model:
    def __init__(self, mesh: sp.Mesh) -> None:
        def declare(name, init, shape, *axes, **options):
            return sp.Parameter(sp.initializer(init, shape), name, layout=mesh.layout(*axes), **options)

        self.tp = mesh["tp"]
        # Each `tp` rank backpropagates through its own hidden units, so it holds a part of the embedding's gradient.
        self.embedding = declare("embedding", sp.init.Normal(0.5), (256, WIDTH), None, None, partial_grad=("tp",))
        self.up = declare("up", sp.init.XavierUniform(), (CONTEXT * WIDTH, HIDDEN), None, "tp")
        self.up_bias = declare("up_bias", "zeros", (HIDDEN,), "tp")
        self.down = declare("down", sp.init.Normal(0.02), (HIDDEN, 256), "tp", None)
        self.down_bias = declare("down_bias", "zeros", (256,), None)
        self.params = sp.ParameterTuple([self.embedding, self.up, self.up_bias, self.down, self.down_bias])

    def forward(self, contexts):
        """The inputs, this rank's hidden units, and the log-probabilities of the next byte."""
        x = self.embedding.data[contexts].reshape(len(contexts), CONTEXT * WIDTH)
        h = np.tanh(x @ self.up.data + self.up_bias.data)
        logits = self.tp.all_reduce(h @ self.down.data) + self.down_bias.data
        logits -= logits.max(axis=1, keepdims=True)
        return x, h, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    def loss(self, windows, backward=False):
        """The summed loss of this rank's windows. With `backward`, also set the gradients of their mean."""
        contexts, targets = windows[:, :-1], (np.arange(len(windows)), windows[:, -1])
        x, h, log_p = self.forward(contexts)
        if backward:
            d_logits = np.exp(log_p)
            d_logits[targets] -= 1
            d_logits /= max(1, len(windows))
            d_h = d_logits @ self.down.data.T * (1 - h * h)
            self.down.grad, self.down_bias.grad = h.T @ d_logits, d_logits.sum(axis=0)
            self.up.grad, self.up_bias.grad = x.T @ d_h, d_h.sum(axis=0)
            self.embedding.grad = sp.SelectedRows(contexts, (d_h @ self.up.data.T).reshape(-1, CONTEXT, WIDTH))
        return abs(float(log_p[targets].sum(dtype=np.float64)))

    def sample(self, start, length):
        rng, written = np.random.default_rng(0), list(start)
        for _ in range(length):
            log_p = self.forward(np.array([written[-CONTEXT:]]))[2][0]
            written.append(int(np.argmax(log_p / 0.7 + rng.gumbel(size=256))))
        return bytes(written).decode(errors="replace")


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, metavar="FILE", help="what to learn (default: Python's own manual)")
    parser.add_argument("--steps", type=int, default=300, metavar="N", help="the step to stop at (default: 300)")
    parser.add_argument("--tp", type=int, default=1, metavar="N", help="ranks that split the model (default: 1)")
    parser.add_argument("--micro-batches", type=int, default=1, metavar="N", help="for each rank's step (default: 1)")
    parser.add_argument("--exact", action="store_true", help="the same bits on any number of data-parallel ranks")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from here")
    args = parser.parse_args()
    if args.text is None:
        from pydoc_data.topics import topics

        return args, "\n".join(topics.values()).encode()
    try:
        return args, args.text.read_bytes() or parser.error(f"{args.text} is empty")
    except OSError as error:
        parser.error(f"cannot read the text: {error}")


def main():
    args, raw = arguments()
    text, mesh = np.frombuffer(raw, np.uint8), sp.Mesh(dp=-1, tp=args.tp)
    dp, model = mesh["dp"], Model(mesh)

    def say(line):
        if sp.world().rank == 0:
            print(line, flush=True)

    def windows(seed, count, pieces):
        """This rank's pieces of a batch that depends on the seed alone."""
        starts = np.random.default_rng(seed).integers(len(text), size=count)
        batch = text.take(starts[:, None] + np.arange(CONTEXT + 1), mode="wrap")
        return np.array_split(batch, pieces)[dp.rank :: dp.size]

    optimizer = sp.optim.AdamW(
        model.params,
        learning_rate=lambda step: 0.01 * min((step + 1) / 10, (100 / (step + 1)) ** 0.5, 1),
        grad_clip=sp.ClipGradByGlobalNorm(1.0),
    )
    say(f"{len(text):,} bytes of text on {mesh}")
    runs, stop = args.checkpoint and sp.Checkpoints(args.checkpoint, keep=2), sp.StopSignal()
    if runs and runs.resume(model.params, optimizer) is not None:
        say(f"resumed at step {optimizer.steps}")
    while optimizer.steps < args.steps and not stop.received():
        step = optimizer.steps + 1
        pieces, loss = windows(step, BATCH, EXACT_MICRO_BATCHES if args.exact else args.micro_batches * dp.size), 0.0
        for batch in optimizer.accumulate(pieces, weight=len, exact=args.exact, over=dp):  # their sizes may differ
            loss += model.loss(batch, backward=True)
        optimizer.step()
        if runs and step % 50 == 0:
            runs.save(step, model.params, optimizer, wait=False)
        if step in (1, args.steps) or step % (10 if args.steps <= 100 else 50) == 0:
            say(f"step {step:4}  loss {dp.all_reduce(loss) / BATCH:.4f}  gradient norm {optimizer.grad_norm:.3f}")
    if runs:
        runs.save(optimizer.steps, model.params, optimizer)
    if optimizer.steps < args.steps:
        return say(f"stopped at step {optimizer.steps}")
    say(f"sample: {model.sample(text.take(range(CONTEXT), mode='wrap').tolist(), 100)!a}")
    weights = b"".join(p.gather().tobytes() for p in model.params)
    say(f"digest of the weights {hashlib.sha256(weights).hexdigest()[:16]}")
    say(f"final loss {dp.all_reduce(model.loss(*windows(0, 4096, dp.size))) / 4096:.6f}")


if __name__ == "__main__":
    main()
