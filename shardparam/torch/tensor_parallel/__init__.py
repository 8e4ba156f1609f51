"""Tensor parallelism: Linears that are split by column or by row, and embeddings that are split by vocabulary.

`plan` says how each layer is split, and `layers` runs it. A `block` holds columns with their rows. Its `trial` finds
out whether the features may stay split between the two.
"""
