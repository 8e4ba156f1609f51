"""Gradients: their parts on one rank, and their sums over micro-batches and ranks."""
