"""Ranks: a small transport interface with MPI and simulated back ends, and collectives written once above it."""
