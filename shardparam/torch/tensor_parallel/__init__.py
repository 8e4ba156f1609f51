"""Tensor parallelism: Linears that are split by column or by row."""
