"""Means over micro-batches. `Accumulator` is the way in."""
