"""Gradients: what one rank has of each, and their means over micro-batches and ranks."""
